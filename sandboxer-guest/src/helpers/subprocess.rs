//! The `subprocess` role: see [`crate::plan::subprocess`].

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Child;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::error::{Context, Fault};
use crate::plan::subprocess::{CANCELLABLE, TIMED_OUT, TRAILER};
use crate::role::{Args, detach_from_caller};
use crate::sys;

/// How long a program that is asked to end has to tidy up.
const GRACE: Duration = Duration::from_secs(5);

pub fn run(mut args: Args) -> Result<(), Fault> {
    let cancellable = args.required()? == CANCELLABLE;
    let limit = args.parse()?;
    let argv: Vec<_> = args.collect();
    detach_from_caller()?;
    sys::block_all_signals(true);

    let spawned = sys::command(&argv).and_then(|mut command| command.process_group(0).spawn());
    let child = spawned.context(|| format!("cannot run {:?}", argv[0]))?;
    let word = supervise(child, Duration::from_secs(limit), cancellable)
        .context(|| "cannot wait for the program")?;
    let _ = rustix::io::write(rustix::stdio::stderr(), &[TRAILER, word.as_bytes(), b"\n"].concat());
    Ok(())
}

fn supervise(mut child: Child, limit: Duration, cancellable: bool) -> io::Result<String> {
    let (pid, stderr) = (Pid::from_child(&child), rustix::stdio::stderr());
    let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    let exits_within = |limit: Duration, or_unheard: bool| {
        // A pipe with no reader reports an error, whichever events are asked for.
        let mut fds =
            [PollFd::new(&pidfd, PollFlags::IN), PollFd::new(&stderr, PollFlags::empty())];
        let limit = limit.try_into().ok();
        let _ = rustix::event::poll(&mut fds[..1 + usize::from(or_unheard)], limit.as_ref());
        !fds[0].revents().is_empty()
    };
    if exits_within(limit, cancellable) {
        let status = child.wait()?;
        let code = status.code().or(status.signal().map(|signal| 128 + signal));
        return Ok(code.unwrap_or(1).to_string());
    }
    let _ = rustix::process::kill_process_group(pid, Signal::TERM);
    exits_within(GRACE, false);
    let _ = rustix::process::kill_process_group(pid, Signal::KILL);
    child.wait().map(|_| TIMED_OUT.into())
}
