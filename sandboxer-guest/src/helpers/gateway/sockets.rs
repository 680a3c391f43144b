//! The options of the gateway's sockets, and the address that they bind.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::TcpStream;

/// After this much silence, a peer is asked whether it is still there.
pub const PROBE_EVERY: Duration = Duration::from_secs(30);

/// What to bind in order to send to `peer`.
pub fn any_address(peer: SocketAddr) -> SocketAddr {
    match peer {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}

pub fn reset_on_close(socket: &TcpStream, resets: bool) {
    let _ = sockopt::set_socket_linger(socket, resets.then_some(Duration::ZERO));
}

pub fn keep_alive(socket: &TcpStream) {
    let _ = sockopt::set_tcp_keepidle(socket, PROBE_EVERY);
    let _ = sockopt::set_socket_keepalive(socket, true);
}
