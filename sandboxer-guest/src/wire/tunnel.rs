//! A TCP connection on a stream. Each direction is `Data`, and `Done` where it ends.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::SetOnce;

use super::{MAX_CHUNK, Message, Stream, buffer};
use crate::error::{Context, Fault};

/// For one gateway or one forward. More wait in the backlog of their port.
pub const MAX_CONNECTIONS: usize = 256;

/// How long a connection may be silent once one of its directions has ended.
const HALF_OPEN: Duration = Duration::from_secs(300);

/// What a first read asks for. It doubles for as long as reads are full.
const MIN_READ: usize = 16 << 10;
const LINGER: Duration = Duration::from_secs(5);

/// Carries bytes both ways until both have ended. A failure on one side resets the other, so that
/// what was cut short never looks complete.
pub async fn join(stream: &Stream, socket: TcpStream) -> Result<(), Fault> {
    join_if(stream, socket, |_| true).await
}

/// The same, for as long as each piece from the stream `is_allowed`.
pub async fn join_if(
    stream: &Stream,
    mut socket: TcpStream,
    is_allowed: impl Fn(&[u8]) -> bool,
) -> Result<(), Fault> {
    let _ = socket.set_nodelay(true);
    let _ = rustix::net::sockopt::set_socket_keepalive(&socket, true);
    let (reader, mut writer) = socket.split();
    let input_ended = SetOnce::new();
    let inward = async {
        while let Some(data) = stream.recv_data().await? {
            if !is_allowed(&data) {
                return Err(Fault::lost("the connection is not allowed"));
            }
            tokio::select! {
                biased;
                written = writer.write_all(&data) => written.context(|| "the connection failed")?,
                fault = long_after(stream.closed()) => return Err(fault),
            }
        }
        let _ = writer.shutdown().await;
        let _ = input_ended.set(());
        Ok::<(), Fault>(())
    };
    let outward = async {
        let mut size = MIN_READ;
        loop {
            // First, so that an idle connection holds no buffer.
            tokio::select! {
                biased;
                _ = reader.readable() => {}
                // Whether all that came has been passed on is for `inward` to say.
                _ = stream.closed() => return Ok(false),
                fault = long_after(input_ended.wait()) => return Err(fault),
            }
            let mut chunk = buffer::take(size);
            let length = match reader.try_read_buf(&mut chunk) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => continue,
                length => length.context(|| "the connection failed")?,
            };
            if length == 0 {
                return Ok(stream.send(&Message::Done).await.is_ok());
            }
            size = (2 * length).clamp(MIN_READ, MAX_CHUNK);
            if stream.send_data(buffer::lend(chunk)).await.is_err() {
                return Ok(false);
            }
            tokio::task::yield_now().await;
        }
    };
    let carried = tokio::try_join!(inward, outward);
    // With a linger time of zero, the close sends a reset.
    let linger = carried.is_err().then_some(Duration::ZERO);
    let _ = rustix::net::sockopt::set_socket_linger(&socket, linger);
    if carried == Ok(((), false)) {
        // Closing with input unread would reset it, and could cost the peer the end of its answer.
        let _ = tokio::time::timeout(LINGER, discard(&mut socket)).await;
    }
    carried.map(drop)
}

async fn long_after(end: impl Future) -> Fault {
    end.await;
    tokio::time::sleep(HALF_OPEN).await;
    Fault::lost("the connection was left half open")
}

async fn discard(socket: &mut TcpStream) {
    while socket.read(&mut [0; 1024]).await.is_ok_and(|length| length > 0) {}
}

/// Connects to a port of this side's own loopback, on IPv4 or else on IPv6.
pub async fn to_loopback(port: u16) -> Result<TcpStream, Fault> {
    let connected = match TcpStream::connect((std::net::Ipv4Addr::LOCALHOST, port)).await {
        Err(first) => {
            TcpStream::connect((std::net::Ipv6Addr::LOCALHOST, port)).await.or(Err(first))
        }
        connected => connected,
    };
    connected.context(|| format!("cannot connect to port {port}"))
}
