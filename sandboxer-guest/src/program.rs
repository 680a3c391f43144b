//! The entry point. The first argument names a role; the host spells these names too.

use crate::error::Fault;
use crate::helpers::{apply, launch, layers, peers, remote, subprocess};
use crate::init;
use crate::role::{Args, finish, usage};

/// Runs the role that the command line names, and exits.
pub fn main() -> ! {
    finish(run(Args::from_env()))
}

fn run(mut args: Args) -> Result<(), Fault> {
    match args.parse::<String>()?.as_str() {
        "serve" => init::run(init::Options::parse(args)?),
        "with-folders" => init::run_with_folders(args),
        // A gateway has arguments of its own only so that `ps` tells it from a shim.
        "launch" | "gateway" => launch::run(launch::Creator::Parent),
        "launch-for" => launch::run(launch::Creator::AnyProcess),
        "layers" => layers::run(args),
        "peers" => peers::run(),
        "subprocess" => subprocess::run(args),
        "apply" => apply::run(args, apply::apply),
        "swap" => apply::run(args, apply::swap),
        "as" => apply::run_as(args),

        role @ ("supervise" | "is-supervised" | "start-shim" | "relay" | "stop" | "stop-all"
        | "wipe") => remote::run(role, args),
        "enclose" => remote::enclose::run(args.next()),
        "pod-shim" => remote::pod::shim(args),
        "pod-answer" => remote::pod::answer(),
        "pod-visit" => remote::pod::visit(),
        "pod-guest" => remote::pod::guest(args),
        "pod-workdir" => remote::pod::print_workdir(),
        // It only shows that the program can start.
        "check" => Ok(()),
        _ => Err(usage()),
    }
}
