//! Connecting from the host: straight to an address, or through an upstream proxy.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::protocols::http::MAX_HEAD;
use super::resolver::Resolver;
use crate::plan::egress::{Destination, Host};
use crate::plan::gateway::Upstream;

/// An address that does not answer within this gets the next as a rival (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

/// Connects to the first of `addresses` that answers, and says which that was.
pub async fn to_any(addresses: &[IpAddr], port: u16) -> io::Result<(TcpStream, IpAddr)> {
    let connect =
        move |address| async move { Ok((TcpStream::connect((address, port)).await?, address)) };
    if let [only] = addresses {
        return connect(*only).await;
    }
    // The families take turns, in case one of them leads nowhere from here.
    let mut counts = [0; 2];
    let mut ranked = Vec::new();
    for address in addresses {
        let count = &mut counts[usize::from(address.is_ipv4())];
        *count += 1;
        ranked.push((*count, *address));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    let mut waiting = ranked.into_iter().take(MAX_ADDRESSES);
    let mut attempts = JoinSet::new();
    let mut failure = io::Error::from(io::ErrorKind::HostUnreachable);
    loop {
        if let Some((_, address)) = waiting.next() {
            attempts.spawn(connect(address));
        }
        tokio::select! {
            () = sleep(HEAD_START) => {}
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(connected)) => return Ok(connected),
                // A server's own refusal says more than a family that has no route.
                Some(Err(_)) if failure.kind() == io::ErrorKind::ConnectionRefused => {}
                Some(Err(error)) => failure = error,
                None => return Err(failure),
            },
        }
    }
}

pub async fn to_upstream(upstream: &Upstream, resolver: &Resolver) -> io::Result<TcpStream> {
    let Destination { host, port } = &upstream.address;
    let connected = async {
        let addresses = match host {
            Host::Name(name) => resolver.look_up(name).await?,
            Host::Address(address) => vec![*address],
        };
        to_any(&addresses, *port).await
    };
    let (socket, _) = connected
        .await
        .map_err(|error| io::Error::other(format!("network.proxy does not answer: {error}")))?;
    Ok(socket)
}

/// Asks the proxy at the other end of `socket` for a tunnel.
pub async fn tunnel(
    socket: &mut TcpStream,
    upstream: &Upstream,
    to: &Destination,
) -> io::Result<()> {
    let mut request = format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n");
    if let Some(value) = &upstream.authorization {
        request += &format!("Proxy-Authorization: {value}\r\n");
    }
    socket.write_all((request + "\r\n").as_bytes()).await?;

    // A byte at a time, since a server that speaks first may follow at once.
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < MAX_HEAD {
        head.push(socket.read_u8().await?);
    }
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    // Only the status is passed on: the rest could repeat the password.
    let said = match (response.parse(&head), response.code) {
        (Ok(httparse::Status::Complete(_)), Some(200..300)) => return Ok(()),
        (_, Some(401 | 407)) => "wants another user name or password".into(),
        (_, Some(code)) => format!("answered {code}"),
        (_, None) => "does not speak HTTP".into(),
    };
    Err(io::Error::other(format!("network.proxy {said}")))
}
