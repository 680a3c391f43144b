//! Delivering signals as if nobody were tracing.

use std::ffi::c_int;
use std::time::{Duration, Instant};

use rustix::io::Result;

use super::Tracer;
use super::call::Call;
use super::tasks::Task;
use crate::sys::ptrace::{Syscall, Tracee};

const EINTR: i64 = -(libc::EINTR as i64);
const EAGAIN: i64 = -(libc::EAGAIN as i64);
/// The kernel makes such a call again, or fails it with `EINTR` if a handler runs.
const ERESTARTNOHAND: i64 = -514;

/// A call with a timeout, and when a signal first interrupted it.
pub struct Interrupted {
    call: i64,
    since: Instant,
}

impl Tracer {
    /// Gives the signal that the tracee is to get, or 0.
    pub fn deliver(&mut self, tracee: Tracee, signal: c_int) -> Result<c_int> {
        self.undo_interruption(tracee)?;
        // The kernel keeps this from PID 1 only while that is not traced. What it says of the sender is no help:
        // once the queue is full, every signal seems to come from outside.
        if signal == libc::SIGSTOP && self.tasks.is_in_the_guest(tracee) {
            return Ok(0);
        }
        let mut info = tracee.signal_info()?;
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
    pub fn undo_interruption(&mut self, tracee: Tracee) -> Result<()> {
        let it = tracee.registers()?;
        let number = it.orig_rax as i64;
        // The descriptor is gone after a `close`, whatever that says.
        if it.rax as i64 != EINTR || number < 0 || number == libc::SYS_close {
            return Ok(());
        }
        let mut call = Call::new(self, tracee, [it.rdi, it.rsi, it.rdx, it.r10, it.r8, it.r9])?;
        // A timeout starts anew each time, so a stream of signals would put it off for ever.
        if let Some((timeout, result)) = timeout_of(&call, number) {
            let interrupted = &mut call.task_mut()?.interrupted;
            if interrupted
                .get_or_insert(Interrupted { call: number, since: Instant::now() })
                .since
                .elapsed()
                >= timeout
            {
                *interrupted = None;
                return tracee.set_result(result);
            }
        }
        tracee.set_result(ERESTARTNOHAND)
    }
}

/// A call's timeout, and what it returns when that is over.
fn timeout_of(call: &Call, number: i64) -> Option<(Duration, i64)> {
    let in_memory = |index: usize| {
        let time = call.read_longs(call.args[index], 2).ok()?;
        Duration::from_secs(time[0]).checked_add(Duration::from_nanos(time[1]))
    };
    Some(match number {
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => {
            (Duration::from_millis(call.int(3).try_into().ok()?), 0)
        }
        libc::SYS_epoll_pwait2 => (in_memory(3)?, 0),
        libc::SYS_io_getevents => (in_memory(4)?, 0),
        libc::SYS_rt_sigtimedwait => (in_memory(2)?, EAGAIN),
        libc::SYS_semtimedop => (in_memory(3)?, EAGAIN),
        // Any other waits on a socket.
        _ => (call.tracer.sockets.timeout_of(&call.find(&call.fd(0).ok()?).ok()?)?, EAGAIN),
    })
}

impl Task {
    /// Forgets an interrupted wait once it has ended, or a handler has taken over.
    pub fn note_progress(&mut self, syscall: &Syscall) {
        self.interrupted
            .take_if(|it| syscall.value != if syscall.is_exit() { EINTR } else { it.call });
    }
}
