//! The end of the sandbox's life, on a thread that no request and no workload can hold up.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};

use super::Options;
use super::confinement::root;
use super::processes::process_tree;
use super::workers::new_thread;
use crate::error::{Context, Fault};
use crate::role::finish;
use crate::role::timer::{Timer, UNCLAIMED};
use crate::sys;
use crate::wire::Ending;

/// How often a command that is slow to start is looked at.
const START_CHECK: Duration = Duration::from_millis(250);

pub struct Watchdog {
    expiry: Timer,
    exec_next: Option<fn() -> Fault>,
    detached: AtomicBool,
    start_check: Timer,
    /// The child that the main thread is waiting for in `sys::spawn`, or 0.
    starting: AtomicI32,
    /// For a runner: the commands that are running, which are all that it kills.
    commands: Option<Mutex<HashSet<Pid>>>,
    /// Locked for good by whichever thread ends the sandbox first.
    exit_reason: Mutex<Option<OwnedFd>>,
}

impl Watchdog {
    /// Starts the watchdog, and also gives the id of its thread.
    pub fn start(options: &mut Options, is_root_inside: bool) -> io::Result<(Arc<Self>, Pid)> {
        let creator = options.creator.take();
        let watchdog = Arc::new(Self {
            exec_next: options.exec_next,
            expiry: Timer::new()?,
            detached: AtomicBool::new(false),
            start_check: Timer::new()?,
            starting: AtomicI32::new(0),
            commands: options.runner.then(Mutex::default),
            exit_reason: Mutex::new(options.exit_reason.take()),
        });
        watchdog.expiry.once_in(UNCLAIMED)?;
        // PID 1 takes no `SIGTERM`: the workload could have sent it.
        let is_init = rustix::process::getpid().is_init();
        let terminate = (!is_init).then(|| sys::signal_fd(libc::SIGTERM)).transpose()?;
        let this = Arc::clone(&watchdog);
        let (tell, thread) = std::sync::mpsc::sync_channel(1);
        // With the first thread of a process, musl unblocks two signals in both.
        new_thread().spawn(move || {
            sys::block_all_signals(true);
            // Each thread has capabilities of its own, which no other thread can drop.
            let dropped = if is_root_inside { root::drop_capabilities() } else { Ok(()) };
            let _ = tell.send(dropped.map(|()| rustix::thread::gettid()));
            this.end(this.wait(creator, terminate))
        })?;
        sys::block_all_signals(true);
        Ok((watchdog, thread.recv().map_err(io::Error::other)??))
    }

    pub fn expire_in(&self, ttl: Duration) -> Result<(), Fault> {
        self.expiry.once_in(ttl).context(|| "cannot set the expiry")
    }

    /// Lets the sandbox outlive its creator.
    pub fn detach(&self) {
        self.detached.store(true, Ordering::SeqCst);
    }

    /// Runs `spawn` under watch. A workload could stop the child before its `exec`, which would
    /// leave the main thread waiting for ever; such a child is killed.
    pub fn watch_start<T>(&self, spawn: impl FnOnce(&AtomicI32) -> T) -> T {
        let _ = self.start_check.set(START_CHECK, START_CHECK);
        let result = spawn(&self.starting);
        self.starting.store(0, Ordering::SeqCst);
        let _ = self.start_check.set(Duration::ZERO, Duration::ZERO);
        result
    }

    pub fn note_command(&self, pid: Pid, is_running: bool) {
        if let Some(Ok(mut commands)) = self.commands.as_ref().map(Mutex::lock) {
            _ = if is_running { commands.insert(pid) } else { commands.remove(&pid) };
        }
    }

    /// Never returns if the sandbox is ending. The deaths that this brings are no command's result.
    pub fn stall_if_ending(&self) {
        drop(self.exit_reason.lock());
    }

    /// Ends the guest and everything that runs in the sandbox.
    pub fn end(&self, ending: Ending) -> ! {
        let exit_reason = self.exit_reason.lock();
        if let Ok(Some(file)) = exit_reason.as_deref() {
            let _ = rustix::io::write(file, ending.word().as_bytes());
        }
        match self.commands.as_ref().and_then(|commands| commands.lock().ok()) {
            Some(commands) => {
                for pid in commands.iter() {
                    let _ = rustix::process::kill_process_group(*pid, Signal::KILL);
                }
            }
            None => process_tree::kill_everyone(),
        }
        finish(self.exec_next.map_or(Ok(()), |exec_next| Err(exec_next())))
    }

    fn wait(&self, mut creator: Option<OwnedFd>, terminate: Option<OwnedFd>) -> Ending {
        loop {
            let (expiry, start_check) = (&self.expiry.0, &self.start_check.0);
            let sources = [Some(expiry), Some(start_check), creator.as_ref(), terminate.as_ref()];
            let [_, _, creator_exited, terminated] = readable(sources);
            if self.expiry.fired() {
                return Ending::Expired;
            }
            if terminated {
                return Ending::Stopped;
            }
            if creator_exited && !self.detached.load(Ordering::SeqCst) {
                return Ending::CreatorExited;
            }
            creator.take_if(|_| creator_exited);
            if self.start_check.fired() {
                self.kill_stopped_starter();
            }
        }
    }

    fn kill_stopped_starter(&self) {
        let Some(child) = Pid::from_raw(self.starting.load(Ordering::SeqCst)) else { return };
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if let Ok(Some(_)) = rustix::process::waitid(WaitId::Pid(child), options) {
            let _ = rustix::process::kill_process(child, Signal::KILL);
        }
    }
}

/// Waits until any of `sources` is readable, and says which are.
fn readable<const N: usize>(sources: [Option<&OwnedFd>; N]) -> [bool; N] {
    let mut polled: Vec<_> =
        sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let _ = rustix::event::poll(&mut polled, None);
    let mut results = polled.iter().map(|fd| !fd.revents().is_empty());
    sources.map(|source| source.is_some() && results.next() == Some(true))
}
