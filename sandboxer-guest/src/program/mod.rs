//! The program, in its roles.

mod launch;
mod serve;

use crate::sys;
use crate::wire::{Fault, FaultKind};

const USAGE: &str = "\
usage: sandboxer-guest serve [--stdio] [--listen PATH]

This program is a part of sandboxer, which starts it inside each sandbox.";

/// Runs the role that the first argument names.
pub fn main() -> ! {
    let mut args = std::env::args_os().skip(1);
    let outcome = match args.next().as_ref().and_then(|role| role.to_str()) {
        Some("launch") => launch::run(),
        Some("serve") => serve::Options::parse(args).and_then(serve::run),
        _ => Err(usage()),
    };
    finish(outcome)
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
