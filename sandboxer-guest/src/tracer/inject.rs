//! Having a tracee make calls of ours, from the `syscall` instruction at which it has stopped.
//!
//! Each step is taken at the exit of the one before, so the tracer never waits for one tracee alone.

use libc::c_long;
use rustix::io::{Errno, Result};

use super::Tracer;
use super::call::{Action, Call, Outcome, result_of};
use super::calls;
use super::tasks::Task;
use crate::bpf::AUDIT_ARCH;
use crate::sys::ptrace::{Plain, Registers, Syscall, Tracee};

/// The length of the `syscall` instruction.
const INSTRUCTION: u64 = 2;

pub enum Step {
    Call(c_long, [u64; 6]),
    /// The end. The call that it was entering is made again, or the one that it was leaving returns.
    Resume,
    /// The end. The call that it was entering fails.
    Fail(Errno),
}

/// Gives the next step, from the results of those before.
pub type Script = Box<dyn FnMut(&mut Call, &[i64]) -> Result<Step>>;

pub struct Injection {
    script: Script,
    results: Vec<i64>,
    /// The call that it has been set to make.
    expected: Option<(c_long, [u64; 6])>,
    /// Whether the next exit is that of the call which it was entering.
    is_leaving_its_own: bool,
    /// Those with which it goes on afterwards.
    registers: Registers,
    /// The address after the instruction.
    after: u64,
    blocked: u64,
}

impl Injection {
    /// Another thread can rewrite the instruction, and so have this one make any call, which no handler would see.
    pub fn expects(&self, entry: &Syscall) -> bool {
        entry.arch == AUDIT_ARCH && self.expected == Some((entry.value, entry.args))
    }
}

impl Tracer {
    pub fn inject_at_entry(&mut self, tracee: Tracee, script: Script) -> Result<()> {
        let own = tracee.registers()?;
        let again = Registers { rip: own.rip - INSTRUCTION, rax: own.orig_rax, ..own };
        self.begin(tracee, script, again, own.rip, true)?;
        tracee.skip()
    }

    pub fn inject_at_exit(&mut self, tracee: Tracee, script: Script) -> Result<()> {
        let own = tracee.registers()?;
        self.begin(tracee, script, own, own.rip, false)?;
        self.take_step(tracee)
    }

    fn begin(
        &mut self,
        tracee: Tracee,
        script: Script,
        registers: Registers,
        after: u64,
        is_entering: bool,
    ) -> Result<()> {
        // No handler may run on our registers.
        let blocked = tracee.swap_blocked(u64::MAX)?;
        // With no call's number there, the kernel restarts nothing on the way out.
        let registers = Registers { orig_rax: u64::MAX, ..registers };
        let injection = Injection {
            script,
            results: Vec::new(),
            expected: None,
            is_leaving_its_own: is_entering,
            registers,
            after,
            blocked,
        };
        self.tasks.get(tracee)?.injection = Some(injection);
        Ok(())
    }

    /// A call has returned `result`.
    pub fn advance(&mut self, tracee: Tracee, result: i64) -> Result<()> {
        let injection = self.tasks.get(tracee)?.injection.as_mut().ok_or(Errno::INVAL)?;
        if !std::mem::take(&mut injection.is_leaving_its_own) {
            injection.results.push(result);
        }
        self.take_step(tracee)
    }

    fn take_step(&mut self, tracee: Tracee) -> Result<()> {
        let mut injection = self.tasks.get(tracee)?.injection.take().ok_or(Errno::INVAL)?;
        let Injection { registers, after, blocked, .. } = injection;
        let registers =
            match (injection.script)(&mut Call::new(self, tracee, [0; 6])?, &injection.results)? {
                Step::Call(number, args @ [rdi, rsi, rdx, r10, r8, r9]) => {
                    injection.expected = Some((number, args));
                    self.tasks.get(tracee)?.injection = Some(injection);
                    let (rip, rax) = (after - INSTRUCTION, number as u64);
                    return tracee.set_registers(Registers {
                        rip,
                        rax,
                        rdi,
                        rsi,
                        rdx,
                        r10,
                        r8,
                        r9,
                        ..registers
                    });
                }
                Step::Resume => registers,
                Step::Fail(errno) => {
                    Registers { rip: after, rax: result_of(Err(errno)) as u64, ..registers }
                }
            };
        tracee.swap_blocked(blocked)?;
        tracee.set_registers(registers)
    }
}

/// The result of a step that must not fail.
pub fn succeeded(result: i64) -> Result<u64> {
    u64::try_from(result).map_err(|_| Errno::from_raw_os_error(-result as i32))
}

/// The step that maps new memory.
pub fn map(size: usize) -> Step {
    let access = (libc::PROT_READ | libc::PROT_WRITE) as u64;
    let kind = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
    Step::Call(libc::SYS_mmap, [0, size as u64, access, kind, u64::MAX, 0])
}

/// Makes one call that needs memory, which is mapped for it: a thread's stack may have no room, as in Go.
/// `prepare` gets the address, and gives the bytes for it and the call. `conclude` gets that call's result.
fn with_memory(
    size: usize,
    prepare: impl Fn(u64) -> (Vec<u8>, Step) + 'static,
    conclude: impl Fn(&mut Call, i64) -> Result<Step> + 'static,
) -> Script {
    Box::new(move |call, results| match *results {
        [] => Ok(map(size)),
        [address] => {
            let (bytes, step) = prepare(succeeded(address)?);
            call.tracee.write(address as u64, &bytes).map(|()| step)
        }
        [address, _] => Ok(Step::Call(libc::SYS_munmap, [address as u64, size as u64, 0, 0, 0, 0])),
        [_, result, ..] => conclude(call, result),
    })
}

/// Installs the filters that a thread wants and lacks.
pub fn missing_filters(task: &Task) -> Script {
    let wanted = task.wanted;
    let filter = calls::filter_for(wanted, task.filters);
    // Each thread of the guest acts as a user of its own, and commands inherit from the one that stays root.
    let is_for_all_threads = !task.is_guest;
    let flags = if is_for_all_threads { libc::SECCOMP_FILTER_FLAG_TSYNC } else { 0 };
    let header = size_of::<libc::sock_fprog>();
    let size = header + size_of_val(&filter[..]);
    let prepare = move |address: u64| {
        let program = [filter.len() as u64, address + header as u64].map(u64::to_ne_bytes).concat();
        let bytes = program.iter().chain(filter.iter().flat_map(Plain::bytes)).copied().collect();
        (
            bytes,
            Step::Call(
                libc::SYS_seccomp,
                [libc::SECCOMP_SET_MODE_FILTER.into(), flags, address, 0, 0, 0],
            ),
        )
    };
    with_memory(size, prepare, move |call, result| {
        super::call::require(result == 0, Errno::NOSYS)?;
        let note = |task: &mut Task| task.filters = task.filters.with(wanted);
        match is_for_all_threads {
            true => {
                call.tracer.tasks.change_process(call.tracee, |task| {
                    note(task);
                    task.was_given_a_filter = true;
                })?;
                call.task_mut()?.was_given_a_filter = false;
            }
            false => note(call.task_mut()?),
        }
        Ok(Step::Resume)
    })
}

/// The line that says why `what` cannot work.
pub fn refusal(what: &str) -> String {
    format!(
        "sandboxer: {what} cannot work with ids = \"emulated\"; it needs ids = \"range\", \
         and `sandboxer doctor` says how to get that\n"
    )
}

impl Call<'_> {
    /// Fails a call that cannot be emulated, and says so on the tracee's stderr. The tracee writes that itself,
    /// since a write can block.
    pub fn refuse(&self, what: &str, errno: Errno) -> Outcome {
        if self.task().has_own_filter {
            return Err(errno);
        }
        let text = refusal(what).into_bytes();
        let size = text.len();
        let prepare = move |address| {
            (text.clone(), Step::Call(libc::SYS_write, [2, address, size as u64, 0, 0, 0]))
        };
        Ok(Action::Inject(with_memory(size, prepare, move |_, _| Ok(Step::Fail(errno)))))
    }
}
