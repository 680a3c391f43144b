//! Which user of this host is at the other end of a TCP connection on its loopback (`sock_diag(7)`).

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const NLM_F_REQUEST: u16 = 1;
const IPPROTO_TCP: u8 = 6;

/// The sizes of `nlmsghdr` and `inet_diag_req_v2`.
const HEADER: usize = 16;
const REQUEST: usize = 56;

/// Offsets in `inet_diag_msg`.
const REMOTE_PORT: usize = 6;
const UID: usize = 64;
const INODE: usize = 68;

/// The owner of the socket that is bound to `local` and connected to `remote`. A listener has the
/// unspecified address and port 0 for that.
pub fn owner(local: SocketAddr, remote: SocketAddr) -> io::Result<u32> {
    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::net::send(&socket, &request(local, remote)?, SendFlags::empty())?;
    // The kernel has answered by the time that `send` returns.
    let mut reply = [0; 1024];
    rustix::net::recv(&socket, &mut reply, RecvFlags::DONTWAIT)?;

    let (header, body) = reply.split_at(HEADER);
    let word = |at: usize| u32::from_ne_bytes([body[at], body[at + 1], body[at + 2], body[at + 3]]);
    if header[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        return Err(io::Error::from_raw_os_error(word(0).wrapping_neg() as i32));
    }
    // With no such connection, the kernel gives a listener on that port.
    let is_another = body[REMOTE_PORT..REMOTE_PORT + 2] != remote.port().to_be_bytes();
    // A socket that its program has closed has no inode, and may seem to be root's whoever made it.
    let is_ownerless = word(INODE) == 0 && word(UID) == 0;
    if is_another || is_ownerless {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(word(UID))
}

fn request(local: SocketAddr, remote: SocketAddr) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(HEADER + REQUEST);
    bytes.extend(((HEADER + REQUEST) as u32).to_ne_bytes());
    bytes.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    bytes.extend(NLM_F_REQUEST.to_ne_bytes());
    // The sequence number and the sender.
    bytes.extend([0; 8]);

    bytes.extend([AddressFamily::INET.as_raw() as u8, IPPROTO_TCP, 0, 0]);
    // In any state.
    bytes.extend([0xff; 4]);
    bytes.extend(local.port().to_be_bytes());
    bytes.extend(remote.port().to_be_bytes());
    for address in [local.ip(), remote.ip()] {
        let IpAddr::V4(address) = address else { return Err(io::ErrorKind::Unsupported.into()) };
        bytes.extend(address.octets());
        bytes.extend([0; 12]);
    }
    // On any interface, and with no cookie.
    bytes.extend([0; 4]);
    bytes.extend([0xff; 8]);
    Ok(bytes)
}
