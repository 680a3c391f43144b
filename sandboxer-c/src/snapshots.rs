use std::ffi::c_int;

use sandboxer_core::{Fork, Identity, Import, SnapKind, TakeSnapshot};
use serde::Deserialize;

use crate::broker::{self, sandboxer_broker};
use crate::buffer::sandboxer_buffer;
use crate::cancel::{sandboxer_cancel, triggered, until};
use crate::error::sandboxer_error;
use crate::guard::{block_on, guard, offer, produce};
use crate::options::{self, Amount, Nothing};
use crate::pointer::Text;
use crate::sandbox::{inner, sandboxer_sandbox};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SnapshotOptions {
    label: Option<String>,
    kind: Option<SnapKind>,
    replace: bool,
}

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
        let SnapshotOptions { label, kind, replace } = options::parse(&options)?;
        let take = label
            .into_iter()
            .fold(inner(sandbox)?.snapshot().replace(replace), TakeSnapshot::label);
        sandboxer_buffer::json(until(cancel, kind.into_iter().fold(take, TakeSnapshot::kind))?)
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

/// The same, and gives the snapshot of what was replaced, with which it can be undone. `replaced` may be
/// NULL.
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

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ForkOptions {
    identity: Option<Identity>,
    detach: bool,
}

/// Creates a sandbox with the files that this one has now. Options: "identity" (by default the
/// same), "detach". `cancel` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_fork(
    sandbox: Option<&sandboxer_sandbox>,
    options: Text,
    cancel: Option<&sandboxer_cancel>,
    forked: Option<&mut *mut sandboxer_sandbox>,
    error: Option<&mut *mut sandboxer_error>,
) -> c_int {
    produce(forked, error, || {
        let ForkOptions { identity, detach } = options::parse(&options)?;
        let fork = identity.into_iter().fold(inner(sandbox)?.fork().detach(detach), Fork::identity);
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

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ExportOptions {
    with_secrets: bool,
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

/// The same, and gives the snapshot, whose "withheld" names the credentials. `exported` may be NULL.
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
        let ExportOptions { with_secrets } = options::parse(&options)?;
        let export =
            broker::inner(broker)?.export_snapshot(snapshot.utf8("snapshot")?, path.bytes("path")?);
        sandboxer_buffer::json(until(cancel, export.with_secrets(with_secrets))?)
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ImportOptions {
    project: Option<String>,
    label: Option<String>,
    replace: bool,
    max_bytes: Option<Amount>,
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
        let ImportOptions { project, label, replace, max_bytes } = options::parse(&options)?;
        let import = broker::inner(broker)?.import_snapshot(path.bytes("path")?).replace(replace);
        let import = project.into_iter().fold(import, Import::project);
        let import =
            max_bytes.map(Amount::size).transpose()?.into_iter().fold(import, Import::max_bytes);
        sandboxer_buffer::json(until(cancel, label.into_iter().fold(import, Import::label))?)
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
