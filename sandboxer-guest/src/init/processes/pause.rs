//! Holding the whole workload still, so that its files can be read as of one moment.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::clock::Clock;
use super::process_tree;
use super::procfs;
use crate::error::{Fault, FaultKind};
use crate::wire::{Item, Message, PAUSE_LEASE, Stream};

/// How long to wait for a process that is stuck in the kernel, or is woken again and again.
const STOP_LIMIT: Duration = Duration::from_secs(2);

/// The lock that holds back new commands and writes during a pause.
#[derive(Default)]
pub struct Gate {
    lock: RwLock<()>,
    pub clock: Clock,
}

/// Whatever starts a process or writes a file holds one meanwhile, and a pause waits for it.
pub type Pass<'a> = RwLockReadGuard<'a, ()>;

impl Gate {
    pub async fn read(&self) -> Pass<'_> {
        self.lock.read().await
    }

    /// Waits for a pass, unless the host gives up on `stream` first.
    pub async fn pass(&self, stream: &Stream) -> Result<Pass<'_>, Fault> {
        tokio::select! {
            biased;
            () = stream.unwanted() => Err(Fault::cancelled()),
            pass = self.read() => Ok(pass),
        }
    }

    /// Waits for every pass to be given back, and gives no other meanwhile.
    pub async fn close(&self) -> RwLockWriteGuard<'_, ()> {
        self.lock.write().await
    }

    pub fn try_read(&self) -> Option<Pass<'_>> {
        self.lock.try_read().ok()
    }
}

/// Answers [`Request::Pause`](crate::wire::Request::Pause).
pub async fn hold(gate: &Gate, stream: &Stream) -> Result<(), Fault> {
    // New commands already wait while this waits for the gate, so the lease runs from the start.
    let mut released = std::pin::pin!(released(stream));
    let paused = tokio::select! {
        biased;
        early = &mut released => return early.and(Err(Stream::out_of_turn())),
        paused = Paused::new(gate, stream) => paused?,
    };
    stream.send(&Message::Done).await?;
    released.await?;
    drop(paused);
    stream.send(&Message::Done).await
}

/// Waits until the host ends its pause, and fails if it falls silent first.
async fn released(stream: &Stream) -> Result<(), Fault> {
    let stalled = |_| {
        let message = format!(
            "the sandbox was let go on: the caller that paused it stalled for {PAUSE_LEASE:?}"
        );
        Fault::new(FaultKind::Conflict, message)
    };
    loop {
        match tokio::time::timeout(PAUSE_LEASE, stream.recv()).await.map_err(stalled)?? {
            Item::Message(Message::KeepAlive) => {}
            Item::Message(Message::Done) => return Ok(()),
            _ => return Err(Stream::out_of_turn()),
        }
    }
}

/// Processes that go on when this is dropped. Parents come before their children.
pub struct Stopped(Vec<Pid>);

impl Stopped {
    /// Stops the whole workload.
    pub async fn all() -> Self {
        let mut stopped = Self(Vec::new());
        let mut known = HashSet::new();
        let started = Instant::now();
        loop {
            let mut moving = HashSet::new();
            let is_hurried = started.elapsed() > STOP_LIMIT / 2;
            procfs::visit_all(|process| {
                // A process that was stopped already, such as a shell's job, is to stay so.
                if process.is_still() {
                    return;
                }
                moving.insert(process.pid);
                // Parents first: a shell that is still in `wait` would see its job stop.
                if is_hurried || !moving.contains(&process.parent) {
                    let _ = kill_process(process.pid, Signal::STOP);
                    stopped.0.extend(known.insert(process.pid).then_some(process.pid));
                }
            });
            if moving.is_empty() || started.elapsed() > STOP_LIMIT {
                return stopped;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        // Children first, so that no shell wakes to find its job stopped.
        for pid in self.0.iter().rev() {
            let _ = kill_process(*pid, Signal::CONT);
        }
    }
}

/// A paused workload, which goes on when this is dropped.
pub struct Paused<'a> {
    stopped: Option<Stopped>,
    clock: &'a Clock,
    _closed: RwLockWriteGuard<'a, ()>,
}

impl<'a> Paused<'a> {
    pub async fn new(gate: &'a Gate, stream: &Stream) -> Result<Self, Fault> {
        let closed = tokio::select! {
            closed = gate.close() => closed,
            why = stream.closed() => return Err(why),
        };
        gate.clock.pause();
        let mut paused = Self { stopped: None, clock: &gate.clock, _closed: closed };
        paused.stopped = Some(Stopped::all().await);
        Ok(paused)
    }

    /// Ends every process instead of letting it go on.
    pub async fn kill(&mut self) {
        self.stopped.iter_mut().for_each(|stopped| stopped.0.clear());
        process_tree::kill_workload().await;
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.stopped = None;
        self.clock.resume();
    }
}
