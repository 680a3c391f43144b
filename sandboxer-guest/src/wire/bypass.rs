//! Moving a flood of output from a command's pipe to the host's socket, with no copy.
//!
//! The pages go by way of a pipe of our own. A frame's length is sent before its payload, and the workload could
//! take bytes back out of its pipe in between.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use rustix::pipe::{PipeFlags, SpliceFlags};
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::MAX_CHUNK;

static KEY: OnceLock<usize> = OnceLock::new();

/// Lets this process use bypasses, and gives the length that each of their `splice` calls names. That is a secret by
/// which the seccomp filter tells them from the workload's, and so large that it means all there is.
pub fn enable() -> io::Result<u64> {
    let key = crate::sys::random()? >> 2 | 1 << 62;
    Ok(*KEY.get_or_init(|| key as usize) as u64)
}

/// Our own pipe. It is emptied before it is filled again.
#[derive(Clone)]
pub struct Bypass {
    ends: Arc<(OwnedFd, OwnedFd)>,
    key: usize,
}

impl Bypass {
    pub(super) fn new() -> Option<Self> {
        let key = *KEY.get()?;
        let ends = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A user may have only so many large pipes. With a small one, frames are small.
        let _ = rustix::pipe::fcntl_setpipe_size(&ends.0, MAX_CHUNK);
        Some(Self { ends: Arc::new(ends), key })
    }

    /// Takes what fits of what `pipe` holds, and gives its length: 0 at the pipe's end.
    pub fn fill(&self, pipe: impl AsFd) -> io::Result<usize> {
        self.splice(pipe, &self.ends.1)
    }

    /// Copies out the `length` bytes that it holds.
    pub(super) fn read(&self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        rustix::io::read(&self.ends.0, rustix::buffer::spare_capacity(&mut bytes))?;
        Ok(bytes)
    }

    /// Passes on the `length` bytes that it holds.
    pub(super) async fn empty_into(
        &self,
        socket: &UnixStream,
        mut length: usize,
    ) -> io::Result<()> {
        while length > 0 {
            length -=
                socket.async_io(Interest::WRITABLE, || self.splice(&self.ends.0, socket)).await?;
        }
        Ok(())
    }

    fn splice(&self, from: impl AsFd, to: impl AsFd) -> io::Result<usize> {
        Ok(rustix::pipe::splice(from, None, to, None, self.key, SpliceFlags::NONBLOCK)?)
    }
}
