//! Asking the host's name servers.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::protocols::dns::{self, MAX_DATAGRAM};
use super::sockets::any_address;

/// For each name server but the last. A client asks again after five seconds.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
const LAST_ANSWER_LIMIT: Duration = Duration::from_secs(10);
const RESEND_AFTER: Duration = Duration::from_secs(3);
pub const PORT: u16 = 53;

/// Asks the host's name servers in turn, and gives the first answer.
pub async fn ask(query: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
    let servers = name_servers();
    for &server in &servers {
        let limit = if servers.last() == Some(&server) { LAST_ANSWER_LIMIT } else { ANSWER_LIMIT };
        let asked = async {
            if over_tcp { ask_tcp(server, query).await } else { ask_udp(server, query).await }
        };
        if let Ok(Ok(answer)) = timeout(limit, asked).await
            && answer.len() >= dns::HEADER
            && !dns::is_failure(&answer)
        {
            return Some(answer);
        }
    }
    None
}

/// Read for each query, since they change with the host's network.
pub fn config() -> resolv_conf::Config {
    resolv_conf::Config::parse_with_errors(&std::fs::read("/etc/resolv.conf").unwrap_or_default()).0
}

fn name_servers() -> Vec<SocketAddr> {
    let mut servers: Vec<_> = config().nameservers.iter().filter_map(socket_address).collect();
    if servers.is_empty() {
        servers.push((Ipv4Addr::LOCALHOST, PORT).into());
    }
    servers
}

/// The C library knows the number of the interface in an address such as `fe80::1%eth0`.
fn socket_address(server: &resolv_conf::ScopedIp) -> Option<SocketAddr> {
    (server.to_string(), PORT).to_socket_addrs().ok()?.next()
}

async fn ask_udp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = UdpSocket::bind(any_address(server)).await?;
    socket.connect(server).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM.into());
    loop {
        socket.send(query).await?;
        if let Ok(received) = timeout(RESEND_AFTER, socket.recv_buf(&mut answer)).await {
            return received.map(|_| answer);
        }
    }
}

async fn ask_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut socket = TcpStream::connect(server).await?;
    write_message(&mut socket, query).await?;
    read_message(&mut socket).await
}

/// Over TCP, a message follows its length.
pub async fn write_message(socket: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    socket.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

pub async fn read_message(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut message).await?;
    Ok(message)
}
