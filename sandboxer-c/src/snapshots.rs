use std::ffi::c_int;

use sandboxer_core::embed::WithOptions;

use crate::broker::{self, sandboxer_broker};
use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, triggered, until};
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, offer, produce};
use crate::options::{self, Nothing};
use crate::pointer::Text;
use crate::sandbox::{inner, sandboxer_sandbox};

/// Takes a snapshot, also after the expiry. Options: "label", "kind", "replace". `cancel` and
/// `snapshot` may be NULL; that is JSON, with "snapshot_id", "label", "project", "automatic", "kind",
/// "size", "created_at", "sandbox_id" and "omits".
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_snapshot(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    snapshot: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(snapshot, error, || {
        let take = inner(sandbox)?.snapshot().with_options(options::parse(&options)?);
        sandboxer_buffer::json(until(cancel, take)?)
    })
}

/// Returns the sandbox's files to a snapshot, by id or label, and ends every process. `cancel`
/// may be NULL. It has no options.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_rollback(
    sandbox: Option<&sandboxer_sandbox>,
    snapshot: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    sandboxer_rollback_report(sandbox, snapshot, options, cancel, None, error)
}

/// `sandboxer_rollback`, which also gives a snapshot of what was replaced. A rollback to that
/// snapshot undoes this one. `replaced` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_rollback_report(
    sandbox: Option<&sandboxer_sandbox>,
    snapshot: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    replaced: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(replaced, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(until(cancel, inner(sandbox)?.rollback(snapshot.utf8("snapshot")?))?)
    })
}

/// Undoes all that a diff shows, and ends every process. It has no options. `cancel` and `replaced`
/// may be NULL; that is a snapshot of what was replaced.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_rollback_to_start(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    replaced: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(replaced, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(until(cancel, inner(sandbox)?.rollback_to_start())?)
    })
}

/// Creates a sandbox with the files that this one has now. Options: "name", "identity" (by default
/// the same), "detach". `cancel` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_fork(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    forked: Option<&mut *mut sandboxer_sandbox>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(forked, error, || {
        let fork = inner(sandbox)?.fork().with_options(options::parse(&options)?);
        block_on(fork.cancel_on(triggered(cancel))).map(Into::into)
    })
}

/// Gives every snapshot, oldest first, as a JSON list. It has no options.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_snapshots(
    broker: Option<&sandboxer_broker>,
    options: Text,
    snapshots: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(snapshots, error, || {
        let Nothing {} = options::parse(&options)?;
        sandboxer_buffer::json(block_on(broker::inner(broker)?.snapshots())?)
    })
}

/// Writes a snapshot to a file, whole or not at all, and without its credentials. Options:
/// "with_secrets". `cancel` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_export_snapshot(
    broker: Option<&sandboxer_broker>,
    snapshot: Text,
    path: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    sandboxer_broker_export_snapshot_report(broker, snapshot, path, options, cancel, None, error)
}

/// `sandboxer_broker_export_snapshot`, which also gives the snapshot. Its "withheld" names the
/// credentials that were left out. `exported` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_export_snapshot_report(
    broker: Option<&sandboxer_broker>,
    snapshot: Text,
    path: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    exported: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(exported, error, || {
        let export =
            broker::inner(broker)?.export_snapshot(snapshot.utf8("snapshot")?, path.bytes("path")?);
        sandboxer_buffer::json(until(cancel, export.with_options(options::parse(&options)?))?)
    })
}

/// Adds the snapshot in a file. Options: "label", "project", "replace", "max_bytes". `cancel` and
/// `snapshot` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_import_snapshot(
    broker: Option<&sandboxer_broker>,
    path: Text,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    snapshot: Option<&mut *mut sandboxer_buffer>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    offer(snapshot, error, || {
        let import = broker::inner(broker)?.import_snapshot(path.bytes("path")?);
        sandboxer_buffer::json(until(cancel, import.with_options(options::parse(&options)?))?)
    })
}

/// Deletes a snapshot. Sandboxes that were made from it are not affected.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_broker_delete_snapshot(
    broker: Option<&sandboxer_broker>,
    snapshot: Text,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    guard(error, || block_on(broker::inner(broker)?.delete_snapshot(snapshot.utf8("snapshot")?)))
}
