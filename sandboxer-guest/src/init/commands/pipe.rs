//! The guest's end of a command's pipe or terminal.
//!
//! A `sendfile` holds its pipe's lock for as long as it waits on a socket, and every call on that pipe then
//! waits too, even `close`. Only `poll` takes no lock. So where the workload may use that, the other calls
//! are made on threads that may stall.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::pipe::PipeFlags;
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::init::workers::Workers;
use crate::wire::buffer;
use crate::wire::bypass::Bypass;

/// A pipe that holds this much is being flooded.
pub const FLOOD: usize = 16 << 10;

/// How long a thread stays with a flood before it hands over what it has.
const GATHER_TIME: Duration = Duration::from_millis(1);

pub type Reader = Pipe<Receiver>;
pub type Writer = Pipe<Sender>;

pub struct Pipe<End: Send + Sync + 'static> {
    /// Taken only when this is dropped.
    end: Option<Arc<End>>,
    threads: Option<Workers>,
}

impl<End: Send + Sync> Pipe<End> {
    pub fn new(end: End, threads: Option<Workers>) -> Self {
        Self { end: Some(Arc::new(end)), threads }
    }

    /// Whether the workload may use `sendfile` on it.
    pub fn takes_sendfile(&self) -> bool {
        self.threads.is_some()
    }

    fn end(&self) -> &Arc<End> {
        self.end.as_ref().expect("it has not been dropped")
    }

    /// Makes a call that takes the pipe's lock.
    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&End) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let Some(threads) = &self.threads else { return call(self.end()) };
        let end = Arc::clone(self.end());
        threads.run(move || Ok(call(&end))).await.map_err(io::Error::other)?
    }
}

impl Reader {
    /// A pipe to read from, and the end for the command.
    pub fn open(threads: Option<Workers>) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        Ok((Self::new(Receiver::from_owned_fd_unchecked(ours)?, threads), theirs))
    }

    pub async fn readable(&self) -> io::Result<()> {
        self.end().readable().await
    }

    /// [`take`](Self::take), for after [`readable`](Self::readable), which then waits again.
    pub async fn take_if_ready(&self, limit: usize) -> io::Result<Bytes> {
        let end = self.end();
        if self.threads.is_none() {
            return end.try_io(|| read(end, limit));
        }
        if end.try_io(|| events(end, Duration::ZERO))? == PollFlags::HUP {
            return Ok(Bytes::new());
        }
        self.call(move |end| gather(end, limit)).await
    }

    /// The same into `bypass`, for a pipe that takes no `sendfile`. It gives the length.
    pub fn move_if_ready(&self, bypass: &Bypass) -> io::Result<usize> {
        self.end().try_io(|| bypass.fill(self.end().as_fd()))
    }

    /// Gives a pipe that takes no `sendfile` room for `capacity` bytes.
    pub fn widen(&self, capacity: usize) -> io::Result<()> {
        Ok(rustix::pipe::fcntl_setpipe_size(self.end(), capacity).map(drop)?)
    }

    /// How many bytes such a pipe holds.
    pub fn held(&self) -> io::Result<usize> {
        Ok(rustix::io::ioctl_fionread(self.end())? as usize)
    }

    /// What the pipe holds now, up to `limit`, in a buffer no larger than it needs. Empty at its end.
    pub async fn take(&self, limit: usize) -> io::Result<Bytes> {
        // Most commands leave a pipe empty, which then needs no thread.
        if self.threads.is_some() && events(self.end(), Duration::ZERO)? == PollFlags::HUP {
            return Ok(Bytes::new());
        }
        self.call(move |end| read(end, limit)).await
    }
}

impl Writer {
    /// A pipe to write to, and the end for the command.
    pub fn open(threads: Option<Workers>) -> io::Result<(Self, OwnedFd)> {
        let (theirs, ours) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        Ok((Self::new(Sender::from_owned_fd(ours)?, threads), theirs))
    }

    pub async fn write_all(&self, mut data: Bytes) -> io::Result<()> {
        while !data.is_empty() {
            self.end().writable().await?;
            let rest = data.clone();
            match self.call(move |end| end.try_write(&rest)).await {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => data.advance(written?),
            }
        }
        Ok(())
    }
}

impl<End: Send + Sync> Drop for Pipe<End> {
    fn drop(&mut self) {
        if let (Some(end), Some(threads)) = (self.end.take(), &self.threads) {
            let _ = threads.submit(Box::new(move || drop(end)));
        }
    }
}

/// Fails with `WouldBlock` if there are none within `timeout`.
fn events(pipe: &Receiver, timeout: Duration) -> io::Result<PollFlags> {
    let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
    let pipe = pipe.as_fd();
    let mut polled = [PollFd::new(&pipe, PollFlags::IN)];
    match rustix::event::poll(&mut polled, Some(&timeout))? {
        0 => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(polled[0].revents()),
    }
}

fn read(pipe: &Receiver, limit: usize) -> io::Result<Bytes> {
    let held = rustix::io::ioctl_fionread(pipe)? as usize;
    let mut chunk = buffer::take(held.clamp(1, limit));
    rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut chunk))?;
    Ok(buffer::lend(chunk))
}

/// [`read`], which goes on reading a flood. A change of threads for each pipeful would cost more than the copy.
fn gather(pipe: &Receiver, limit: usize) -> io::Result<Bytes> {
    if (rustix::io::ioctl_fionread(pipe)? as usize) < FLOOD {
        return read(pipe, limit);
    }
    let deadline = Instant::now() + GATHER_TIME;
    let mut chunk = buffer::take(limit);
    rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut chunk))?;
    // The pipe's end, or an error, shows again at the next call.
    while chunk.len() < limit
        && let Some(left) = deadline.checked_duration_since(Instant::now())
        && events(pipe, left).is_ok()
        && let Ok(1..) = rustix::io::read(pipe, rustix::buffer::spare_capacity(&mut chunk))
    {}
    Ok(buffer::lend(chunk))
}
