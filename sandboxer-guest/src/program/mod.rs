//! The program, in its roles.

mod apply;
mod connections;
mod folders;
mod gateway;
mod launch;
mod remote;
mod serve;
mod shim;
mod subprocess;
mod timer;

use crate::error::{Context, Fault, FaultKind};
use crate::sys;

const USAGE: &str = "\
usage: sandboxer-guest serve [--stdio] [--listen PATH]

This program is a part of sandboxer, which starts it inside each sandbox.";

/// Runs the role that the first argument names. `check` only shows that the program can start.
pub fn main() -> ! {
    let mut args = std::env::args_os().skip(1);
    let outcome = match args.next().as_ref().and_then(|role| role.to_str()) {
        Some("launch") => launch::run(),
        Some("launch-for") => remote::successor::run(),
        Some("subprocess") => subprocess::run(args),
        Some("apply") => apply::run(args.next(), apply::apply),
        Some("swap") => apply::run(args.next(), apply::swap),
        Some("as") => apply::run_as(args),
        Some("gateway") => gateway::run(args),
        Some(
            role @ ("supervise" | "is-supervised" | "start-shim" | "relay" | "stop" | "stop-all"
            | "wipe"),
        ) => remote::run(role, args),
        Some("enclose") => remote::enclose::run(args.next()),
        Some("pod-shim") => remote::pod::shim(args),
        Some("pod-answer") => remote::pod::answer(),
        Some("pod-visit") => remote::pod::visit(),
        Some("pod-guest") => remote::pod::guest(args),
        Some("with-folders") => folders::run(args),
        Some("check") => Ok(()),
        Some("serve") => serve::Options::parse(args).and_then(serve::run),
        _ => Err(usage()),
    };
    finish(outcome)
}

/// Sheds what a child of the host inherits. Out of the caller's session, it gets no Ctrl-C and has
/// no terminal to inject into.
fn leave_the_caller() -> Result<(), Fault> {
    sys::close_leaked_descriptors().context(|| "cannot close inherited descriptors")?;
    sys::reset_signals();
    rustix::process::setsid().context(|| "cannot start a session")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(())
}

/// Ends this process, which may be a forked one.
fn finish(outcome: Result<(), Fault>) -> ! {
    if let Err(fault) = &outcome {
        let _ = rustix::io::write(rustix::stdio::stderr(), format!("{fault}\n").as_bytes());
    }
    sys::exit_now(outcome.is_err().into())
}

fn usage() -> Fault {
    Fault::new(FaultKind::Invalid, USAGE)
}
