//! Starting a command the way `posix_spawn` does: the child borrows this process's memory, and
//! this thread sleeps, until the `exec`. No page tables are copied.
//!
//! `posix_spawn` itself cannot set a limit in the child, nor tell a missing folder from a missing
//! program. The child's code only makes system calls: it must not allocate, lock or panic.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicI32;

use rustix::io::Errno;
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid};

use super::{block_all_signals, check, exit_now, ignore_unblockable_signal, queue_signals};

/// A command, in the form that the child needs.
pub struct Program<'a> {
    /// The paths to try, in order.
    pub candidates: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub cwd: CString,
    /// None of these may be 0, 1 or 2, which the child's `dup2` overwrites.
    pub stdio: [BorrowedFd<'a>; 3],
    /// Whether stdin is a terminal that is to control its session.
    pub has_terminal: bool,
    /// A limit, and the value that it gets in the child.
    pub mark: (Resource, u64),
    /// Becomes the child's limit on processes.
    pub max_processes: Option<u64>,
    /// Whom it runs as, if not as the guest.
    pub credentials: Option<&'a Credentials>,
    /// The guest's `oom_score_adj`, and what the child sets it back to before it does anything else.
    pub oom_score: Option<(BorrowedFd<'a>, &'a [u8])>,
}

/// A user, with its groups.
#[derive(Clone)]
pub struct Credentials {
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

/// Why a command did not start.
pub struct SpawnError {
    pub step: Step,
    pub error: io::Error,
}

/// The steps at which a start can fail.
#[derive(Clone, Copy)]
pub enum Step {
    Prepare,
    Become,
    Chdir,
    Exec,
}

struct Child<'a> {
    program: &'a Program<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failure: Option<(Step, Errno)>,
}

#[repr(align(16))]
struct Stack(#[allow(dead_code)] [u8; 32 << 10]);

/// Starts `program` in a session of its own. The kernel stores its pid in `starting` before it
/// runs. A child that fails exits, and is left for the reaper.
pub fn spawn(program: &Program, starting: &AtomicI32) -> Result<Pid, SpawnError> {
    let pointers = |strings: &[CString]| {
        strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let (argv, env) = (pointers(&program.argv), pointers(&program.env));
    let mut child = Child { program, argv, env, failure: None };
    let mut stack = MaybeUninit::<Stack>::uninit();
    let top = stack.as_mut_ptr().wrapping_add(1).cast();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT_SETTID | libc::SIGCHLD;
    // SAFETY: `CLONE_VFORK` holds this thread until the child is done with `stack` and `child`, and
    // the guest has no signal handler that could run on the shared memory.
    let pid = unsafe { libc::clone(run, top, flags, (&raw mut child).cast(), starting.as_ptr()) };
    if let Some((step, errno)) = child.failure {
        return Err(SpawnError { step, error: errno.into() });
    }
    check(pid)
        .and_then(|pid| Pid::from_raw(pid).ok_or_else(|| Errno::SRCH.into()))
        .map_err(|error| SpawnError { step: Step::Prepare, error })
}

extern "C" fn run(child: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Child`, and sleeps while this runs.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.failure = Some(if let Err(errno) = prepare(child.program) {
        (Step::Prepare, errno)
    } else if let Some(Err(errno)) = child.program.credentials.map(set_credentials) {
        (Step::Become, errno)
    } else if let Err(errno) = rustix::process::chdir(&*child.program.cwd) {
        (Step::Chdir, errno)
    } else {
        (Step::Exec, exec(child))
    });
    exit_now(127)
}

fn prepare(program: &Program) -> rustix::io::Result<()> {
    let _ = program.oom_score.map(|(file, value)| rustix::io::pwrite(file, value, 0));
    rustix::process::setsid()?;
    let (resource, mark) = program.mark;
    rustix::process::setrlimit(resource, Rlimit { current: Some(mark), maximum: Some(mark) })?;
    if let count @ Some(_) = program.max_processes {
        rustix::process::setrlimit(Resource::Nproc, Rlimit { current: count, maximum: count })?;
    }
    let [stdin, stdout, stderr] = program.stdio;
    if program.has_terminal {
        // Only the leader of a session with no terminal may take one, so this follows `setsid`.
        rustix::process::ioctl_tiocsctty(stdin)?;
    }
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)?;
    // The limit, the mask and an ignored signal would all survive the `exec`.
    queue_signals(true);
    ignore_unblockable_signal(false);
    block_all_signals(false);
    Ok(())
}

/// Uses the raw calls: libc's would signal every thread of the guest to do the same. The user id
/// comes last, since leaving root gives up the right to change groups.
fn set_credentials(Credentials { uid, gid, groups }: &Credentials) -> rustix::io::Result<()> {
    rustix::thread::set_thread_groups(groups)?;
    rustix::thread::set_thread_res_gid(*gid, *gid, *gid)?;
    rustix::thread::set_thread_res_uid(*uid, *uid, *uid)
}

/// Searches like `execvp`, but never hands a file to a shell.
fn exec(child: &Child) -> Errno {
    let mut worst = Errno::NOENT;
    for path in &child.program.candidates {
        // SAFETY: the path is a C string, and both arrays hold C strings and end with a null.
        unsafe { libc::execve(path.as_ptr(), child.argv.as_ptr(), child.env.as_ptr()) };
        match Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO) {
            Errno::NOENT | Errno::NOTDIR => {}
            Errno::ACCESS => worst = Errno::ACCESS,
            errno => return errno,
        }
    }
    worst
}
