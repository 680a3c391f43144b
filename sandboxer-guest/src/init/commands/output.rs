//! A command's stdout or stderr, on its way to the host.

use std::io;
use std::time::Duration;

use bytes::Bytes;

use super::pipe::Reader;
use super::tail::Tail;
use crate::error::{Fault, FaultKind};
use crate::wire::MAX_CHUNK;
use tokio::net::unix::pipe::Receiver;

/// How long a read may wait for the pipe's lock once the command is over.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);

/// What a pipe holds at first. One that fills is widened, for fewer and larger frames.
const DEFAULT_CAPACITY: usize = 64 << 10;

/// Lets a flood fill the pipe. If each of the command's writes woke the guest, the kernel would keep
/// the two on one processor. The runtime's own timers are far too coarse for this.
const NAP: Duration = Duration::from_micros(20);

/// The guest's end of the pipe. `None` once every writer has closed it.
pub struct Output(Option<Reader>);

impl Output {
    pub fn new(pipe: Reader) -> Self {
        Self(Some(pipe))
    }

    /// Sends on what is written until the pipe closes or `tail` ends, and what it holds by then.
    pub async fn forward(
        &mut self,
        tail: &Tail,
        send: impl AsyncFn(Bytes) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let forwarded = self.relay(tail, send).await;
        tail.note_closed();
        forwarded
    }

    async fn relay(
        &mut self,
        tail: &Tail,
        send: impl AsyncFn(Bytes) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let Some(pipe) = &self.0 else { return Ok(()) };
        let mut widened = false;
        loop {
            tokio::select! {
                biased;
                () = tail.ended() => break,
                _ = pipe.readable() => {}
            }
            match unless_stalled(pipe.take_if_ready(MAX_CHUNK), tail).await? {
                Ok(chunk) if chunk.is_empty() => {
                    self.0 = None;
                    return Ok(());
                }
                Ok(chunk) => {
                    if chunk.len() == DEFAULT_CAPACITY && !widened {
                        widened = true;
                        let widen = pipe
                            .call(|fd| Ok(rustix::pipe::fcntl_setpipe_size(fd, 2 * MAX_CHUNK)?));
                        let _ = unless_stalled(widen, tail).await?;
                    }
                    let is_flood = widened && chunk.len() >= DEFAULT_CAPACITY / 4;
                    tail.note_sending(chunk.len(), send(chunk)).await?;
                    // A command that never pauses must not keep the deadline from being looked at.
                    tokio::task::yield_now().await;
                    if is_flood {
                        let _ = unless_stalled(pipe.call(nap_unless_full), tail).await?;
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(_) => return Ok(()),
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
        if rest.is_empty() { Ok(()) } else { send(rest.into()).await }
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

fn nap_unless_full(pipe: &Receiver) -> io::Result<()> {
    if (rustix::io::ioctl_fionread(pipe)? as usize) < MAX_CHUNK / 2 {
        std::thread::sleep(NAP);
    }
    Ok(())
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
