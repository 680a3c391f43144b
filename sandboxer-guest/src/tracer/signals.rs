//! Delivering signals as if nobody were tracing.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use rustix::io::Result;

use super::Tracer;
use super::tasks::Task;
use crate::sys::ptrace::{Syscall, Tracee};

const EINTR: i64 = -(libc::EINTR as i64);
/// The kernel makes such a call again, or fails it with `EINTR` if a handler runs.
const ERESTARTNOHAND: i64 = -514;
/// Their fourth argument is a timeout in milliseconds.
const TIMED_WAITS: [i64; 2] = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait];

impl Tracer {
    /// Gives the signal that the tracee is to get, or 0.
    pub fn deliver(&mut self, tracee: Tracee, signal: c_int) -> Result<c_int> {
        self.undo_interruption(tracee)?;
        let mut info = tracee.signal_info()?;
        // The kernel keeps this from PID 1 only while that is not traced. A sender outside has no pid here.
        let is_from_outside = info.code == libc::SI_USER && info.pid == 0;
        if signal == libc::SIGSTOP
            && !is_from_outside
            && self.tasks.numbers(tracee)?.process == self.tasks.guest.0
        {
            return Ok(0);
        }
        if matches!(info.code, libc::SI_USER | libc::SI_TKILL)
            && let Some((_, sender)) = self.tasks.find(info.pid)
        {
            info.uid = sender.credentials.user.real;
            tracee.set_signal_info(info)?;
        }
        Ok(signal)
    }

    /// A signal that is ignored never wakes a thread, unless that is traced. Most calls then go on by themselves, but
    /// a few, such as `epoll_wait`, would fail.
    fn undo_interruption(&mut self, tracee: Tracee) -> Result<()> {
        let registers = tracee.registers()?;
        let call = registers.orig_rax as i64;
        // The descriptor is gone after a `close`, whatever that says.
        if registers.rax as i64 != EINTR || call < 0 || call == libc::SYS_close {
            return Ok(());
        }
        // The timeout starts anew each time, so a stream of signals would put it off for ever.
        if let (true, Ok(timeout)) =
            (TIMED_WAITS.contains(&call), u64::try_from(registers.r10 as i32))
        {
            let interrupted = &mut self.tasks.get(tracee)?.interrupted;
            if interrupted.get_or_insert_with(Instant::now).elapsed()
                >= Duration::from_millis(timeout)
            {
                *interrupted = None;
                return tracee.set_result(0);
            }
        }
        tracee.set_result(ERESTARTNOHAND)
    }
}

impl Task {
    /// Forgets an interrupted wait once it has ended, or a handler has taken over.
    pub fn note_progress(&mut self, syscall: &Syscall) {
        let is_still_in_it = match syscall.is_exit() {
            true => syscall.value == EINTR,
            false => TIMED_WAITS.contains(&syscall.value),
        };
        self.interrupted.take_if(|_| !is_still_in_it);
    }
}
