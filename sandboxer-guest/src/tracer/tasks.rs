//! The threads that are traced.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::call::AtExit;
use super::calls::Filters;
use super::credentials::Credentials;
use super::inject::Injection;
use super::signals::Interrupted;
use crate::sys::ptrace::{Event, Tracee};

/// How long a new thread waits for its parent to report it. A parent that was killed in the fork never does.
const ORPHANED_AFTER: Duration = Duration::from_secs(10);

pub struct Task {
    pub credentials: Rc<Credentials>,
    /// The filters that it has, and those that it is to get before its next call.
    pub filters: Filters,
    pub wanted: Filters,
    /// Whether another thread has given it a filter, which a fork that was under way would have missed.
    pub was_given_a_filter: bool,
    /// Such a filter could kill it for a call that is injected.
    pub has_own_filter: bool,
    pub is_chrooted: bool,
    /// Whether it has the guest's memory, as a command does until its exec.
    pub is_guest: bool,
    /// Whether job control has stopped it.
    pub is_stopped: bool,
    /// What is left to do of the call that it is in.
    pub at_exit: Option<AtExit>,
    pub injection: Option<Injection>,
    pub interrupted: Option<Interrupted>,
    numbers: OnceCell<Numbers>,
}

/// The ids of a thread and of its process.
#[derive(Clone, Copy)]
pub struct Numbers {
    /// As the tracer sees it.
    pub process: Pid,
    pub inner_process: i32,
    pub inner_thread: i32,
}

impl Task {
    fn new(credentials: Rc<Credentials>) -> Self {
        Self {
            credentials,
            filters: Filters::default(),
            wanted: Filters::default(),
            was_given_a_filter: false,
            has_own_filter: false,
            is_chrooted: false,
            is_guest: true,
            is_stopped: false,
            at_exit: None,
            injection: None,
            interrupted: None,
            numbers: OnceCell::new(),
        }
    }

    /// A thread that has inherited all of this one's.
    pub fn child(&self) -> Self {
        let &Self { filters, wanted, has_own_filter, is_chrooted, is_guest, .. } = self;
        Self {
            filters,
            wanted,
            has_own_filter,
            is_chrooted,
            is_guest,
            ..Self::new(Rc::clone(&self.credentials))
        }
    }

    pub fn set_credentials(&mut self, credentials: Credentials) {
        self.wanted.user |= !credentials.is_plain_root();
        self.credentials = Rc::new(credentials);
    }

    /// Whether it must stop at the entry and the exit of its calls.
    pub fn is_watched(&self) -> bool {
        self.at_exit.is_some()
            || self.injection.is_some()
            || self.interrupted.is_some()
            || self.lacks_a_filter()
    }

    pub fn lacks_a_filter(&self) -> bool {
        self.filters.with(self.wanted) != self.filters
    }
}

pub struct Tasks {
    pub guest: Tracee,
    pub all: HashMap<Tracee, Task>,
    /// New threads that have been reported before their parent's fork, with what and when. They have not run yet.
    pub unclaimed: HashMap<Tracee, (Event, Instant)>,
    /// The host's `/proc`.
    proc: OwnedFd,
}

impl Tasks {
    pub fn new(guest: Tracee, proc: OwnedFd) -> Self {
        let all = HashMap::from([(guest, Task::new(Rc::new(Credentials::of_the_guest())))]);
        Self { guest, all, unclaimed: HashMap::new(), proc }
    }

    pub fn get(&mut self, tracee: Tracee) -> Result<&mut Task> {
        self.all.get_mut(&tracee).ok_or(Errno::SRCH)
    }

    /// Kills each thread whose parent will not claim it, as if that had died before the fork. Says whether
    /// any other is waiting.
    pub fn kill_orphans(&mut self) -> bool {
        let orphans = self.unclaimed.extract_if(|_, (_, since)| since.elapsed() > ORPHANED_AFTER);
        orphans.for_each(|(orphan, _)| orphan.signal(libc::SIGKILL));
        !self.unclaimed.is_empty()
    }

    /// Opens something in a thread's folder of `/proc`.
    pub fn open(
        &self,
        tracee: Tracee,
        name: impl std::fmt::Display,
        flags: OFlags,
    ) -> Result<OwnedFd> {
        let path = format!("{}/{name}", tracee.0.as_raw_pid());
        rustix::fs::openat(&self.proc, path, flags | OFlags::CLOEXEC, Mode::empty())
    }

    pub fn read(&self, tracee: Tracee, name: impl std::fmt::Display) -> Result<String> {
        let mut bytes = Vec::new();
        let mut file = File::from(self.open(tracee, name, OFlags::RDONLY)?);
        std::io::Read::read_to_end(&mut file, &mut bytes).map_err(|_| Errno::SRCH)?;
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    pub fn numbers(&self, tracee: Tracee) -> Result<Numbers> {
        let known = &self.all.get(&tracee).ok_or(Errno::SRCH)?.numbers;
        if let Some(numbers) = known.get() {
            return Ok(*numbers);
        }
        let status = self.read(tracee, "status")?;
        let numbers = Numbers {
            process: Pid::from_raw(last_number(&status, "Tgid:")?).ok_or(Errno::SRCH)?,
            inner_process: last_number(&status, "NStgid:")?,
            inner_thread: last_number(&status, "NSpid:")?,
        };
        Ok(*known.get_or_init(|| numbers))
    }

    /// Whether it is a thread of PID 1. One with the guest's memory is, unless it is known not to be.
    pub fn is_in_the_guest(&self, tracee: Tracee) -> bool {
        self.all.get(&tracee).is_some_and(|task| task.is_guest)
            && !self.numbers(tracee).is_ok_and(|it| it.process != self.guest.0)
    }

    /// The thread that has this id inside.
    pub fn find(&self, inner: i32) -> Option<(Tracee, &Task)> {
        let has_it = |tracee| self.numbers(tracee).is_ok_and(|it| it.inner_thread == inner);
        self.all.iter().find(|(tracee, _)| has_it(**tracee)).map(|(tracee, task)| (*tracee, task))
    }

    /// Changes every thread of this one's process.
    pub fn change_process(&mut self, tracee: Tracee, change: impl Fn(&mut Task)) -> Result<()> {
        for name in crate::tree::names(self.open(tracee, "task", OFlags::RDONLY)?)? {
            let thread = name.to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
            thread.and_then(|pid| self.all.get_mut(&Tracee(pid))).into_iter().for_each(&change);
        }
        Ok(())
    }
}

/// The last number on the line of `text` that starts with `key`. Of a thread's ids, that is the innermost.
pub fn last_number(text: &str, key: &str) -> Result<i32> {
    let line = text.lines().find_map(|line| line.strip_prefix(key));
    line.and_then(|line| line.split_whitespace().last()?.parse().ok()).ok_or(Errno::SRCH)
}
