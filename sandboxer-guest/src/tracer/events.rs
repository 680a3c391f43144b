//! What is done at each stop of a tracee.

use std::time::Instant;

use rustix::io::{Errno, Result};

use super::call::{Action, Call, require, result_of};
use super::{Tracer, calls, inject};
use crate::bpf::AUDIT_ARCH;
use crate::sys::ptrace::{Event, Syscall, Tracee};

impl Tracer {
    pub fn handle(&mut self, tracee: Tracee, event: Event) -> Result<()> {
        let mut signal = 0;
        match event {
            Event::Ended => {
                self.forget(tracee);
                return Ok(());
            }
            Event::Executed => self.executed(tracee)?,
            _ if !self.tasks.all.contains_key(&tracee) => {
                self.tasks.unclaimed.insert(tracee, (event, Instant::now()));
                return Ok(());
            }
            Event::Stopped => {
                self.tasks.get(tracee)?.is_stopped = true;
                return tracee.listen();
            }
            // `SIGCONT` does this to every thread, even of a process that was not stopped.
            Event::Woken => {
                self.tasks.get(tracee)?.is_stopped = false;
                self.undo_interruption(tracee)?;
            }
            Event::Forked => self.forked(tracee)?,
            Event::Seccomp => self.trapped(tracee)?,
            Event::Syscall => self.stepped(tracee)?,
            Event::Signal(number) => signal = self.deliver(tracee, number)?,
        }
        tracee.resume(self.tasks.get(tracee)?.is_watched(), signal)
    }

    pub fn forget(&mut self, tracee: Tracee) {
        self.tasks.all.remove(&tracee);
        self.tasks.unclaimed.remove(&tracee);
        self.files.complete_birth(tracee);
    }

    fn forked(&mut self, parent: Tracee) -> Result<()> {
        let child = parent.other()?;
        if !child.is_ours() {
            return Ok(());
        }
        let parent = self.tasks.get(parent)?;
        let mut task = parent.child();
        if std::mem::take(&mut parent.was_given_a_filter) {
            task.wanted = task.wanted.with(std::mem::take(&mut task.filters));
        }
        self.tasks.all.insert(child, task);
        // A thread that is made while job control stops its process starts out stopped.
        if let Some((event, _)) = self.tasks.unclaimed.remove(&child) {
            // It may have been killed since.
            let _ = self.handle(child, event);
        }
        Ok(())
    }

    /// A filter has stopped it before a call.
    fn trapped(&mut self, tracee: Tracee) -> Result<()> {
        if self.tasks.get(tracee)?.injection.is_some() {
            return Ok(());
        }
        let syscall = tracee.syscall()?;
        if syscall.arch != AUDIT_ARCH {
            return self.refuse_32_bits(tracee, &syscall);
        }
        let action = calls::handler(syscall.value)(&mut Call::new(self, tracee, syscall.args)?);
        let result = match action {
            Ok(Action::Allow) => return Ok(()),
            Ok(Action::Then(at_exit)) => {
                self.tasks.get(tracee)?.at_exit = Some(at_exit.with(syscall.args));
                return Ok(());
            }
            Ok(Action::Inject(script)) => return self.inject_at_entry(tracee, script),
            Ok(Action::Return(value)) => Ok(value),
            Err(errno) => Err(errno),
        };
        tracee.skip()?;
        tracee.set_result(result_of(result))
    }

    /// It is being watched, and is entering or leaving a call.
    fn stepped(&mut self, tracee: Tracee) -> Result<()> {
        let syscall = tracee.syscall()?;
        let task = self.tasks.get(tracee)?;
        if let Some(injection) = &task.injection {
            return match syscall.is_exit() {
                true => self.advance(tracee, syscall.value),
                false => require(injection.expects(&syscall), Errno::PERM),
            };
        }
        task.note_progress(&syscall);
        if syscall.is_exit() {
            self.finish(tracee, &syscall)
        } else if task.lacks_a_filter() && syscall.arch == AUDIT_ARCH {
            let script = inject::missing_filters(task);
            self.inject_at_entry(tracee, script)
        } else {
            Ok(())
        }
    }

    fn finish(&mut self, tracee: Tracee, syscall: &Syscall) -> Result<()> {
        let Some(at_exit) = self.tasks.get(tracee)?.at_exit.take() else { return Ok(()) };
        let has_failed = syscall.value < 0;
        let action = match has_failed {
            true => Ok(Action::Allow),
            false => (at_exit.work)(&mut Call::new(self, tracee, at_exit.args)?, syscall.value),
        };
        self.files.births.remove(&tracee);
        match action {
            Ok(Action::Allow | Action::Then(_)) => Ok(()),
            Ok(Action::Inject(script)) => self.inject_at_exit(tracee, script),
            Ok(Action::Return(value)) => tracee.set_result(value),
            Err(errno) => tracee.set_result(result_of(Err(errno))),
        }
    }

    /// Turns its call into a `write` of the reason, and kills it afterwards.
    fn refuse_32_bits(&mut self, tracee: Tracee, syscall: &Syscall) -> Result<()> {
        const I386_WRITE: u64 = 4;
        let task = self.tasks.get(tracee)?;
        // The write has not gone through, and it is trying something else.
        if std::mem::replace(&mut task.has_own_filter, true) {
            return Err(Errno::NOSYS);
        }
        let text = inject::refusal("a 32-bit program");
        let mut registers = tracee.registers()?;
        registers.orig_rax = I386_WRITE;
        (registers.rbx, registers.rcx, registers.rdx) =
            (2, syscall.stack_pointer, text.len() as u64);
        tracee.write(syscall.stack_pointer, text.as_bytes())?;
        let kill = |call: &mut Call, _| {
            call.tracee.signal(libc::SIGKILL);
            Ok(Action::Allow)
        };
        task.at_exit = Some(super::call::AtExit::new(kill));
        tracee.set_registers(registers)
    }
}
