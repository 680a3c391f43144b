//! The roles of [`crate::plan::apply`], and the one that lets root run a program as a folder's owner.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;

use crate::error::{Context, Fault};
use crate::plan::apply::{JournalledApply, Swap, SwapFolder};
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

pub fn apply(JournalledApply { apply, unfinished }: JournalledApply) -> Result<(), Fault> {
    let bundle = rustix::io::dup(rustix::stdio::stdin()).context(|| "cannot read the diff")?;
    apply.run(&bundle.into())?;
    if let Some(unfinished) = unfinished {
        // The journal may be on another disk, and must not be ahead of the files after a loss of power.
        let paths = apply.steps.iter().map(|step| Path::new(OsStr::from_bytes(&step.path)));
        for folder in paths.filter_map(Path::parent).collect::<BTreeSet<_>>() {
            let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let _ = rustix::fs::open(Path::new(&apply.folder).join(folder), flags, Mode::empty())
                .and_then(rustix::fs::fsync);
        }
        // The files are written, so this is no failure. The next apply records them again.
        let _ = std::fs::remove_file(unfinished);
    }
    Ok(())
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
