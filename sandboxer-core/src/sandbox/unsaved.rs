//! Whether a sandbox that has ended holds work that is nowhere else.

use std::collections::HashSet;
use std::path::Path;

use jiff::SignedDuration;
use sandboxer_guest::error::Context;
use sandboxer_guest::tree::inventory::{Info, Kind};

use super::{Sandbox, folders};
use crate::apply::{History, Journal};
use crate::changes::{Place, RelPath, Version, Versioner, View, to_mtime, to_path};
use crate::connection::Channel;
use crate::lifecycle::goes_with;
use crate::profile::WorkspaceMode;
use crate::snapshot::Part;
use crate::state::Record;
use crate::task::blocking;
use crate::{Diff, Result, Snapshot};

/// The times of files lag behind the clock by up to one tick of the kernel's.
const TICK: SignedDuration = SignedDuration::from_millis(10);

/// What the kernel, an engine or the guest writes in a container.
const NOT_WORK: [&str; 13] = [
    "proc",
    "sys",
    "dev",
    "run",
    "etc/passwd",
    "etc/group",
    "etc/shadow",
    "etc/hosts",
    "etc/hostname",
    "etc/mtab",
    "etc/resolv.conf",
    ".dockerenv",
    ".sandboxer-guest",
];

impl Sandbox {
    /// The size of the sandbox's files, if it holds unsaved work. `snapshots` are all that exist.
    pub(crate) async fn unsaved_work(&self, snapshots: &[Snapshot]) -> Result<Option<u64>> {
        // The next build makes that step again.
        if self.0.folder.read()?.plan.build_step.is_some() {
            return Ok(None);
        }
        let (record, channel, _lease) = self.channel_for_reading().await?;
        let own = snapshots.iter().rev().filter(|it| it.sandbox_id == record.id);
        let own: Vec<_> = own.filter(|it| !goes_with(&self.0.folder, it)).collect();
        let journal = Journal(self.0.manager.state().clone());
        let history = journal.history(&record.lineage(), true)?;
        // Whoever applies or takes a snapshot has chosen what to keep of all that was there by then.
        let last_save = history.last_apply_of(&record.id).max(own.first().map(|it| it.created_at));
        let since = last_save.or(record.ready_at).unwrap_or(record.created_at) - TICK;
        let since = to_mtime(since.checked_sub(record.clock_lag).unwrap_or_default());
        let is_later = |file: &Info| file.changed >= since;

        let mut in_workspace = Vec::new();
        let mut is_unsaved = false;
        let mut counts_ignored = last_save.is_none();
        if record.profile.workspace.mode != WorkspaceMode::Bind {
            in_workspace = files_below(&channel, &record, &record.plan.workdir, &[]).await?;
            let is_work = |path: &RelPath| !path.starts_with(b".git/");
            counts_ignored |= in_workspace.iter().any(|(path, it)| is_work(path) && is_later(it));
            let diff = self.diff().ignored(counts_ignored).through(&channel, &record).await?;
            let delivered = journal.delivered(&record.lineage())?;
            is_unsaved = !has_reached_the_host(&diff, &delivered, &history)?;
            // Only an apply takes a deletion to the host.
            is_unsaved |= last_save.is_none() && delivered.is_empty() && !is_empty(&diff);
        }
        // It may still be as it was in a snapshot: one of its own, or the one that it started from.
        let started_from = |snapshot: &&Snapshot| {
            record.storage.is_some()
                && self.0.manager.names().key(&snapshot.snapshot_id) == record.storage
        };
        for snapshot in own.first().copied().into_iter().chain(snapshots.iter().find(started_from))
        {
            if is_unsaved {
                let since = self.diff().since(snapshot).ignored(counts_ignored);
                is_unsaved =
                    !since.through(&channel, &record).await.is_ok_and(|diff| is_empty(&diff));
            }
        }
        let mut files = self.files_elsewhere(&record, &channel).await?;
        files.retain(|(_, file)| is_later(file));
        if !is_unsaved && files.is_empty() {
            return Ok(None);
        }
        let sizes = files.iter().chain(&in_workspace).map(|(_, file)| file.size);
        Ok(Some(sizes.fold(0, u64::saturating_add)))
    }

    /// Whether a diff would show anything. This is not logged, and starts no container and no machine.
    #[cfg(feature = "embed")]
    pub(crate) async fn has_changes(&self, record: &Record) -> Result<bool> {
        let (channel, _lease) =
            if matches!(record.enforced.isolation.as_str(), "namespace" | "none") {
                let (_, channel, lease) = self.channel_for_reading().await?;
                (channel, lease)
            } else {
                let running = self.admit().await?;
                (self.channel(&running).await?, None)
            };
        Ok(!is_empty(&self.diff().through(&channel, record).await?))
    }

    /// The files outside the workspace that the workload may have written.
    async fn files_elsewhere(
        &self,
        record: &Record,
        channel: &Channel,
    ) -> Result<Vec<(RelPath, Info)>> {
        if record.enforced.isolation == "container" || record.enforced.image.is_some() {
            let mut skipped = NOT_WORK.map(Vec::from).to_vec();
            skipped.push(record.plan.workdir.as_os_str().as_encoded_bytes()[1..].into());
            return files_below(channel, record, Path::new("/"), &skipped).await;
        }
        let backend = self.0.manager.backend_for(record)?;
        let mut files = Vec::new();
        for (_, folder) in folders::locate(backend, channel, &Part::ALL[1..]).await? {
            let path = folder.path.as_ref();
            files.extend(files_below(channel, record, path, &folder.foreign).await?);
        }
        Ok(files)
    }
}

fn is_empty(diff: &Diff) -> bool {
    diff.changes.is_empty() && diff.branches.is_empty()
}

/// Whether every file and commit of `diff` has been applied or pulled.
fn has_reached_the_host(
    diff: &Diff,
    files: &HashSet<(RelPath, [u8; 32])>,
    history: &History,
) -> Result<bool> {
    for delta in diff.deltas() {
        if let Some(blob) = delta.new {
            let version =
                Version::of(blob, &diff.held.bundle).context(|| "cannot read the diff")?;
            if !files.contains(&(delta.path.clone(), version.digest)) {
                return Ok(false);
            }
        }
    }
    // A pull of the whole workspace has brought the file of each ref.
    let pulled_digests: HashSet<_> = files.iter().map(|(_, digest)| *digest).collect();
    let is_pulled = |commit: &str| {
        let mut versioner = Versioner::default();
        versioner.update(format!("{commit}\n").as_bytes());
        pulled_digests.contains(&versioner.finish(Kind::File).digest)
    };
    Ok(diff
        .branches
        .iter()
        .all(|branch| history.has_commit(&branch.commit) || is_pulled(&branch.commit)))
}

/// The files and links below `folder`, except at the relative paths in `skipped`.
async fn files_below(
    channel: &Channel,
    record: &Record,
    folder: &Path,
    skipped: &[Vec<u8>],
) -> Result<Vec<(RelPath, Info)>> {
    let place =
        Place::Guest { channel: channel.clone(), folder: folder.into(), user: record.superuser() };
    let skipped = skipped.to_vec();
    let listed = blocking(move |unwanted| {
        let is_wanted = |path: &[u8]| skipped.iter().all(|it| to_path(it) != to_path(path));
        let leaves = View::new(&place, unwanted)
            .leaves_below(vec![Vec::new()], |path, _| is_wanted(path))?;
        let files =
            leaves.into_iter().filter(|(path, info)| is_wanted(path) && info.kind != Kind::Special);
        Ok(files.collect())
    });
    listed.await
}
