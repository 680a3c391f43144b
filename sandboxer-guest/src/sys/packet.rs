//! Packet sockets, which read and write whole IP packets on a device.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::check;

const PACKET_IGNORE_OUTGOING: libc::c_int = 23;
const ADDRESS_SIZE: libc::socklen_t = size_of::<libc::sockaddr_ll>() as _;

fn address(protocol: libc::c_int, device: u32, [a, b, c, d, e, f]: [u8; 6]) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as _,
        sll_protocol: (protocol as u16).to_be(),
        sll_ifindex: device as _,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [a, b, c, d, e, f, 0, 0],
    }
}

/// Has `socket` receive what arrives at `device`.
pub fn receive_packets(socket: BorrowedFd, device: u32) -> io::Result<()> {
    let (socket, on) = (socket.as_raw_fd(), 1 as libc::c_int);
    let (value, size) = ((&raw const on).cast(), size_of_val(&on) as _);
    // SAFETY: the kernel reads `size` bytes from `value`, which has that many.
    check(unsafe {
        libc::setsockopt(socket, libc::SOL_PACKET, PACKET_IGNORE_OUTGOING, value, size)
    })?;
    let address = address(libc::ETH_P_ALL, device, [0; 6]);
    // SAFETY: the kernel reads one `sockaddr_ll`.
    check(unsafe { libc::bind(socket, (&raw const address).cast(), ADDRESS_SIZE) }).map(drop)
}

/// Sends an IP `packet` from `device`, in a frame to this `hardware` address.
pub fn send_packet(
    socket: BorrowedFd,
    packet: &[u8],
    device: u32,
    hardware: [u8; 6],
) -> io::Result<()> {
    let is_ipv4 = packet.first().is_some_and(|first| first >> 4 == 4);
    let address =
        address(if is_ipv4 { libc::ETH_P_IP } else { libc::ETH_P_IPV6 }, device, hardware);
    let (bytes, to) = (packet.as_ptr().cast(), (&raw const address).cast());
    // SAFETY: the kernel reads the bytes of `packet`, and one `sockaddr_ll`.
    let sent =
        unsafe { libc::sendto(socket.as_raw_fd(), bytes, packet.len(), 0, to, ADDRESS_SIZE) };
    check(sent).map(drop)
}
