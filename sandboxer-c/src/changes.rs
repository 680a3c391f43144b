use std::ffi::c_int;

use sandboxer_core::embed::WithOptions;
use sandboxer_core::{Diff, Result};

use crate::broker::{self, sandboxer_broker};
use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, until};
use crate::error::sandboxer_error;
use crate::guard::{block_on, offer, produce};
use crate::options::{self, Nothing};
use crate::pointer::{Text, required};
use crate::sandbox::{inner, sandboxer_sandbox};

/// The changes to a workspace as of one moment. They stay whole when the sandbox is gone.
pub struct sandboxer_changes(Diff);

fn diff(changes: Option<&sandboxer_changes>) -> Result<&Diff> {
    Ok(&required("changes", changes)?.0)
}

/// Gives what has changed in the workspace through every fork and snapshot, also after the expiry.
/// Options: "since", a snapshot to compare with instead; "ignored"; "paths", a list of the only files
/// and folders to look at. `cancel` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_diff(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    changes: Option<&mut *mut sandboxer_changes>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(changes, error, || {
        let compare = inner(sandbox)?.diff().with_options(options::parse(&options)?);
        until(cancel, compare).map(sandboxer_changes)
    })
}

/// Gives JSON with "changes" (each with "path" and "kind"), "branches", "omitted" and "reverted".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_changes_json(
    changes: Option<&sandboxer_changes>,
    json: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(json, error, || sandboxer_buffer::json(diff(changes)?))
}

/// Gives the patch, which `git apply` takes.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_changes_patch(
    changes: Option<&sandboxer_changes>,
    patch: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(patch, error, || diff(changes)?.patch().map(sandboxer_buffer::new))
}

/// Makes a folder of the host match the sandbox, wholly or not at all, and brings its branches:
/// "conflict" if the host has its own changes to one of those paths. `folder` may be NULL, for
/// the repo that the sandbox was created on. Options: "dry_run"; "merge", with which only
/// overlapping lines are a conflict.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_changes_apply(
    changes: Option<&sandboxer_changes>,
    folder: Text,
    options: Text,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    sandboxer_changes_apply_report(changes, folder, options, None, error)
}

/// `sandboxer_changes_apply` with a report: JSON with "folder", "changes", "merged", "refs" and
/// "omitted". `report` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_changes_apply_report(
    changes: Option<&sandboxer_changes>,
    folder: Text,
    options: Text,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(report, error, || {
        let diff = diff(changes)?;
        let apply = folder.optional().map_or_else(|| diff.apply_to_source(), |it| diff.apply(it));
        sandboxer_buffer::json(block_on(apply.with_options(options::parse(&options)?))?)
    })
}

/// Brings the sandbox's branches to `refs/remotes/sandboxer/NAME/` of a clone, and no file. `folder`
/// may be NULL, for the repo that the sandbox was created on. It has no options. `cancel` and
/// `report` may be NULL; that is as the report of an apply.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_fetch(
    sandbox: Option<&sandboxer_sandbox>,
    folder: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(report, error, || {
        let Nothing {} = options::parse(&options)?;
        let mut fetch = inner(sandbox)?.fetch();
        if let Some(folder) = folder.optional() {
            fetch = fetch.to(folder);
        }
        sandboxer_buffer::json(until(cancel, fetch)?)
    })
}

/// Brings the source repo's edits and commits into the sandbox, wholly or not at all: "conflict" if
/// the sandbox has changed one of those files too. Options: "merge", with which only overlapping
/// lines are a conflict. `cancel` and `report` may be NULL; that is JSON, with "changes", "merged",
/// "refs", "omitted" and "withheld".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_sync(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(report, error, || {
        let sync = inner(sandbox)?.sync().with_options(options::parse(&options)?);
        sandboxer_buffer::json(until(cancel, sync)?)
    })
}

/// Puts back what the last apply or pull in `folder` replaced or deleted, and removes what it added. It
/// has no options. `report` may be NULL; it is as that of an apply, with "kept".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_undo(
    broker: Option<&sandboxer_broker>,
    folder: Text,
    options: Text,
    report: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(report, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(block_on(broker::inner(broker)?.undo(folder.bytes("folder")?))?)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_changes_free(changes: Option<Box<sandboxer_changes>>) {
    drop(changes);
}
