//! Removing what has ended, and what a crash left.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use jiff::Timestamp;
use sandboxer_guest::tree::Force;
use serde::Serialize;

use super::Broker;
use crate::apply::Journal;
use crate::backend::Capability;
use crate::backend::kit::launcher::guest_answers;
use crate::changes::{Place, View};
use crate::lifecycle::Manager;
use crate::snapshot::SnapshotStorage;
use crate::state::{Folder, Record};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result, Sandbox, SandboxId, Snapshot, State};

/// A collection, from [`Broker::gc`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Gc<'a> {
    manager: &'a Manager,
    older_than: Duration,
    dry_run: bool,
    all: bool,
    only: Option<HashSet<SandboxId>>,
}

/// What a collection did.
#[derive(Debug, Default, Serialize)]
#[non_exhaustive]
pub struct GcReport {
    /// The sandboxes that were removed, or that would be.
    pub removed: Vec<SandboxId>,
    /// The sandboxes that were left because they hold work that is nowhere else.
    pub spared: Vec<Spared>,
    /// The sandboxes that could not be removed.
    pub failed: Vec<GcFailure>,
    /// Each place in which it could not look for leftovers, with the cause.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unchecked: Vec<String>,
    /// Whether it only looked.
    pub dry_run: bool,
}

/// A sandbox whose changes were never applied, pulled or snapshotted.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Spared {
    /// Its id.
    pub sandbox_id: SandboxId,
    /// The bytes in its workspace, and in the files that it wrote elsewhere.
    pub size: u64,
}

/// What a collection makes of one sandbox.
enum Verdict {
    Kept,
    Spared { size: u64 },
    Removed,
}

/// A sandbox that a collection could not remove.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct GcFailure {
    /// Its id.
    pub sandbox_id: SandboxId,
    /// Why it could not be removed.
    pub error: Error,
}

impl Broker {
    /// Removes the sandboxes that ended more than a day ago, with their files, records and audit
    /// logs, and whatever a crash left. It spares those that run, those whose changes were never
    /// applied, pulled or snapshotted, those of a later release, and snapshots.
    pub fn gc(&self) -> Gc<'_> {
        let older_than = Duration::from_secs(24 * 3600);
        Gc { manager: &self.manager, older_than, dry_run: false, all: false, only: None }
    }
}

impl Gc<'_> {
    /// How long ago a sandbox must have ended.
    pub fn older_than(self, older_than: Duration) -> Self {
        Self { older_than, ..self }
    }

    /// Only says what would be removed.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Also removes those whose changes were never applied, pulled or snapshotted.
    pub fn all(self, all: bool) -> Self {
        Self { all, ..self }
    }

    /// Looks at no sandbox but these.
    #[doc(hidden)]
    pub fn only(self, sandboxes: impl IntoIterator<Item = SandboxId>) -> Self {
        Self { only: Some(sandboxes.into_iter().collect()), ..self }
    }

    #[tracing::instrument(name = "gc", skip_all)]
    async fn send(self) -> Result<GcReport> {
        let mut report = GcReport { dry_run: self.dry_run, ..GcReport::default() };
        let snapshots = self.manager.snapshots().await?;
        if !self.dry_run && self.only.is_none() {
            report.removed = self.manager.sweep_groups().await?;
        }
        let mut folders = self.manager.state().folders()?;
        folders.retain(|folder| self.only.as_ref().is_none_or(|only| only.contains(folder.id())));
        for folder in folders {
            let sandbox_id = folder.id().clone();
            match self.collect(&folder, &snapshots).await {
                Ok(Verdict::Removed) => report.removed.push(sandbox_id),
                Ok(Verdict::Spared { size }) => report.spared.push(Spared { sandbox_id, size }),
                Ok(Verdict::Kept) => {}
                Err(error)
                    if matches!(
                        error.code(),
                        ErrorCode::SandboxNotFound | ErrorCode::StateTooNew
                    ) => {}
                Err(error) => report.failed.push(GcFailure { sandbox_id, error }),
            }
        }
        let state = self.manager.state().clone();
        for backend in self.manager.backends() {
            let swept = backend.sweep(&state, self.dry_run).await;
            report.unchecked.extend(swept.unchecked.iter().map(ToString::to_string));
            for (sandbox_id, removed) in swept.strays {
                match removed {
                    Ok(()) => report.removed.push(sandbox_id),
                    Err(error) => report.failed.push(GcFailure { sandbox_id, error }),
                }
            }
        }
        report.removed.sort();
        report.removed.dedup();
        report.spared.sort_by(|a, b| a.sandbox_id.cmp(&b.sandbox_id));
        if !self.dry_run {
            self.manager.state().remove_old_guests();
            for key in self.manager.state().storage_keys() {
                self.manager.try_collect_storage(&key).await;
            }
            self.manager.names().remove_temporary_link().await?;
            self.manager.images().sweep().await?;
            self.prune_journal().await?;
        }
        Ok(report)
    }

    /// What a sandbox has written to the host is remembered for as long as it has a descendant.
    async fn prune_journal(&self) -> Result<()> {
        let state = self.manager.state();
        let mut remembered = HashSet::new();
        for folder in state.folders()? {
            remembered.insert(folder.id().clone());
            remembered.extend(folder.read().map(|record| record.lineage()).unwrap_or_default());
        }
        for key in state.storage_keys() {
            let record =
                SnapshotStorage::open(state, &key).await?.and_then(|storage| storage.read().ok());
            let lineage = record.into_iter().flat_map(|record| record.lineage);
            remembered.extend(lineage.map(|ancestor| ancestor.id));
        }
        let journal = Journal(state.clone());
        journal.expire();
        journal.forget_all_but(&remembered);
        Ok(())
    }

    async fn collect(&self, folder: &Folder, snapshots: &[Snapshot]) -> Result<Verdict> {
        let Some(lock) = folder.try_lock()? else { return Ok(Verdict::Kept) };
        let (record, is_garbage) = match folder.read() {
            Ok(record) if record.must_be_on_this_host().is_err() => return Ok(Verdict::Kept),
            Ok(mut record) => {
                let was_provisioning = record.state == State::Provisioning;
                if self.manager.update(&mut record).await && !self.dry_run {
                    let _ = folder.write(&lock, &record);
                }
                let crashed = was_provisioning && record.state == State::Failed;
                let is_garbage = crashed || self.is_old(&record);
                (Some(record), is_garbage)
            }
            Err(error) if error.code() == ErrorCode::SandboxNotFound => {
                (None, !guest_answers(folder.path()).await)
            }
            Err(error) if error.code() == ErrorCode::StateCorrupt => (
                None,
                self.is_old(&Record::unreadable(folder, &error))
                    && !guest_answers(folder.path()).await,
            ),
            Err(error) => return Err(error),
        };
        if !is_garbage {
            return Ok(Verdict::Kept);
        }
        if !self.all
            && let Some(size) = self.unsaved_work(folder, record.as_ref(), snapshots).await?
        {
            return Ok(Verdict::Spared { size });
        }
        if !self.dry_run {
            self.manager.erase(folder, &lock, record.as_ref()).await?;
        }
        Ok(Verdict::Removed)
    }

    /// The size of a sandbox's files, if it holds work that is nowhere else.
    async fn unsaved_work(
        &self,
        folder: &Folder,
        record: Option<&Record>,
        snapshots: &[Snapshot],
    ) -> Result<Option<u64>> {
        let Some(record) = record else {
            // With no record to compare by, any files may be work, also those in a container or a machine.
            let path = folder.path().to_owned();
            let size = blocking(move |unwanted| bytes_in_subfolders(path, unwanted)).await?;
            return Ok(size.or(folder.outside_resource().map(|_| 0)));
        };
        let can_reopen =
            self.manager.backend_for(record)?.capabilities().contains(&Capability::Reopen);
        if !can_reopen || !matches!(record.state, State::Expired | State::Stopped) {
            return Ok(None);
        }
        let sandbox =
            Sandbox::new(self.manager.clone(), folder.clone(), record.identity.clone(), None);
        sandbox.unsaved_work(snapshots).await.map_err(|error| {
            error
                .because("it is kept, since it may hold work")
                .with_hint("`destroy` it, or collect it with `all` (`--all`)")
        })
    }

    fn is_old(&self, record: &Record) -> bool {
        let age =
            |ended| Duration::try_from(Timestamp::now().duration_since(ended)).unwrap_or_default();
        record.ended_at.is_some_and(|ended| age(ended) >= self.older_than)
    }
}

crate::task::awaitable!(Gc => GcReport);

/// The bytes in the subfolders, or `None` if they hold no file. The files beside them are our own.
fn bytes_in_subfolders(folder: PathBuf, unwanted: &AtomicBool) -> Result<Option<u64>> {
    let place = Place::Folder(folder, Force::Yes);
    let files = View::new(&place, unwanted).leaves_below(vec![Vec::new()], |_, _| true)?;
    let inner = files.iter().filter(|(path, _)| path.contains(&b'/'));
    Ok(inner.map(|(_, info)| info.size).reduce(u64::saturating_add))
}
