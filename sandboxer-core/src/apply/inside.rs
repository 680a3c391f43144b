//! Writing changes into a sandbox's workspace, all or nothing, by the same check as on the host.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::apply::NewFile;
use sandboxer_guest::tree::bundle::Blob;
use sandboxer_guest::tree::inventory::Kind;
use sandboxer_guest::wire::{FileAction, FileCall, MAX_CHUNK, Message, Request};

use super::check::Wanted;
use super::journal::{History, Purpose};
use super::three_way::Common;
use super::write::Checked;
use crate::changes::{Delta, Known, Place, RelPath, View};
use crate::connection::{Channel, IDLE_TIMEOUT, within};
use crate::task::Cancel;
use crate::{Change, Diff, Result};

const OWNER: &str = "the sandbox";

/// Changes that may be written into a workspace.
pub(crate) struct Inbound {
    pub changes: Vec<Change>,
    pub merged: Vec<PathBuf>,
    /// The new contents, with the plan as its index. `None` if there is nothing to write.
    bundle: Option<File>,
}

impl Inbound {
    /// The changes of the source repo, which `diff` holds against the base. Also gives what the base is to
    /// have at each path afterwards. This blocks.
    pub fn from_source(
        diff: &Diff,
        history: &History,
        workspace: &Place,
        merge: bool,
        unwanted: &AtomicBool,
    ) -> Result<(Self, BTreeMap<RelPath, Option<Blob>>)> {
        let origin = &diff.held.contents.origin;
        let source = origin.source.clone().unwrap_or_default();
        let applied = history.applied_to(&source, &origin.ancestors).own;
        let common = Common { diff, history, applied: &applied };
        let mut moves = BTreeMap::new();
        let mut wanted = Vec::new();
        for delta in &diff.held.contents.deltas {
            let theirs = diff.version_of(delta.new)?;
            // Where `setup` has changed a file, the source differs from the base without having changed.
            let is_as_copied = !delta.is_change || delta.copied.contains(&theirs.into());
            if is_as_copied && !applied.contains_key(&delta.path[..]) {
                continue;
            }
            moves.insert(delta.path.clone(), delta.new);
            let shared = common.version(delta)?;
            if theirs != shared {
                // An ignored file has been copied, and is in no base.
                let listed =
                    delta.copied.iter().filter(|known| matches!(known, Known::Listed { .. }));
                let accepts = listed.copied().chain([shared.into()]).collect();
                wanted.push(wanted_at(diff, delta, delta.new, accepts)?);
            }
        }
        Ok((Self::check(&common, wanted, workspace, merge, unwanted)?, moves))
    }

    /// The changes that take back a diff of the workspace itself. Also gives the ignored files that have been
    /// changed, whose old contents no base has. This blocks.
    pub fn reverting(
        diff: &Diff,
        workspace: &Place,
        unwanted: &AtomicBool,
    ) -> Result<(Self, Vec<RelPath>)> {
        let mut wanted = Vec::new();
        let mut left = Vec::new();
        for delta in diff.deltas() {
            if delta.old.is_none()
                && delta.copied.iter().any(|known| matches!(known, Known::Listed { .. }))
            {
                left.push(delta.path.clone());
            } else {
                wanted.push(wanted_at(
                    diff,
                    delta,
                    delta.old,
                    vec![diff.version_of(delta.new)?.into()],
                )?);
            }
        }
        let common = Common { diff, history: &History::default(), applied: &HashMap::new() };
        Ok((Self::check(&common, wanted, workspace, false, unwanted)?, left))
    }

    fn check(
        common: &Common,
        wanted: Vec<Wanted>,
        workspace: &Place,
        merge: bool,
        unwanted: &AtomicBool,
    ) -> Result<Self> {
        let view = &mut View::new(workspace, unwanted);
        let mut checked = Checked::look(view, ".".into(), wanted, false)?;
        if !merge {
            let refused = checked.refuse_conflicts(OWNER);
            refused.map_err(|error| {
                error.with_hint("keep both sides' changes with `merge` (`--merge`)")
            })?;
        }
        let writer = checked.merge(common, view, OWNER, common.diff.held.state.path())?;
        checked.keep_modes();
        let bundle = checked.plan(Vec::new(), 0o755).map(|plan| writer.seal(&plan));
        let bundle = bundle.transpose().context(|| "cannot keep the new files")?;
        Ok(Self { changes: checked.changes(), merged: checked.merged(), bundle })
    }

    /// Has the guest make the changes, as the workload's user.
    pub async fn write(&self, channel: &Channel, cancel: &Cancel) -> Result<()> {
        let Some(mut bundle) = self.bundle.as_ref() else { return Ok(()) };
        let stream = channel.request(Request::File(FileCall {
            path: ".".into(),
            action: FileAction::Apply,
            user: None,
        }))?;
        let exchange = async {
            bundle.rewind()?;
            loop {
                let mut chunk = Vec::new();
                bundle.take(MAX_CHUNK as u64).read_to_end(&mut chunk)?;
                // If the guest has given up, its reason is still to be read.
                if chunk.is_empty()
                    || within(IDLE_TIMEOUT, stream.send_data(chunk.into())).await.is_err()
                {
                    break;
                }
            }
            let _ = within(IDLE_TIMEOUT, stream.send(&Message::Done)).await;
            within(IDLE_TIMEOUT, stream.recv_done()).await
        };
        cancel.interrupting(&stream, exchange).await
    }
}

/// `blob`, one side of `delta`, as what its path is to hold.
fn wanted_at(
    diff: &Diff,
    delta: &Delta,
    blob: Option<Blob>,
    accepts: Vec<Known>,
) -> Result<Wanted> {
    let new_file = |blob: Blob| {
        let usual_mode = if blob.kind == Kind::Executable { 0o755 } else { 0o644 };
        let is_new = Some(blob) == delta.new;
        let same_as = delta.same_as.clone().filter(|_| is_new);
        NewFile {
            blob,
            mode: if is_new { delta.mode } else { usual_mode },
            modified: None,
            same_as,
        }
    };
    let new = blob.map(new_file).zip(diff.version_of(blob)?);
    Ok(Wanted { path: delta.path.clone(), new, accepts, inside: None, purpose: Purpose::Copy })
}
