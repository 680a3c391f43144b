//! Assembling a seccomp program. Filter libraries give one verdict for all matches, and cannot
//! compare a call's number with a bound.

use libc::{BPF_JA, BPF_JEQ, BPF_JGT, BPF_JSET, c_int, c_long, sock_filter};

/// A test of one argument. Those on numbers look at the low 32 bits alone, as the kernel does for
/// an `int`: a comparison of all 64 could be dodged with junk in the high ones.
#[derive(Clone, Copy)]
pub enum Test<'a> {
    AnyBit(u32),
    OneOf(&'a [u32]),
    NoneOf(&'a [u32]),
    /// Its low 32 bits are zero. The kernel drops the others from a call of a 32-bit ABI.
    Null,
    NotNull,
    /// Its 64 bits are not these.
    IsNot(u64),
}

/// This machine's own ABI.
#[cfg(target_arch = "x86_64")]
pub const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
pub const AUDIT_ARCH: u32 = 0xc000_00b7;
#[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")))]
compile_error!("the seccomp filter knows only x86-64 and little-endian AArch64");

/// `mseal`, of Linux 6.10. The numbers of the x32 ABI are all above it too.
pub const NEWEST_CALL: u32 = 462;
/// From 424 on, the numbers are the same on every architecture.
pub const FCHMODAT2: c_long = 452;

/// Offsets in `struct seccomp_data`, on a little-endian machine.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

/// A seccomp program under construction. Between rules, the accumulator holds the call's number.
pub struct Filter {
    arch: u32,
    /// The numbers that a native call has in this ABI.
    numbers: fn(c_long) -> Vec<c_long>,
    code: Vec<sock_filter>,
}

/// The program that has the rules of each ABI. None would mean anything for another, whose calls get the
/// action `otherwise`.
pub fn program(filters: Vec<Filter>, otherwise: u32) -> Vec<sock_filter> {
    let mut program = vec![load(ARCH)];
    for Filter { arch, mut code, .. } in filters {
        code.push(verdict(libc::SECCOMP_RET_ALLOW));
        program.extend([jump(BPF_JEQ, arch, 1, 0), jump(BPF_JA, code.len() as u32, 0, 0)]);
        program.extend(code);
    }
    program.push(verdict(otherwise));
    program
}

impl Filter {
    /// Allows the calls of `arch` up to `newest`.
    pub fn new(arch: u32, newest: u32, numbers: fn(c_long) -> Vec<c_long>) -> Self {
        Self {
            arch,
            numbers,
            code: vec![load(NUMBER), jump(BPF_JGT, newest, 0, 1), error(libc::ENOSYS)],
        }
    }

    /// Fails `call` with `errno` if all of `tests` hold.
    pub fn refuse(&mut self, call: c_long, tests: &[(u32, Test)], errno: c_int) {
        for number in (self.numbers)(call) {
            self.refuse_number(number, tests, errno);
        }
    }

    /// The same, given the number that the call has in this ABI.
    pub fn refuse_number(&mut self, call: c_long, tests: &[(u32, Test)], errno: c_int) {
        self.add(call, tests, error(errno));
    }

    /// Stops for the tracer at `call` if all of `tests` hold.
    #[cfg(target_arch = "x86_64")]
    pub fn trace(&mut self, call: c_long, tests: &[(u32, Test)]) {
        self.add(call, tests, verdict(libc::SECCOMP_RET_TRACE));
    }

    fn add(&mut self, call: c_long, tests: &[(u32, Test)], verdict: sock_filter) {
        let mut body = vec![verdict];
        for (argument, test) in tests.iter().rev() {
            let leave = jump(BPF_JA, body.len() as u32, 0, 0);
            body = [test.skip_one_if_true(ARGUMENTS + 8 * argument), vec![leave], body].concat();
        }
        body.extend((!tests.is_empty()).then_some(load(NUMBER)));
        self.code.push(jump(BPF_JEQ, call as u32, 0, body.len()));
        self.code.extend(body);
    }
}

impl Test<'_> {
    /// Code that skips the instruction after it if the argument at `offset` passes.
    fn skip_one_if_true(self, offset: u32) -> Vec<sock_filter> {
        let mut code = vec![load(offset)];
        match self {
            Self::AnyBit(bits) => code.push(jump(BPF_JSET, bits, 1, 0)),
            Self::OneOf(values) | Self::NoneOf(values) => {
                // A match skips the other values and one more instruction.
                let skips = (1..=values.len()).rev();
                for (value, skip) in values.iter().zip(skips) {
                    code.push(jump(BPF_JEQ, *value, skip, 0));
                }
                code.extend(matches!(self, Self::NoneOf(_)).then_some(jump(BPF_JA, 1, 0, 0)));
            }
            Self::Null => code.push(jump(BPF_JEQ, 0, 1, 0)),
            Self::NotNull => return Self::IsNot(0).skip_one_if_true(offset),
            Self::IsNot(value) => code.extend([
                jump(BPF_JEQ, value as u32, 0, 3),
                load(offset + 4),
                jump(BPF_JEQ, (value >> 32) as u32, 0, 1),
            ]),
        }
        code
    }
}

const fn load(offset: u32) -> sock_filter {
    let code = (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16;
    sock_filter { code, jt: 0, jf: 0, k: offset }
}

/// Skips `if_true` or `if_false` instructions.
const fn jump(comparison: u32, value: u32, if_true: usize, if_false: usize) -> sock_filter {
    let code = (libc::BPF_JMP | comparison | libc::BPF_K) as u16;
    sock_filter { code, jt: if_true as u8, jf: if_false as u8, k: value }
}

const fn verdict(action: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: action }
}

const fn error(errno: c_int) -> sock_filter {
    verdict(libc::SECCOMP_RET_ERRNO | errno as u32)
}
