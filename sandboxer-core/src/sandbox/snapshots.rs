//! Taking a snapshot.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sandboxer_guest::tree::{MAX_OMITTED, Tally};
use sandboxer_guest::wire::{FileAction, Request};

use super::base::Found;
use super::pause::Pause;
use super::{Member, Sandbox, folders};
use crate::backend::{Backend, Capability, Shelf, unsupported};
use crate::broker::Naming;
use crate::cancel::Cancel;
use crate::changes::{Base, Baseline, Outer, Place};
use crate::channel::{Channel, Lease, PATIENCE, within};
use crate::gateway::Gateway;
use crate::profile::Heritage;
use crate::progress::Listener;
use crate::snapshot::{self, Part, Slot, SlotRecord};
use crate::state::{Ancestor, Record};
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
}

impl Sandbox {
    /// Saves its files as of one moment: its processes stand still meanwhile. The snapshot appears
    /// whole or not at all. It also works on a sandbox that has expired or stopped.
    pub fn snapshot(&self) -> TakeSnapshot<'_> {
        TakeSnapshot { sandbox: self, options: Options::default() }
    }

    /// Tells a guest that has been restarted all that the one before it knew.
    async fn reclaim(&self) -> Result<()> {
        let _lock = self.0.folder.lock().await?;
        let record = self.admit().await?;
        let channel = self.channel(&record).await?.acting_as(None);
        let lease = channel.claim(&record, &Gateway::of(&record, record.shares_loopback)).await?;
        for Member { name, user, .. } in record.members.iter().cloned() {
            within(PATIENCE, channel.request(Request::Grant(name, user))?.recv()).await?;
        }
        let left =
            record.expires_at.and_then(|at| at.duration_since(Timestamp::now()).try_into().ok());
        // The keeper has not forgotten whether it is detached.
        lease.ready(left.unwrap_or(Duration::from_millis(1)), true).await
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
            let broker = sandbox.0.broker.clone();
            let take = |slot: Slot| async move {
                let (record, _) = sandbox.fill(&slot, &options, &cancel).await?;
                cancel.or(slot.sync()).await?;
                sandbox.0.broker.publish(&slot, record, &options.naming).await
            };
            broker.with_new_slot(take).await
        });
        taken.await
    }
}

crate::awaitable!(TakeSnapshot => Snapshot);

/// What a snapshot's slot is to say, once its files are there.
pub(super) struct Filled {
    pub record: SlotRecord,
    /// The sandbox's own record.
    pub source: Arc<Record>,
    /// `None` after a cold snapshot, which has ended every process.
    pub pause: Option<Pause>,
    /// Keeps up the guest that reads the files of a sandbox that has ended.
    _lease: Option<Lease>,
}

impl Sandbox {
    /// Saves its files in `slot`. Also gives its own record.
    pub(super) async fn fill(
        &self,
        slot: &Slot,
        options: &Options,
        cancel: &Cancel,
    ) -> Result<(SlotRecord, Arc<Record>)> {
        let Filled { record, source, pause, _lease } =
            self.fill_and_hold(slot, options, cancel).await?;
        if let Some(pause) = pause {
            self.explained(pause.end().await).await?;
        }
        Ok((record, source))
    }

    /// Saves its files in `slot`, and leaves the workload paused.
    pub(super) async fn fill_and_hold(
        &self,
        slot: &Slot,
        options: &Options,
        cancel: &Cancel,
    ) -> Result<Filled> {
        let broker = &self.0.broker;
        let (source, channel, lease) = cancel.or(self.channel_for_reading()).await?;
        // It is read as root, and whoever has it can read all of it.
        self.may_name(&source, source.superuser().as_deref())?;
        if options.naming.replace {
            self.must_be_owner("move a label")?;
        }
        let backend = broker.backend(&source.backend)?;
        let kind = choose_kind(backend, options.kind)?;
        let mut record = cancel.or(self.describe(slot, &source, kind)).await?;
        let shelf = Shelf { slot: slot.clone() };
        if let Some(archive) = backend.archive().filter(|_| !kind.is_trees()) {
            archive.prepare(&shelf, Some(&broker.site(&source)))?;
        }
        cancel.or(broker.check_naming(slot, &record.snapshot, &options.naming)).await?;

        let is_cold =
            !kind.is_trees() && backend.capabilities().contains(&Capability::ColdSnapshots);
        let saved = async {
            let pause = cancel.or(Pause::begin(&channel)).await?;
            let snapshot = &mut record.snapshot;
            if kind.is_trees() {
                save_trees(backend, &source, &channel, slot, snapshot, options, cancel).await?;
            } else {
                cancel.or(self.save_own_kind(&source, &channel, slot, snapshot, options)).await?;
            }
            // A cold one is of a machine that has stopped, and its guest with it.
            Ok((!is_cold).then_some(pause))
        };
        let saved: Result<_> = saved.await;
        if is_cold && lease.is_none() {
            let reclaimed = self.reclaim().await;
            saved.as_ref().map_or(Ok(()), |_| reclaimed)?;
        }
        let pause = self.explained(saved).await?;
        Ok(Filled { record, source, pause, _lease: lease })
    }

    /// Gives an empty slot all that a snapshot of this sandbox has besides its files.
    pub(super) async fn describe(
        &self,
        slot: &Slot,
        source: &Record,
        kind: SnapKind,
    ) -> Result<SlotRecord> {
        let mut snapshot = Snapshot::new(kind, source.id.clone(), source.identity.project.clone())?;
        snapshot.backend = (kind == SnapKind::Custom).then(|| source.backend.clone());
        // In an image the workload can write anywhere, and this kind holds only its own folders.
        let capabilities = self.0.broker.backend(&source.backend)?.capabilities();
        if kind == SnapKind::Filesystem && capabilities.contains(&Capability::Images) {
            snapshot.omits.push("/".into());
        }
        let heritage = Heritage::new(&source.profile_name, &source.profile);
        let mut record = SlotRecord::new(snapshot, heritage, source.source.clone());
        let own = Ancestor { id: source.id.clone(), until: record.snapshot.created_at };
        record.lineage = [&[own], &source.ancestors[..]].concat();
        record.base = Some(match self.base(source).await? {
            Found::Missing => Base::Missing,
            Found::Empty => Base::Empty,
            Found::File(path) => slot.keep_first_baseline(&path).map(|()| Base::Captured)?,
        });
        slot.write(&record, false).map(|()| record)
    }

    /// For a workload that stands still.
    async fn save_own_kind(
        &self,
        source: &Record,
        channel: &Channel,
        slot: &Slot,
        snapshot: &mut Snapshot,
        options: &Options,
    ) -> Result<()> {
        if !options.is_for_a_fork {
            let place = Place::workspace(channel.clone(), source.superuser());
            let outer = source.source.as_deref().and_then(Outer::of);
            let slot = slot.clone();
            let captured = workspace::blocking(move |unwanted| {
                Baseline::capture(&place, outer.as_ref(), None, &slot.baseline(), unwanted)
            });
            if let Err(error) = captured.await {
                tracing::warn!("no diff against this snapshot will work: {error}");
            }
        }
        options.listener.tell(Progress::Engine { step: "saving the sandbox's files" });
        let broker = &self.0.broker;
        let shelf = Shelf { slot: slot.clone() };
        let saved = broker.backend(&source.backend)?.snapshot(&broker.site(source), &shelf).await?;
        snapshot.size = saved.size;
        snapshot.omits = saved.omits;
        Ok(())
    }
}

fn choose_kind(backend: &dyn Backend, asked: Option<SnapKind>) -> Result<SnapKind> {
    let own = backend.archive().map(|archive| archive.kind());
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

/// For a workload that stands still.
async fn save_trees(
    backend: &dyn Backend,
    source: &Record,
    channel: &Channel,
    slot: &Slot,
    snapshot: &mut Snapshot,
    options: &Options,
    cancel: &Cancel,
) -> Result<()> {
    let parts =
        if snapshot.kind == SnapKind::Filesystem { &Part::ALL[..] } else { &[Part::Workspace] };
    for (part, folder) in cancel.or(folders::locate(backend, channel, parts)).await? {
        let stream = channel.request(folders::on_folder(source, &folder, FileAction::Capture))?;
        let (filled, listener) = (slot.clone(), options.listener.clone());
        let room = snapshot::MAX_BYTES.saturating_sub(snapshot.size);
        let frozen = workspace::relayed(stream, cancel, move |relay, unwanted| {
            Ok(snapshot::freeze(relay, &filled.part(part), room, &listener, unwanted)?)
        });
        count_in(snapshot, part, frozen.await?);
        if !slot.part(part).is_dir() {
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
