//! Socket filters, in classic BPF. A jump counts the instructions that it skips.

use libc::{
    BPF_ABS, BPF_B, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET, BPF_W,
};
use socket2::SockFilter;

/// What the gateway's own sockets put on their packets.
pub const MARK: u32 = 1;

const TCP: u32 = libc::IPPROTO_TCP as u32;
const TCP_FLAGS: u32 = 13;
const SYN: u32 = 2;
const KEEP: SockFilter = statement(BPF_RET, u32::MAX);
const DROP: SockFilter = statement(BPF_RET, 0);

const fn statement(code: u32, operand: u32) -> SockFilter {
    SockFilter::new(code as u16, 0, 0, operand)
}

const fn load_byte(offset: u32) -> SockFilter {
    statement(BPF_LD | BPF_B | BPF_ABS, offset)
}

const fn jump(test: u32, operand: u32, if_true: u8, if_false: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | test) as u16, if_true, if_false, operand)
}

/// It sees a packet from its IP header on.
pub const ALL_BUT_ESTABLISHED_TCP: [SockFilter; 13] = [
    // This bit tells version 6 from version 4.
    load_byte(0),
    jump(BPF_JSET, 0x20, 5, 0),
    // IPv4: the protocol, and then the flags after a header of any length.
    load_byte(9),
    jump(BPF_JEQ, TCP, 0, 7),
    statement(BPF_LDX | BPF_B | BPF_MSH, 0),
    statement(BPF_LD | BPF_B | BPF_IND, TCP_FLAGS),
    jump(BPF_JSET, SYN, 4, 5),
    // IPv6: the same, after a header of 40 bytes.
    load_byte(6),
    jump(BPF_JEQ, TCP, 0, 2),
    load_byte(40 + TCP_FLAGS),
    jump(BPF_JSET, SYN, 0, 1),
    KEEP,
    DROP,
];

/// It sees a segment from its TCP header on. A packet loses its mark as it leaves a namespace.
pub const NO_UNMARKED_SYN: [SockFilter; 6] = [
    load_byte(TCP_FLAGS),
    jump(BPF_JSET, SYN, 0, 2),
    statement(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_MARK) as u32),
    jump(BPF_JEQ, MARK, 0, 1),
    KEEP,
    DROP,
];
