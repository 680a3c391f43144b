//! Going back to a snapshot, and keeping what that replaces as another.

pub(super) mod layers;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use sandboxer_guest::error::{Context, FaultKind};
use sandboxer_guest::plan::apply::{Swap, SwapFolder};
use sandboxer_guest::tree::{Unpack, transfer};
use sandboxer_guest::wire::{FolderInfo, Request, Stream};

use super::snapshots::{Hold, Options, count_in};
use super::{Sandbox, folders};
use crate::apply::run_role;
use crate::backend::Capability;
use crate::connection::{Channel, IDLE_TIMEOUT, within};
use crate::lifecycle::finish_rollback;
use crate::model::{Listener, unsupported};
use crate::profile::WorkspaceMode;
use crate::snapshot::{self, Part, SnapshotRecord, SnapshotStorage};
use crate::state::{Durability, Lock, Record};
use crate::task::{Cancel, blocking, blocking_until};
use crate::{AuditEntry, Error, ErrorCode, Progress, Result, SnapKind, Snapshot, workspace};

/// How many rollbacks of a sandbox can be undone.
pub(super) const KEPT: usize = 3;

/// A rollback, from [`Sandbox::rollback`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Rollback<'a> {
    sandbox: &'a Sandbox,
    snapshot: String,
    listener: Listener,
}

impl Sandbox {
    /// Returns its files to a snapshot, and ends every process. Until all of the snapshot's files are
    /// there, a failure changes nothing.
    ///
    /// The result is a snapshot of what was replaced: a rollback to that undoes this one. The sandbox
    /// keeps the last three of those.
    pub fn rollback(&self, snapshot: impl AsRef<str>) -> Rollback<'_> {
        Rollback {
            sandbox: self,
            snapshot: snapshot.as_ref().into(),
            listener: Listener::default(),
        }
    }
}

impl Rollback<'_> {
    /// Reports the copy as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    #[tracing::instrument(name = "rollback", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Snapshot> {
        let Self { sandbox, snapshot, listener } = self;
        let entry = AuditEntry { snapshot: Some(snapshot.clone()), ..sandbox.entry("rollback") };
        let rolled_back = sandbox.change(entry, |sandbox, cancel| async move {
            let mut job =
                cancel.or(Job::new(&sandbox, &snapshot, listener, cancel.clone())).await?;
            let _lock = cancel.or(sandbox.lock_base()).await?;
            let target = job.target.clone();
            let adoption = cancel.or(sandbox.stage_adoption(&job.record, &target)).await?;
            job.interim_base = adoption.as_ref().map(|it| it.interim.to_path_buf());
            let manager = &sandbox.0.manager;
            let replaced =
                manager.with_new_storage(Some(&sandbox.0.folder), |aside| job.run(aside));
            let replaced = sandbox.explained(replaced.await).await?;
            match adoption {
                Some(adoption) => sandbox.finish_adoption(adoption)?,
                None => sandbox.take_syncs_of(&target)?,
            }
            // It may be among the snapshots that go now, and storage that is open is not collected.
            drop(target);
            if let Err(error) = manager.drop_automatic_snapshots(&sandbox.0.folder, KEPT).await {
                tracing::warn!(%error, "cannot delete what an earlier rollback replaced");
            }
            Ok(replaced)
        });
        rolled_back.await
    }
}

crate::task::awaitable!(Rollback => Snapshot);

struct Job<'a> {
    sandbox: &'a Sandbox,
    record: Arc<Record>,
    channel: Channel,
    /// The snapshot to return to.
    target: SnapshotStorage,
    kind: SnapKind,
    is_trees: bool,
    /// Whether the snapshot's sandbox had another user.
    is_foreign: bool,
    /// What the base is while the files are exchanged, if the snapshot has another one.
    interim_base: Option<PathBuf>,
    listener: Listener,
    cancel: Cancel,
}

impl<'a> Job<'a> {
    async fn new(
        sandbox: &'a Sandbox,
        snapshot: &str,
        listener: Listener,
        cancel: Cancel,
    ) -> Result<Self> {
        let record = sandbox.admit().await?;
        sandbox.must_be_owner("roll back")?;
        let refuse = |why: String| {
            Err(Error::new(ErrorCode::Unsupported, why)
                .with_hint("create a new sandbox from the snapshot"))
        };
        if record.profile.workspace.mode == WorkspaceMode::Bind {
            return refuse(
                "a bound folder is not rolled back: that would delete files of the host".into(),
            );
        }
        let manager = &sandbox.0.manager;
        let target = manager.names().find(snapshot, &record.identity.project).await?;
        let SnapshotRecord { snapshot, profile, .. } = target.read()?;
        let is_trees = snapshot.is_trees();
        let kind = snapshot.kind;
        let backend = manager.backend_for(&record)?;
        let is_possible = match kind {
            SnapKind::Workspace => true,
            SnapKind::Filesystem if !is_trees => backend.layered().is_some(),
            SnapKind::Filesystem => backend.capabilities().contains(&Capability::PrivateFolders),
            _ => {
                let holder = manager.backend_of(&snapshot)?;
                holder.is_some_and(|it| it.name() == backend.name()) && kind != SnapKind::Custom
            }
        };
        if !is_possible {
            return refuse(format!(
                "the {} backend cannot roll back to a {kind} snapshot",
                backend.name()
            ));
        }
        if !is_trees && profile.workdir() != record.plan.workdir {
            return refuse(format!("the snapshot has its workspace in {:?}", profile.workdir()));
        }
        let is_foreign = profile.user() != record.profile.user.as_deref();
        let channel = sandbox.channel(&record).await?;
        Ok(Self {
            sandbox,
            record,
            channel,
            target,
            kind,
            is_trees,
            is_foreign,
            interim_base: None,
            listener,
            cancel,
        })
    }

    /// Does the rollback. `aside` is an empty storage, for what is replaced.
    async fn run(self, aside: SnapshotStorage) -> Result<Snapshot> {
        let Self { sandbox, record, cancel, .. } = &self;
        let manager = &sandbox.0.manager;
        let backend = manager.backend_for(record)?;
        if let Some(layered) = backend.layered().filter(|_| !self.is_trees) {
            // An earlier rollback may have given it another handle.
            let context = manager.context(&sandbox.0.folder.read()?);
            let handle = cancel.or(layered.stage_rollback(&context, &self.target)).await;
            let staged = layers::Staged {
                handle,
                is_foreign: self.is_foreign,
                keeps_syncs: false,
                interim_base: self.interim_base.clone(),
                is_from_a_snapshot: true,
            };
            return sandbox.exchange_layers(layered, staged, aside, cancel).await;
        }
        if !self.is_trees {
            return self.restart(aside).await;
        }
        let replaced = cancel.or(sandbox.describe(&aside, record, self.kind, false)).await?;
        let parts =
            cancel.or(folders::locate(backend, &self.channel, &self.target.parts())).await?;
        let warnings = parts
            .iter()
            .flat_map(|(part, inside)| folders::left_out(&self.target.part(*part), inside))
            .collect();
        let replaced = match backend.host_folders(&manager.context(record)) {
            Some(on_host) => self.swap_on_the_host(parts, on_host, aside, replaced).await?,
            None => self.swap_inside(parts, aside, replaced).await?,
        };
        manager.restart_command(record, &self.channel).await;
        if let Err(error) = self.warn(warnings).await {
            tracing::warn!(%error, "cannot record what the rollback left out");
        }
        Ok(replaced)
    }

    /// Logs each warning, and keeps it for the status.
    async fn warn(&self, warnings: Vec<String>) -> Result<()> {
        if warnings.is_empty() {
            return Ok(());
        }
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let folder = &self.sandbox.0.folder;
        let lock = folder.lock().await?;
        let mut record = folder.read()?;
        record.warn(warnings);
        folder.write(&lock, &record)
    }

    /// The backend saves the sandbox, and starts another container or machine in its place.
    async fn restart(&self, aside: SnapshotStorage) -> Result<Snapshot> {
        let options = Options {
            kind: Some(self.kind),
            listener: self.listener.clone(),
            ..Options::default()
        };
        let Self { sandbox, record, target, .. } = self;
        let manager = &sandbox.0.manager;
        let backend = manager.backend_for(record)?;
        let snapshots =
            backend.snapshots().ok_or_else(|| unsupported(backend.name(), "roll back"))?;

        // The workload never goes on from this hold, so all that it wrote is in the snapshot.
        let filled = sandbox.fill_and_hold(&aside, &options, &self.cancel).await?;
        // It stays after a failure too: the sandbox may have stopped, or be on the new files.
        let replaced = match self.publish(&aside, filled.record).await {
            Ok(replaced) => replaced,
            Err(error) => return Err(sandbox.release_after(filled.hold, error).await),
        };
        // An earlier rollback may have given it another handle.
        let context = manager.context(&sandbox.0.folder.read()?);
        let restart = match (snapshots.stage_rollback(&context, target).await, filled.hold) {
            (Ok(staged), Hold::Paused(pause)) => {
                sandbox.begin_restart(pause).await.map(|it| (it, staged))
            }
            (Ok(staged), Hold::Stopped(restart)) => Ok((restart, staged)),
            (Ok(_), Hold::Ended) => Err(Error::new(ErrorCode::NotReady, "the sandbox has ended")),
            (Err(error), hold) => Err(sandbox.release_after(hold, error).await),
        };
        match restart {
            Ok((restart, staged)) => restart.roll_back(snapshots, staged, self.is_foreign).await?,
            Err(error) => {
                finish_rollback(snapshots, &context).await;
                sandbox.take_syncs_of(&aside)?;
                return Err(error);
            }
        }
        Ok(replaced)
    }

    /// The snapshot is copied while the workload goes on. Then renames alone exchange the files.
    async fn swap_on_the_host(
        &self,
        parts: Vec<(Part, FolderInfo)>,
        on_host: [PathBuf; 4],
        aside: SnapshotStorage,
        mut replaced: SnapshotRecord,
    ) -> Result<Snapshot> {
        let mut plan = Swap { folders: Vec::new(), unfinished: aside.unfinished().into() };
        for (part, inside) in parts {
            let live = on_host[part as usize].clone();
            let incoming = aside.part(part).with_extension("incoming");
            plan.folders.push(SwapFolder {
                folder: live.clone().into(),
                incoming: incoming.clone().into(),
                aside: aside.part(part).into(),
                foreign: inside.foreign.clone(),
            });
            let (tree, listener) = (self.target.part(part), self.listener.clone());
            let staged = blocking_until(&self.cancel, move |unwanted| {
                let owner = live.metadata().context(|| format!("cannot write {live:?}"))?;
                let mut unpack = Unpack::new(&incoming)?;
                if owner.uid() != rustix::process::geteuid().as_raw() {
                    unpack = unpack.owned_by(owner.uid(), owner.gid());
                }
                let observe = workspace::observer(&listener, unwanted);
                Ok(transfer(&mut folders::thaw(&tree, &inside)?, &mut unpack, observe)?)
            });
            staged.await?;
        }

        // `aside` has a name before anything is moved into it, so that no crash can make garbage of that.
        File::create(aside.unfinished())
            .context(|| format!("cannot write in {:?}", aside.path()))?;
        replaced.snapshot = self.publish(&aside, replaced.clone()).await?;
        let cleared = self.or_take_back(&replaced.snapshot, self.clear()).await?;
        let swapped = self.swap(&plan).await?;
        drop(cleared);
        // The workspace is the first to be moved.
        if aside.tree().exists() {
            swapped?;
        } else {
            self.or_take_back(&replaced.snapshot, async { swapped }).await?;
        }

        let frozen = blocking(move |_| {
            for part in aside.parts() {
                replaced.snapshot.size += snapshot::freeze_in_place(&aside.part(part))?;
            }
            aside.write(&replaced, Durability::Unsynced)?;
            Ok(replaced.snapshot)
        });
        frozen.await
    }

    /// The guest holds requests back only while this process lives, and the swap may outlive it. So
    /// the swap inherits a lock, for which every request waits.
    async fn swap(&self, plan: &Swap) -> Result<Result<()>> {
        let folder = &self.sandbox.0.folder;
        let _ = std::fs::create_dir(folder.changes());
        // A full disk must not refuse the rollback that would free it.
        let lock = File::create(folder.swapping()).and_then(Lock::try_on).ok().flatten();
        let state = self.sandbox.0.manager.state();
        let swapped = run_role(state, "swap", plan, lock.map(Lock::into_file)).await;
        let _ = std::fs::remove_file(folder.swapping());
        swapped
    }

    /// The guest sends its files, takes the snapshot's, and exchanges the two.
    async fn swap_inside(
        &self,
        parts: Vec<(Part, FolderInfo)>,
        aside: SnapshotStorage,
        mut replaced: SnapshotRecord,
    ) -> Result<Snapshot> {
        let paths = parts.iter().map(|(_, inside)| inside.path.clone()).collect();
        let stream = Arc::new(self.channel.request(Request::Replace(paths))?);
        for (part, _) in &parts {
            let (to, listener) = (aside.part(*part), self.listener.clone());
            let frozen =
                workspace::relayed(Arc::clone(&stream), &self.cancel, move |relay, unwanted| {
                    Ok(snapshot::freeze(relay, &to, snapshot::MAX_BYTES, &listener, unwanted)?)
                });
            count_in(&mut replaced.snapshot, *part, frozen.await?);
        }
        let replaced = self.publish(&aside, replaced).await?;

        let (target, listener) = (self.target.clone(), self.listener.clone());
        let never = Cancel::default();
        let sent = workspace::relayed(Arc::clone(&stream), &never, move |relay, unwanted| {
            for (part, inside) in &parts {
                let mut source = folders::thaw(&target.part(*part), inside)?;
                transfer(&mut source, relay, workspace::observer(&listener, unwanted))?;
            }
            // Any other failure from here on may have come in the middle of the exchange.
            match relay.recv_done() {
                Err(fault) if fault.kind == FaultKind::Cancelled => Err(fault.into()),
                swapped => Ok(swapped),
            }
        });
        self.or_take_back(&replaced, self.cancel.interrupting(&stream, sent)).await??;
        Ok(replaced)
    }

    async fn publish(&self, aside: &SnapshotStorage, replaced: SnapshotRecord) -> Result<Snapshot> {
        self.cancel.check()?;
        let published = self
            .sandbox
            .0
            .manager
            .publish_automatic(&self.sandbox.0.folder, aside, replaced)
            .await?;
        // Before any file is replaced: a base that is newer than the files would show the host's edits as undone.
        self.sandbox.forget_syncs(self.interim_base.as_deref())?;
        Ok(published)
    }

    /// Ends every process. No other starts, and no file is read or written, while the stream lives.
    async fn clear(&self) -> Result<Stream> {
        let stream = self.channel.request(Request::Clear)?;
        self.cancel.interrupting(&stream, within(IDLE_TIMEOUT, stream.recv_done())).await?;
        Ok(stream)
    }

    /// If `step` fails, nothing has been replaced, and so the snapshot of that is deleted.
    async fn or_take_back<T>(
        &self,
        replaced: &Snapshot,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let done = step.await;
        if done.is_err() {
            if let Ok(aside) =
                self.sandbox.0.manager.names().find_anywhere(&replaced.snapshot_id).await
            {
                let _ = self.sandbox.take_syncs_of(&aside);
            }
            // Else it goes with the sandbox.
            let _ = self.sandbox.0.manager.delete_snapshot(replaced).await;
        }
        done
    }
}
