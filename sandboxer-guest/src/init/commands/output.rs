//! A command's stdout or stderr, on its way to the host.

use std::io;
use std::time::Duration;

use bytes::Bytes;

use super::pipe::{FLOOD, Reader};
use super::tail::Tail;
use crate::error::{Fault, FaultKind};
use crate::wire::bypass::Bypass;
use crate::wire::{MAX_CHUNK, Stream};

/// How long a read may wait for the pipe's lock once the command is over.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// What a pipe holds at first. One that fills is widened, for fewer and larger frames.
const DEFAULT_CAPACITY: usize = 64 << 10;
const WIDE_CAPACITY: usize = 4 * MAX_CHUNK;

/// Lets a flood fill the pipe. If each of the command's writes woke the guest, the kernel would keep
/// the two on one processor. The runtime's own timers are far too coarse for this.
const NAP: Duration = Duration::from_micros(150);

/// Where output goes: to the host, or to a function.
pub trait Destination {
    async fn send(&self, chunk: Bytes) -> Result<(), Fault>;

    fn stream(&self) -> Option<&ToHost<'_>> {
        None
    }
}

impl<F: AsyncFn(Bytes) -> Result<(), Fault>> Destination for F {
    async fn send(&self, chunk: Bytes) -> Result<(), Fault> {
        self(chunk).await
    }
}

pub struct ToHost<'a> {
    pub stream: &'a Stream,
    pub is_stderr: bool,
}

impl Destination for ToHost<'_> {
    async fn send(&self, chunk: Bytes) -> Result<(), Fault> {
        match self.is_stderr {
            true => self.stream.send_stderr(chunk).await,
            false => self.stream.send_data(chunk).await,
        }
    }

    fn stream(&self) -> Option<&ToHost<'_>> {
        Some(self)
    }
}

/// The guest's end of the pipe. `None` once every writer has closed it.
pub struct Output(Option<Reader>);

impl Output {
    pub fn new(pipe: Reader) -> Self {
        Self(Some(pipe))
    }

    /// Sends on what is written until the pipe closes or `tail` ends, and what it holds by then.
    pub async fn forward(&mut self, tail: &Tail, to: &impl Destination) -> Result<(), Fault> {
        let forwarded = self.relay(tail, to).await;
        tail.note_closed();
        forwarded
    }

    async fn relay(&mut self, tail: &Tail, to: &impl Destination) -> Result<(), Fault> {
        let Some(pipe) = &self.0 else { return Ok(()) };
        let mut widened = false;
        let mut is_wide = false;
        let mut bypass = None;
        loop {
            tokio::select! {
                biased;
                () = tail.ended() => break,
                _ = pipe.readable() => {}
            }
            let length = match pass_on(pipe, bypass.as_ref(), tail, to).await? {
                Ok(0) => {
                    self.0 = None;
                    return Ok(());
                }
                Ok(length) => length,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                Err(_) => return Ok(()),
            };
            // `sendfile` lends a file's pages to the pipe. The longer they wait uncopied, the likelier it is that
            // the command has written over them. So such a pipe stays as it is in Docker.
            if length >= DEFAULT_CAPACITY && !widened && !pipe.takes_sendfile() {
                widened = true;
                bypass = to.stream().and_then(|to| Some((to.stream.bypass()?, to)));
                is_wide = pipe.widen(WIDE_CAPACITY).is_ok();
            }
            // A command that never pauses must not keep the deadline from being looked at.
            tokio::task::yield_now().await;
            let is_flood = is_wide && length >= FLOOD;
            if is_flood && pipe.held().is_ok_and(|held| held < MAX_CHUNK / 2) {
                std::thread::sleep(NAP);
            }
        }
        // A pipe gives all that it holds at once, and a terminal a few kilobytes at a time.
        let mut rest = Vec::new();
        let mut is_over = false;
        while let Ok(more) = unless_stalled(pipe.take(usize::MAX), tail).await? {
            is_over = more.is_empty();
            rest.extend_from_slice(&more);
            if is_over || rest.len() >= MAX_CHUNK {
                break;
            }
        }
        self.0.take_if(|_| is_over);
        if rest.is_empty() { Ok(()) } else { to.send(rest.into()).await }
    }

    /// Discards whatever else comes, so that children in the background neither block nor die of
    /// `SIGPIPE`.
    pub fn drain(self) {
        let Some(pipe) = self.0 else { return };
        tokio::task::spawn_local(async move {
            while pipe.readable().await.is_ok() {
                match pipe.take_if_ready(DEFAULT_CAPACITY).await {
                    Ok(chunk) if !chunk.is_empty() => tokio::task::yield_now().await,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    _ => return,
                }
            }
        });
    }
}

/// Sends what the pipe holds, and gives its length: 0 at its end. The inner error is the pipe's.
async fn pass_on(
    pipe: &Reader,
    bypass: Option<&(Bypass, &ToHost<'_>)>,
    tail: &Tail,
    to: &impl Destination,
) -> Result<io::Result<usize>, Fault> {
    if let Some((bypass, host)) = bypass {
        let moved = pipe.move_if_ready(bypass);
        if let Ok(length @ 1..) = moved {
            tail.note_sending(length, host.stream.send_bypassed(host.is_stderr, bypass, length))
                .await?;
        }
        return Ok(moved);
    }
    match unless_stalled(pipe.take_if_ready(MAX_CHUNK), tail).await? {
        Ok(chunk) if !chunk.is_empty() => {
            let length = chunk.len();
            tail.note_sending(length, to.send(chunk)).await.map(|()| Ok(length))
        }
        taken => Ok(taken.map(|_| 0)),
    }
}

/// Waits for a call on a pipe. A process that the command has left running could hold that up for ever.
async fn unless_stalled<T>(call: impl Future<Output = T>, tail: &Tail) -> Result<T, Fault> {
    let stalled = async {
        tail.ended().await;
        tokio::time::sleep(LOCK_TIMEOUT).await
    };
    tokio::select! {
        biased;
        done = call => Ok(done),
        () = stalled => {
            let message = "the command has ended, but its last output cannot be read: \
                a process that it left running holds the pipe in a sendfile";
            Err(Fault::new(FaultKind::Io, message))
        }
    }
}
