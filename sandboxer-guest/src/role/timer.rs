//! A timer on the clock that keeps counting while the machine is suspended.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// How long a guest or a shim waits to be claimed.
pub const UNCLAIMED: Duration = Duration::from_secs(600);

/// A timerfd, which is readable once the timer has fired.
pub struct Timer(pub OwnedFd);

impl Timer {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(rustix::time::timerfd_create(TimerfdClockId::Boottime, flags)?))
    }

    pub fn once_in(&self, delay: Duration) -> io::Result<()> {
        self.set(delay.max(Duration::from_nanos(1)), Duration::ZERO)
    }

    /// The kernel takes a `first` of zero for switching the timer off.
    pub fn set(&self, first: Duration, every: Duration) -> io::Result<()> {
        let timespec = |duration| Timespec::try_from(duration).map_err(io::Error::other);
        let schedule = Itimerspec { it_value: timespec(first)?, it_interval: timespec(every)? };
        rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &schedule)?;
        Ok(())
    }

    pub fn fired(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}
