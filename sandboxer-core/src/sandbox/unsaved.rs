//! Whether a sandbox that has ended holds work that is nowhere else.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use sandboxer_guest::tree::Mtime;
use sandboxer_guest::tree::inventory::{Info, Kind};
use sandboxer_guest::wire::Context;

use super::{Sandbox, folders};
use crate::apply::Journal;
use crate::changes::{Place, Version, Versioner, View, to_path};
use crate::channel::Channel;
use crate::profile::WorkspaceMode;
use crate::snapshot::Part;
use crate::state::Record;
use crate::{Diff, Result, Snapshot, workspace};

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
    /// The size of its files, if it does. `snapshots` are all that exist.
    pub(crate) async fn unsaved_work(&self, snapshots: &[Snapshot]) -> Result<Option<u64>> {
        let (record, channel, _lease) = self.channel_for_reading().await?;
        let own = snapshots.iter().rev().filter(|it| it.sandbox_id == record.id && !it.automatic);
        let own: Vec<_> = own.collect();
        let history = Journal(self.0.broker.state().clone()).history(&record.lineage(), true)?;
        let was_ever_saved = !own.is_empty() || history.has_any_of(&record.id);
        let is_bound = record.profile.workspace.mode == WorkspaceMode::Bind;

        let mut is_unsaved = false;
        if !is_bound {
            // Until someone has taken what they wanted, even an ignored file may be the result.
            let diff = self.diff().ignored(!was_ever_saved).through(&channel, &record).await?;
            is_unsaved = match was_ever_saved {
                true => !has_reached_the_host(&diff, &history)?,
                false => !is_empty(&diff),
            };
        }
        // It may still be as it was in a snapshot: one of its own, or the one that it started from.
        let started_from = |snapshot: &&Snapshot| {
            record.slot.is_some() && self.0.broker.names().key(&snapshot.snapshot_id) == record.slot
        };
        for snapshot in own.first().copied().into_iter().chain(snapshots.iter().find(started_from))
        {
            if is_unsaved {
                let since = self.diff().since(snapshot).ignored(!was_ever_saved);
                is_unsaved =
                    !since.through(&channel, &record).await.is_ok_and(|diff| is_empty(&diff));
            }
        }
        if was_ever_saved && !is_unsaved {
            return Ok(None);
        }

        let elsewhere = self.written_elsewhere(&record, &channel).await?;
        if !is_unsaved && elsewhere.is_empty() {
            return Ok(None);
        }
        let mut files = elsewhere;
        if !is_bound {
            files.extend(files_below(&channel, &record, &record.workdir, &[]).await?);
        }
        Ok(Some(files.iter().map(|file| file.size).fold(0, u64::saturating_add)))
    }

    /// The files outside the workspace that were written while it was ready.
    async fn written_elsewhere(&self, record: &Record, channel: &Channel) -> Result<Vec<Info>> {
        let mut files = Vec::new();
        if record.enforced.isolation == "container" {
            let mut skipped = NOT_WORK.map(Vec::from).to_vec();
            skipped.push(record.workdir.as_os_str().as_encoded_bytes()[1..].into());
            files = files_below(channel, record, Path::new("/"), &skipped).await?;
        } else {
            let backend = self.0.broker.backend(&record.backend)?;
            for (_, folder) in folders::locate(backend, channel, &Part::ALL[1..]).await? {
                files.extend(
                    files_below(channel, record, folder.path.as_ref(), &folder.foreign).await?,
                );
            }
        }
        let time =
            |at: Timestamp| Mtime { seconds: at.as_second(), nanos: at.subsec_nanosecond() as u32 };
        let since = time(record.ready_at.unwrap_or(record.created_at) - TICK);
        files.retain(|file| file.changed >= since);
        Ok(files)
    }
}

fn is_empty(diff: &Diff) -> bool {
    diff.changes.is_empty() && diff.branches.is_empty()
}

/// Whether every file and commit of `diff` has been applied or pulled.
fn has_reached_the_host(diff: &Diff, history: &crate::apply::History) -> Result<bool> {
    let files = history.files();
    for delta in diff.deltas() {
        if let Some(blob) = delta.new {
            let version =
                Version::of(blob, &diff.held.bundle).context(|| "cannot read the diff")?;
            if !files.contains(&(&delta.path[..], version.digest)) {
                return Ok(false);
            }
        }
    }
    // A pull of the whole workspace has brought the file of each ref.
    let pulled_digests: std::collections::HashSet<_> =
        files.iter().map(|(_, digest)| *digest).collect();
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

/// All but the folders below `folder`, and but for the relative paths in `skipped`.
async fn files_below(
    channel: &Channel,
    record: &Record,
    folder: &Path,
    skipped: &[Vec<u8>],
) -> Result<Vec<Info>> {
    let place =
        Place::Guest { channel: channel.clone(), folder: folder.into(), user: record.superuser() };
    let skipped = skipped.to_vec();
    let listed = workspace::blocking(move |unwanted| {
        let is_wanted = |path: &[u8]| skipped.iter().all(|it| to_path(it) != to_path(path));
        let leaves = View::new(&place, unwanted)
            .leaves_below(vec![Vec::new()], |path, _| is_wanted(path))?;
        let files =
            leaves.into_iter().filter(|(path, info)| is_wanted(path) && info.kind != Kind::Special);
        Ok(files.map(|(_, info)| info).collect())
    });
    listed.await
}
