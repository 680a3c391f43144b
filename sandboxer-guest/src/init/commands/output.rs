//! A command's stdout or stderr, on its way to the host.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use bytes::Bytes;
use rustix::pipe::PipeFlags;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

use super::tail::Tail;
use crate::error::Fault;
use crate::wire::{MAX_CHUNK, buffer};

/// What a pipe holds at first. One that fills is widened, for fewer and larger frames.
const DEFAULT_CAPACITY: usize = 64 << 10;

/// Lets a flood fill the pipe. If each of the command's writes woke the guest, the kernel would keep
/// the two on one processor. The runtime's own timers are far too coarse for this.
const NAP: Duration = Duration::from_micros(20);

/// The guest's end of the pipe. `None` once every writer has closed it.
pub struct Output(Option<Receiver>);

impl Output {
    /// A pipe, and the end for the command.
    pub fn pipe() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        Ok((Self(Some(Receiver::from_owned_fd_unchecked(ours)?)), theirs))
    }

    pub fn of_terminal(screen: Receiver) -> Self {
        Self(Some(screen))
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
        let Some(pipe) = &mut self.0 else { return Ok(()) };
        let mut widened = false;
        loop {
            tokio::select! {
                biased;
                () = tail.ended() => break,
                _ = pipe.readable() => {}
            }
            match pipe.try_io(|| take(pipe, MAX_CHUNK)) {
                Ok(chunk) if chunk.is_empty() => {
                    self.0 = None;
                    return Ok(());
                }
                Ok(chunk) => {
                    if chunk.len() == DEFAULT_CAPACITY && !widened {
                        widened = true;
                        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, 2 * MAX_CHUNK);
                    }
                    let is_flood = widened && chunk.len() >= DEFAULT_CAPACITY / 4;
                    tail.note_sending(chunk.len(), send(chunk)).await?;
                    // A command that never pauses must not keep the deadline from being looked at.
                    tokio::task::yield_now().await;
                    let held = || rustix::io::ioctl_fionread(&*pipe).unwrap_or(0) as usize;
                    if is_flood && held() < MAX_CHUNK / 2 {
                        std::thread::sleep(NAP);
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(_) => return Ok(()),
            }
        }
        // A pipe gives all that it holds at once, and a terminal a few kilobytes at a time.
        let mut rest = Vec::new();
        let mut is_over = false;
        while let Ok(more) = take(pipe, usize::MAX) {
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
        let Some(mut pipe) = self.0 else { return };
        tokio::task::spawn_local(async move {
            let mut buffer = Vec::with_capacity(16 << 10);
            while pipe.read_buf(&mut buffer).await.is_ok_and(|length| length > 0) {
                buffer.clear();
            }
        });
    }
}

/// What the pipe holds now, up to `limit`, in a buffer no larger than it needs. Empty at its end.
fn take(pipe: &Receiver, limit: usize) -> io::Result<Bytes> {
    let held = rustix::io::ioctl_fionread(pipe)? as usize;
    let mut chunk = buffer::take(held.clamp(1, limit));
    rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut chunk))?;
    Ok(buffer::lend(chunk))
}
