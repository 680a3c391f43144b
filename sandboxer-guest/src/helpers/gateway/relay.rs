//! Carrying bytes between the workload's socket and the server's.
//!
//! Both sockets are set to send a reset when they close, until both directions have ended in order. So what
//! was cut short never looks complete, even if the gateway is killed.

use std::cell::Cell;
use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::time::Duration;

use rustix::net::Shutdown;
use rustix::pipe::{PipeFlags, SpliceFlags};

use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use super::egress::Permit;
use super::sockets::{PROBE_EVERY, keep_alive, reset_on_close};
use crate::sys;

const CHUNK: usize = 32 << 10;

/// The kernel limits the pipes of all of a user's processes together, so few directions get one.
const MAX_PIPES: usize = 8;
const PIPE_SIZE: usize = 256 << 10;
const PIPE_IDLE: Duration = Duration::from_secs(1);

/// How long bytes that came before a reset may take to be passed on.
const DRAIN_LIMIT: Duration = Duration::from_secs(5);

thread_local! {
    static PIPES: Cell<usize> = const { Cell::new(0) };
}

/// Why a direction did not reach its end.
enum Break {
    Reading,
    Writing,
}

/// Returns when both directions have ended, or one has failed.
pub async fn join(client: &TcpStream, server: &TcpStream, permit: &Permit<'_>) {
    let mut upload = pin!(carry(client, server, Some(permit)));
    let mut download = pin!(carry(server, client, None));
    let (first, source, sink, other): (_, _, _, Pin<&mut _>) = tokio::select! {
        biased;
        ended = &mut download => (ended, server, client, upload),
        ended = &mut upload => (ended, client, server, download),
    };
    let is_orderly = match first {
        Ok(()) => {
            let _ = rustix::net::shutdown(sink, Shutdown::Write);
            tokio::select! {
                biased;
                ended = other => ended.is_ok(),
                _ = async { (flush(sink).await, until_gone(source).await) } => false,
            }
        }
        // A server may answer, and then close with input unread. Its answer still counts.
        Err(Break::Writing) => timeout(DRAIN_LIMIT, other).await.is_ok_and(|_| false),
        Err(Break::Reading) => false,
    };
    let flushed = async { tokio::join!(flush(client), flush(server)) };
    if is_orderly {
        // A socket that was closed with bytes unsent would hold them outside every bound.
        flushed.await;
        reset_on_close(client, false);
        reset_on_close(server, false);
    } else {
        // A reset discards what is unsent.
        let _ = timeout(DRAIN_LIMIT, flushed).await;
    }
}

async fn carry(from: &TcpStream, to: &TcpStream, permit: Option<&Permit<'_>>) -> Result<(), Break> {
    loop {
        let chunk = read(from).await.map_err(|_| Break::Reading)?;
        if chunk.is_empty() {
            return Ok(());
        } else if permit.is_some_and(|permit| !permit.lets_through(&chunk)) {
            return Err(Break::Reading);
        }
        write_all(to, &chunk).await.map_err(|_| Break::Writing)?;
        if chunk.len() == CHUNK
            && !permit.is_some_and(Permit::is_inspecting)
            && let Some(pipe) = Pipe::new()
        {
            pipe.carry(from, to).await?;
        }
    }
}

/// The next bytes, or none at the end. An idle connection holds no buffer.
pub async fn read(socket: &TcpStream) -> io::Result<Vec<u8>> {
    let attempt = || {
        // On the heap, musl would map and unmap this for each read.
        let mut room = [MaybeUninit::uninit(); CHUNK];
        let (chunk, _) = rustix::io::read(socket, &mut room)?;
        Ok(chunk.to_vec())
    };
    socket.async_io(Interest::READABLE, attempt).await
}

pub async fn write_all(socket: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        let attempt = || Ok(rustix::io::write(socket, bytes)?);
        bytes = &bytes[socket.async_io(Interest::WRITABLE, attempt).await?..];
    }
    Ok(())
}

/// Through this, `splice` moves pages from socket to socket with no copy.
struct Pipe(rustix::fd::OwnedFd, rustix::fd::OwnedFd);

impl Pipe {
    fn new() -> Option<Self> {
        if PIPES.get() == MAX_PIPES {
            return None;
        }
        let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC).ok()?;
        let _ = rustix::pipe::fcntl_setpipe_size(&writer, PIPE_SIZE);
        PIPES.set(PIPES.get() + 1);
        Some(Self(reader, writer))
    }

    /// Carries bytes until they end or pause.
    async fn carry(&self, from: &TcpStream, to: &TcpStream) -> Result<(), Break> {
        let flags = SpliceFlags::NONBLOCK;
        let fill = || Ok(rustix::pipe::splice(from, None, &self.1, None, PIPE_SIZE, flags)?);
        let drain = || Ok(rustix::pipe::splice(&self.0, None, to, None, PIPE_SIZE, flags)?);
        while let Ok(filled) = timeout(PIPE_IDLE, from.async_io(Interest::READABLE, fill)).await {
            let mut held = filled.map_err(|_| Break::Reading)?;
            if held == 0 {
                break;
            }
            while held > 0 {
                held -= to.async_io(Interest::WRITABLE, drain).await.map_err(|_| Break::Writing)?;
            }
        }
        Ok(())
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        PIPES.set(PIPES.get() - 1);
    }
}

/// Completes once a peer that has ended its direction turns out to have closed its socket too.
pub async fn until_gone(socket: &TcpStream) {
    sleep(PROBE_EVERY).await;
    keep_alive(socket);
    let _ = socket.ready(Interest::ERROR).await;
}

/// Waits until all that was written has been sent, or the connection has failed. The kernel gives no notice
/// of that once a direction has been shut down.
async fn flush(socket: &TcpStream) {
    let mut pause = Duration::from_millis(1);
    while sys::unsent_bytes(socket).is_ok_and(|count| count > 0) && socket.peer_addr().is_ok() {
        sleep(pause).await;
        pause = Duration::from_secs(1).min(2 * pause);
    }
}
