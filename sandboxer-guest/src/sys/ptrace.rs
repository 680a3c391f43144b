//! Tracing threads on x86-64.

use std::ffi::{c_int, c_uint, c_void};
use std::io;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::process::{Pid, WaitId, WaitIdOptions};

pub use libc::user_regs_struct as Registers;

// glibc and musl give these different types, and musl lacks the last three.
const CONT: c_uint = 7;
const POKEUSER: c_uint = 6;
const GETREGS: c_uint = 12;
const SETREGS: c_uint = 13;
const SYSCALL: c_uint = 24;
const GETEVENTMSG: c_uint = 0x4201;
const GETSIGINFO: c_uint = 0x4202;
const SETSIGINFO: c_uint = 0x4203;
const SEIZE: c_uint = 0x4206;
const LISTEN: c_uint = 0x4208;
const GETSIGMASK: c_uint = 0x420a;
const SETSIGMASK: c_uint = 0x420b;
const GET_SYSCALL_INFO: c_uint = 0x420e;

const EVENT_STOP: c_int = 128;
const INFO_EXIT: u8 = 2;

/// A thread, by its id as the tracer sees it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tracee(pub Pid);

/// Why a tracee has been reported.
#[derive(Clone, Copy)]
pub enum Event {
    Ended,
    /// A filter has asked for the tracer, and the call has not run yet.
    Seccomp,
    /// It is entering or leaving a call.
    Syscall,
    /// It has made a process or a thread.
    Forked,
    Executed,
    /// Job control has stopped it.
    Stopped,
    /// It is new, or job control has let it go on.
    Woken,
    /// This signal is about to be delivered.
    Signal(c_int),
}

/// `struct ptrace_syscall_info`.
#[derive(Default)]
#[repr(C)]
pub struct Syscall {
    op: u8,
    padding: [u8; 3],
    pub arch: u32,
    instruction_pointer: u64,
    pub stack_pointer: u64,
    /// Its number, or at its exit its result.
    pub value: i64,
    pub args: [u64; 6],
    filter_data: u64,
}

impl Syscall {
    pub fn is_exit(&self) -> bool {
        self.op == INFO_EXIT
    }
}

/// `siginfo_t`, with the fields of a signal that a process has sent.
#[repr(C)]
pub struct SignalInfo {
    number: c_int,
    errno: c_int,
    pub code: c_int,
    padding: c_int,
    pub pid: i32,
    pub uid: u32,
    rest: [u64; 13],
}

fn checked(result: i64) -> Result<usize> {
    let error = || Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    usize::try_from(result).map_err(|_| error())
}

/// The next event of one tracee, or of any. With `blocks` unset, `None` means that there is none yet.
pub fn wait(only: Option<Tracee>, blocks: bool) -> Result<Option<(Tracee, Event)>> {
    let mut status = 0;
    let options = libc::__WALL | if blocks { 0 } else { libc::WNOHANG };
    let which = only.map_or(-1, |tracee| tracee.0.as_raw_pid());
    // SAFETY: the call writes one `int`.
    let pid = checked(unsafe { libc::waitpid(which, &mut status, options) }.into())?;
    let Some(pid) = Pid::from_raw(pid as i32) else { return Ok(None) };
    let event = match (status >> 16, libc::WSTOPSIG(status)) {
        _ if !libc::WIFSTOPPED(status) => Event::Ended,
        (libc::PTRACE_EVENT_SECCOMP, _) => Event::Seccomp,
        (libc::PTRACE_EVENT_EXEC, _) => Event::Executed,
        (EVENT_STOP, libc::SIGTRAP) => Event::Woken,
        (EVENT_STOP, _) => Event::Stopped,
        (1.., _) => Event::Forked,
        (_, signal) if signal == libc::SIGTRAP | 0x80 => Event::Syscall,
        (_, signal) => Event::Signal(signal),
    };
    Ok(Some((Tracee(pid), event)))
}

/// Closes every descriptor but `kept`, which stdio then stands for too. Nothing may use another afterwards.
pub fn close_all_but(kept: BorrowedFd) -> Result<()> {
    rustix::stdio::dup2_stdin(kept)?;
    rustix::stdio::dup2_stdout(kept)?;
    rustix::stdio::dup2_stderr(kept)?;
    let kept = kept.as_raw_fd() as c_uint;
    for (first, last) in
        [(3, kept - 1), (kept + 1, c_uint::MAX)].into_iter().filter(|(a, b)| a <= b)
    {
        // SAFETY: the caller never returns to the owners of these, and so none is closed twice.
        checked(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })?;
    }
    Ok(())
}

/// Sets how many bytes a System V queue may hold. The queue becomes this process's, with mode 0600.
pub fn set_queue_size(queue: c_int, bytes: u64) -> Result<()> {
    // SAFETY: the structure holds only integers.
    let mut settings: libc::msqid_ds = unsafe { std::mem::zeroed() };
    settings.msg_perm.uid = rustix::process::geteuid().as_raw();
    settings.msg_perm.gid = rustix::process::getegid().as_raw();
    settings.msg_perm.mode = 0o600;
    settings.msg_qbytes = bytes;
    // SAFETY: the call reads one such structure.
    checked(unsafe { libc::msgctl(queue, libc::IPC_SET, &mut settings) }.into()).map(drop)
}

/// A structure of the kernel's whose padding is all in named fields.
pub trait Plain: Sized {
    fn bytes(&self) -> &[u8] {
        // SAFETY: the types below are `repr(C)` and have no byte that is not initialised.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

impl Plain for rustix::fs::Stat {}
impl Plain for rustix::fs::Statx {}
impl Plain for libc::sock_filter {}

impl Tracee {
    /// A request that takes no pointer of ours.
    fn tell(self, request: c_uint, address: usize, data: usize) -> Result<()> {
        // SAFETY: the kernel takes neither argument for an address in this process.
        checked(unsafe {
            libc::syscall(libc::SYS_ptrace, request, self.0.as_raw_pid(), address, data)
        })
        .map(drop)
    }

    /// A request that reads or writes one `T`. Those that want its size take that first.
    fn exchange<T>(self, request: c_uint, value: *mut T) -> Result<()> {
        // SAFETY: each caller passes a valid `T` of the type that its request has.
        checked(unsafe {
            libc::syscall(libc::SYS_ptrace, request, self.0.as_raw_pid(), size_of::<T>(), value)
        })
        .map(drop)
    }

    fn get<T>(self, request: c_uint) -> Result<T> {
        let mut value = MaybeUninit::<T>::zeroed();
        self.exchange(request, value.as_mut_ptr())?;
        // SAFETY: each `T` here holds only integers.
        Ok(unsafe { value.assume_init() })
    }

    /// Traces it and all that it starts. They are killed when the tracer ends.
    pub fn seize(self) -> Result<()> {
        let options = libc::PTRACE_O_TRACESYSGOOD
            | libc::PTRACE_O_TRACEFORK
            | libc::PTRACE_O_TRACEVFORK
            | libc::PTRACE_O_TRACECLONE
            | libc::PTRACE_O_TRACEEXEC
            | libc::PTRACE_O_TRACESECCOMP
            | libc::PTRACE_O_EXITKILL;
        self.tell(SEIZE, 0, options as usize)
    }

    /// Lets it go on, with a signal or with 0. If it is `watched`, it stops on entering and leaving each call.
    pub fn resume(self, watched: bool, signal: c_int) -> Result<()> {
        self.tell(if watched { SYSCALL } else { CONT }, 0, signal as usize)
    }

    /// Whether its end has yet to be reported. After that, its id could be any process's on the host.
    pub fn is_ours(self) -> bool {
        let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        rustix::process::waitid(WaitId::Pid(self.0), only_look).is_ok()
    }

    /// Sends its process any signal, unless it has gone.
    pub fn signal(self, signal: c_int) {
        if self.is_ours() {
            // SAFETY: the call takes no pointer.
            unsafe { libc::kill(self.0.as_raw_pid(), signal) };
        }
    }

    /// Leaves it stopped until job control lets it go on.
    pub fn listen(self) -> Result<()> {
        self.tell(LISTEN, 0, 0)
    }

    /// After a fork, the new thread. After an exec, this one as it was known before.
    pub fn other(self) -> Result<Self> {
        Pid::from_raw(self.get::<u64>(GETEVENTMSG)? as i32).map(Self).ok_or(Errno::SRCH)
    }

    pub fn syscall(self) -> Result<Syscall> {
        self.get(GET_SYSCALL_INFO)
    }

    pub fn registers(self) -> Result<Registers> {
        self.get(GETREGS)
    }

    pub fn set_registers(self, mut registers: Registers) -> Result<()> {
        self.exchange(SETREGS, &raw mut registers)
    }

    /// Keeps the call that it is entering from running.
    pub fn skip(self) -> Result<()> {
        self.tell(POKEUSER, offset_of!(Registers, orig_rax), usize::MAX)
    }

    pub fn set_result(self, result: i64) -> Result<()> {
        self.tell(POKEUSER, offset_of!(Registers, rax), result as usize)
    }

    pub fn signal_info(self) -> Result<SignalInfo> {
        self.get(GETSIGINFO)
    }

    pub fn set_signal_info(self, mut info: SignalInfo) -> Result<()> {
        self.exchange(SETSIGINFO, &raw mut info)
    }

    /// Sets the signals that it blocks, and gives those that it did.
    pub fn swap_blocked(self, mut blocked: u64) -> Result<u64> {
        let before = self.get(GETSIGMASK)?;
        self.exchange(SETSIGMASK, &raw mut blocked).map(|()| before)
    }

    /// Reads its memory up to the first page that is missing, and gives the number of bytes.
    pub fn read(self, address: u64, to: &mut [u8]) -> Result<usize> {
        let ours = libc::iovec { iov_base: to.as_mut_ptr().cast(), iov_len: to.len() };
        let its = libc::iovec { iov_base: address as *mut c_void, iov_len: to.len() };
        // SAFETY: the kernel writes at most `to`, and checks the other address itself.
        checked(unsafe { libc::process_vm_readv(self.0.as_raw_pid(), &ours, 1, &its, 1, 0) } as i64)
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> Result<()> {
        let ours = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let its = libc::iovec { iov_base: address as *mut c_void, iov_len: bytes.len() };
        // SAFETY: the kernel only reads `bytes`, and checks the other address itself.
        let written =
            checked(unsafe { libc::process_vm_writev(self.0.as_raw_pid(), &ours, 1, &its, 1, 0) }
                as i64)?;
        if written == bytes.len() { Ok(()) } else { Err(Errno::FAULT) }
    }
}
