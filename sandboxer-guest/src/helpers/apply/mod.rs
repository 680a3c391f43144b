//! The roles of [`crate::plan::apply`], and the one that lets root run a program as a folder's owner.

use std::os::unix::process::CommandExt;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Context, Fault};
use crate::plan::apply::{Apply, Swap, SwapFolder};
use crate::role::{Args, usage};
use crate::{sys, tree};

/// Reads the plan in the file that the argument names, and does `work` with it.
pub fn run<T: DeserializeOwned>(
    mut args: Args,
    work: fn(T) -> Result<(), Fault>,
) -> Result<(), Fault> {
    sys::block_all_signals(true);
    let path = args.required()?;
    let plan = std::fs::read(&path).context(|| "cannot read the plan")?;
    let _ = std::fs::remove_file(&path);
    if let Err(Fault { kind, message }) = work(postcard::from_bytes(&plan).map_err(|_| usage())?) {
        let answer = format!("{kind:?}\n{message}");
        let _ = rustix::io::write(rustix::stdio::stdout(), answer.as_bytes());
    }
    Ok(())
}

pub fn apply(plan: Apply) -> Result<(), Fault> {
    let bundle = rustix::io::dup(rustix::stdio::stdin()).context(|| "cannot read the diff")?;
    plan.run(&bundle.into())
}

pub fn swap(plan: Swap) -> Result<(), Fault> {
    for SwapFolder { folder, incoming, aside, foreign } in &plan.folders {
        tree::swap(folder.as_ref(), incoming.as_ref(), Some(Path::new(aside)), foreign)
            .context(|| format!("cannot replace the contents of {folder:?}"))?;
    }
    std::fs::remove_file(&plan.unfinished).context(|| "cannot finish the rollback")
}

/// The role `as UID GID PROGRAM ARG...`.
pub fn run_as(mut args: Args) -> Result<(), Fault> {
    let uid = args.parse()?;
    let gid = args.parse()?;
    let argv: Vec<_> = args.collect();
    let action = || format!("cannot run {:?} as user {uid}", argv.first());
    // This also drops root's other groups.
    Err(sys::command(&argv).context(action)?.uid(uid).gid(gid).exec()).context(action)
}
