//! Taking a snapshot.

use std::path::Path;

use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::tree::{MAX_OMITTED, Tally};
use sandboxer_guest::wire::FileAction;

use super::base::Found;
use super::{Sandbox, folders};
use crate::backend::{Backend, Capability};
use crate::changes::{Baseline, Outer, Place};
use crate::connection::{Channel, Lease, Pause};
use crate::image::Stack;
use crate::lifecycle::{Naming, Restart, note_temporary};
use crate::model::{Listener, unsupported};
use crate::profile::{IdsChoice, SavedProfile};
use crate::snapshot::{self, Part, SnapshotRecord, SnapshotStorage};
use crate::state::{Ancestor, Base, Durability, Record};
use crate::task::{Cancel, blocking, settle};
use crate::{AuditEntry, Error, ErrorCode, Progress, Result, SnapKind, Snapshot, workspace};

/// A snapshot to take, from [`Sandbox::snapshot`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct TakeSnapshot<'a> {
    sandbox: &'a Sandbox,
    options: Options,
}

#[derive(Default)]
pub(super) struct Options {
    pub naming: Naming,
    pub kind: Option<SnapKind>,
    pub listener: Listener,
    /// A fork's snapshot is never compared with.
    pub is_for_a_fork: bool,
    pub is_temporary: bool,
}

impl Sandbox {
    /// Saves its files as of one moment: its processes stand still meanwhile. The snapshot appears
    /// whole or not at all. It also works on a sandbox that has expired or stopped.
    pub fn snapshot(&self) -> TakeSnapshot<'_> {
        TakeSnapshot { sandbox: self, options: Options::default() }
    }
}

impl TakeSnapshot<'_> {
    /// A name for it in the sandbox's project: 1 to 64 of `A-Za-z0-9._-`, not starting with `.` or `-`.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.options.naming.label = Some(label.into());
        self
    }

    /// Takes the label from any snapshot that has it. That one stays, under its id.
    pub fn replace(mut self, replace: bool) -> Self {
        self.options.naming.replace = replace;
        self
    }

    /// What it is to hold. The default is the backend's own kind if it has one, else `filesystem`.
    pub fn kind(mut self, kind: SnapKind) -> Self {
        self.options.kind = Some(kind);
        self
    }

    /// Has it deleted with its sandbox. That is for the owner service, where no token opens it after that.
    #[doc(hidden)]
    pub fn temporary(mut self) -> Self {
        self.options.is_temporary = true;
        self
    }

    /// Reports the work as it goes.
    pub fn on_progress(mut self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.options.listener = Listener::new(callback);
        self
    }

    #[tracing::instrument(name = "snapshot", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Snapshot> {
        let Self { sandbox, options } = self;
        let entry =
            AuditEntry { snapshot: options.naming.label.clone(), ..sandbox.entry("snapshot") };
        let taken = sandbox.change(entry, |sandbox, cancel| async move {
            let sandbox = &sandbox;
            let manager = &sandbox.0.manager;
            let take = |storage: SnapshotStorage| async move {
                let record = sandbox.fill(&storage, &options, &cancel).await?;
                if record.snapshot.is_layers() {
                    Stack::read(&storage.path())?.sync(&manager.images(), &cancel).await?;
                }
                storage.sync(&cancel).await?;
                if options.is_temporary {
                    note_temporary(&sandbox.0.folder, &record.snapshot)?;
                }
                manager.publish(&storage, record, &options.naming).await
            };
            manager.with_new_storage(Some(&sandbox.0.folder), take).await
        });
        taken.await
    }
}

crate::task::awaitable!(TakeSnapshot => Snapshot);

/// A snapshot's files have been saved, and the workload has not gone on yet.
pub(super) struct Filled {
    pub record: SnapshotRecord,
    pub hold: Hold,
    /// Keeps up the guest that reads the files of a sandbox that has ended.
    _lease: Option<Lease>,
}

/// What keeps the workload from writing while a snapshot is taken.
pub(super) enum Hold {
    Paused(Pause),
    Stopped(Box<Restart>),
    /// The sandbox had ended before, and its machine has been stopped again.
    Ended,
}

impl Sandbox {
    /// Saves its files in `storage`, for a fork. Gives the name of its backend.
    pub(crate) async fn save_for_a_fork(
        &self,
        storage: &SnapshotStorage,
        listener: Listener,
    ) -> Result<String> {
        let sandbox = self.clone();
        let (filled, storage) = (storage, storage.clone());
        let options = Options { listener, is_for_a_fork: true, ..Options::default() };
        let saved = settle(self.local().abandoned.clone(), |cancel| async move {
            sandbox.fill(&storage, &options, &cancel).await
        });
        let record = saved.await?;
        // The fork is told what it lacks.
        if !record.snapshot.omits.is_empty() {
            filled.write(&record, Durability::Unsynced)?;
        }
        Ok(self.0.folder.read()?.backend)
    }

    /// Saves its files in `storage`.
    pub(super) async fn fill(
        &self,
        storage: &SnapshotStorage,
        options: &Options,
        cancel: &Cancel,
    ) -> Result<SnapshotRecord> {
        let Filled { record, hold, _lease } = self.fill_and_hold(storage, options, cancel).await?;
        self.release(hold).await?;
        Ok(record)
    }

    /// Lets the workload go on.
    pub(super) async fn release(&self, hold: Hold) -> Result<()> {
        match hold {
            Hold::Paused(pause) => self.explained(pause.end().await).await,
            Hold::Stopped(restart) => restart.finish().await,
            Hold::Ended => Ok(()),
        }
    }

    /// Stops a sandbox that is paused, in order to start it again.
    pub(super) async fn begin_restart(&self, pause: Pause) -> Result<Box<Restart>> {
        let lock = self.0.folder.lock().await?;
        let record = self.admit().await?;
        // A sandbox that has ended meanwhile, as with its creator, must not come back to life.
        self.explained(self.channel(&record).await?.probe().await).await?;
        // After that answer, since the guest's word on a pause that has lapsed comes before it. What was
        // written since then would be in no snapshot.
        pause.check().await?;
        Restart::begin(&self.0.manager, &record, lock).await.map(Box::new)
    }

    /// Saves its files in `storage`, and leaves the workload held.
    pub(super) async fn fill_and_hold(
        &self,
        storage: &SnapshotStorage,
        options: &Options,
        cancel: &Cancel,
    ) -> Result<Filled> {
        let manager = &self.0.manager;
        let (source, channel, lease) = cancel.or(self.channel_for_reading()).await?;
        // It is read as root, and whoever has it can read all of it.
        self.may_name(&source, source.superuser().as_deref())?;
        if options.naming.replace {
            self.must_be_owner("move a label")?;
        }
        let backend = manager.backend_for(&source)?;
        let kind = choose_kind(backend, options.kind)?;
        let own_kind = backend.snapshots().filter(|snapshots| snapshots.kind() == kind);
        let mut record =
            cancel.or(self.describe(storage, &source, kind, own_kind.is_some())).await?;
        let context = manager.context(&source);
        if let Some(snapshots) = own_kind {
            snapshots.prepare(storage, Some(&context))?;
        }
        cancel.or(manager.check_naming(storage, &record.snapshot, &options.naming)).await?;

        let snapshot = &mut record.snapshot;
        let saved = async {
            let pause = cancel.or(Pause::begin(&channel)).await?;
            let Some(snapshots) = own_kind else {
                save_trees(backend, &source, &channel, storage, snapshot, options, cancel).await?;
                return Ok(Hold::Paused(pause));
            };
            // Layers can be read when a diff asks for them.
            if !options.is_for_a_fork && backend.layered().is_none() {
                cancel.or(save_baseline(&source, &channel, storage)).await?;
            }
            options.listener.tell(Progress::Engine { step: "saving the sandbox's files" });
            let hold = if !backend.capabilities().contains(&Capability::ColdSnapshots) {
                Hold::Paused(pause)
            } else if lease.is_none() {
                Hold::Stopped(self.begin_restart(pause).await?)
            } else {
                backend.stop(&context).await?;
                Hold::Ended
            };
            let saved = match hold {
                Hold::Paused(_) => cancel.or(snapshots.save(&context, storage)).await,
                // A machine cannot be started while it is being copied, so a cancel has to wait.
                _ => snapshots.save(&context, storage).await,
            };
            match saved {
                Ok(saved) => {
                    snapshot.size = saved.size;
                    snapshot.omits = saved.omits;
                    Ok(hold)
                }
                Err(error) => Err(self.release_after(hold, error).await),
            }
        };
        let hold = self.explained(saved.await).await?;
        Ok(Filled { record, hold, _lease: lease })
    }

    /// Lets the workload go on after `error`, which this gives back.
    pub(super) async fn release_after(&self, hold: Hold, error: Error) -> Error {
        if let Hold::Stopped(restart) = hold
            && let Err(failure) = restart.finish().await
        {
            tracing::warn!(%failure, "cannot start the sandbox again");
            return error.because("the sandbox has stopped");
        }
        error
    }

    /// Gives an empty storage all that a snapshot of this sandbox has besides its files. `is_own` says that
    /// the backend holds those.
    pub(super) async fn describe(
        &self,
        storage: &SnapshotStorage,
        source: &Record,
        kind: SnapKind,
        is_own: bool,
    ) -> Result<SnapshotRecord> {
        let mut snapshot = Snapshot::new(kind, source.id.clone(), source.identity.project.clone())?;
        snapshot.backend = (is_own && matches!(kind, SnapKind::Custom | SnapKind::Filesystem))
            .then(|| source.backend.clone());
        // In an image the workload can write anywhere, and this kind holds only its own folders.
        let capabilities = self.0.manager.backend_for(source)?.capabilities();
        if kind == SnapKind::Filesystem && !is_own && capabilities.contains(&Capability::Images) {
            snapshot.omits.push("/".into());
        }
        snapshot.omits.extend(source.plan.tools.writable().cloned());
        // What was left to the image or to the host is settled by now.
        let mut profile = source.profile.clone();
        if source.plan.workdir != Path::new(WORKDIR)
            && capabilities.contains(&Capability::WorkspaceDir)
            || source.enforced.image.is_some()
        {
            profile.workspace.dir = Some(source.plan.workdir.clone());
        }
        if snapshot.is_layers() && !source.has_accounts() {
            profile.ids = IdsChoice::Single;
        }
        let profile = SavedProfile::new(&source.profile_name, &profile);
        let mut record = SnapshotRecord::new(snapshot, profile, source.source.clone());
        let own = Ancestor { id: source.id.clone(), until: record.snapshot.created_at };
        record.lineage = [&[own], &source.ancestors[..]].concat();
        record.base_is_snapshot = source.base_is_snapshot;
        record.image_command = source.image_command.clone();
        record.base = Some(match self.base(source).await? {
            Found::Missing => Base::Missing,
            Found::Empty => Base::Empty,
            Found::File(path) => storage.keep_first_baseline(&path).map(|()| Base::Captured)?,
        });
        storage.write(&record, Durability::Unsynced)?;
        Ok(record)
    }
}

/// Saves what a diff since an image starts from. The snapshot is of use without that too.
async fn save_baseline(
    source: &Record,
    channel: &Channel,
    storage: &SnapshotStorage,
) -> Result<()> {
    let place = Place::workspace(channel.clone(), source.superuser());
    let outer = source.source.as_deref().and_then(Outer::of);
    let storage = storage.clone();
    let captured = blocking(move |unwanted| {
        Baseline::capture(&place, outer.as_ref(), None, &storage.baseline(), unwanted)
    });
    if let Err(error) = captured.await {
        tracing::warn!("no diff against this snapshot will work: {error}");
    }
    Ok(())
}

fn choose_kind(backend: &dyn Backend, asked: Option<SnapKind>) -> Result<SnapKind> {
    let own = backend.snapshots().map(|store| store.kind());
    let has_folders = backend.capabilities().contains(&Capability::PrivateFolders);
    // Each holds more than the next.
    let possible = [own, has_folders.then_some(SnapKind::Filesystem), Some(SnapKind::Workspace)];
    let found =
        possible.into_iter().flatten().find(|kind| asked.is_none_or(|asked| asked == *kind));
    found.ok_or_else(|| {
        let asked = asked.unwrap_or(SnapKind::Workspace);
        unsupported(backend.name(), &format!("take a {asked} snapshot"))
            .with_hint("use the kind `workspace`")
    })
}

/// Freezes each of the workload's folders in `storage`. The workload must be paused.
async fn save_trees(
    backend: &dyn Backend,
    source: &Record,
    channel: &Channel,
    storage: &SnapshotStorage,
    snapshot: &mut Snapshot,
    options: &Options,
    cancel: &Cancel,
) -> Result<()> {
    let parts =
        if snapshot.kind == SnapKind::Filesystem { &Part::ALL[..] } else { &[Part::Workspace] };
    for (part, folder) in cancel.or(folders::locate(backend, channel, parts)).await? {
        let stream = channel.request(folders::on_folder(source, &folder, FileAction::Capture))?;
        let (filled, listener) = (storage.clone(), options.listener.clone());
        let room = snapshot::MAX_BYTES.saturating_sub(snapshot.size);
        let frozen = workspace::relayed(stream, cancel, move |relay, unwanted| {
            Ok(snapshot::freeze(relay, &filled.part(part), room, &listener, unwanted)?)
        });
        count_in(snapshot, part, frozen.await?);
        if !storage.part(part).is_dir() {
            let message = format!("{:?} is no longer a folder", folder.path);
            return Err(Error::new(ErrorCode::NotADirectory, message));
        }
    }
    Ok(())
}

/// Adds what one part has, and has left out, to the record of its snapshot.
pub(super) fn count_in(snapshot: &mut Snapshot, part: Part, tally: Tally) {
    snapshot.size += tally.bytes;
    snapshot.omits.extend(tally.omitted.iter().map(|path| part.shown().join(path)));
    snapshot.omits.truncate(MAX_OMITTED);
}
