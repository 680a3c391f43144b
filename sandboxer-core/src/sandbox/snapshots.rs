//! Taking a snapshot.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sandboxer_guest::wire::{FileAction, Request};

use super::pause::Pause;
use super::{Member, Sandbox};
use crate::backend::{Capability, Shelf, unsupported};
use crate::broker::Naming;
use crate::changes::{Baseline, Place};
use crate::channel::{PATIENCE, within};
use crate::gateway::Gateway;
use crate::profile::Heritage;
use crate::progress::Listener;
use crate::snapshot::{self, Slot, SlotRecord};
use crate::state::Record;
use crate::workspace::{self};
use crate::{AuditEntry, Error, ErrorCode, Progress, Result, SnapKind, Snapshot};

/// A snapshot to take, from [`Sandbox::snapshot`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct TakeSnapshot<'a> {
    sandbox: &'a Sandbox,
    naming: Naming,
    kind: Option<SnapKind>,
    listener: Listener,
}

impl Sandbox {
    /// Saves its files as of one moment: its processes stand still meanwhile. The snapshot appears
    /// whole or not at all. It also works on a sandbox that has expired or stopped.
    pub fn snapshot(&self) -> TakeSnapshot<'_> {
        TakeSnapshot {
            sandbox: self,
            naming: Naming::default(),
            kind: None,
            listener: Listener::default(),
        }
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
    /// A name for it: 1 to 64 of `A-Za-z0-9._-`, not starting with `.` or `-`.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.naming.label = Some(label.into());
        self
    }

    /// Takes the label from any snapshot that has it. That one stays, under its id.
    pub fn replace(mut self, replace: bool) -> Self {
        self.naming.replace = replace;
        self
    }

    /// What it is to hold. The default is the backend's own kind if it has one, else `workspace`.
    pub fn kind(self, kind: SnapKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Reports the work as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.heard_by(Listener::new(callback))
    }

    pub(super) fn heard_by(self, listener: Listener) -> Self {
        Self { listener, ..self }
    }

    #[tracing::instrument(name = "snapshot", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Snapshot> {
        let (broker, take) = (&self.sandbox.0.broker, &self);
        let entry =
            AuditEntry { snapshot: self.naming.label.clone(), ..self.sandbox.entry("snapshot") };
        let pending = self.sandbox.0.folder.begin(entry)?;
        let taken = broker.with_new_slot(|slot| async move {
            let (record, _) = take.fill(&slot, true).await?;
            broker.publish(&slot, record, &take.naming).await
        });
        pending.end(taken.await)
    }

    /// Also gives the sandbox's record.
    pub(super) async fn fill(
        &self,
        slot: &Slot,
        wants_baseline: bool,
    ) -> Result<(SlotRecord, Arc<Record>)> {
        let (sandbox, broker) = (self.sandbox, &self.sandbox.0.broker);
        let (source, channel, lease) = sandbox.channel_for_reading().await?;
        // It is read as root, and whoever has it can read all of it.
        sandbox.may_name(&source, source.superuser().as_deref())?;
        if self.naming.replace {
            sandbox.must_be_owner("move a label")?;
        }
        let (backend, site) = (broker.backend(&source.backend)?, broker.site(&source));
        let archive =
            backend.archive().filter(|archive| self.kind.is_none_or(|kind| kind == archive.kind()));
        let kind = archive.map_or(SnapKind::Workspace, |archive| archive.kind());
        if let Some(asked) = self.kind.filter(|asked| *asked != kind) {
            return Err(unsupported(backend.name(), &format!("take a {asked} snapshot"))
                .with_hint("use the kind `workspace`"));
        }
        let heritage = Heritage::new(&source.profile_name, &source.profile);
        let mut record = SlotRecord::new(
            Snapshot::new(kind, source.id.clone())?,
            heritage,
            source.source.clone(),
        );
        record.snapshot.backend = (kind == SnapKind::Custom).then(|| backend.name().into());
        let shelf = Shelf { slot: slot.clone() };
        slot.write(&record)?;
        archive.map_or(Ok(()), |archive| archive.prepare(&shelf, Some(&site)))?;
        broker.check_naming(slot, &record.snapshot, &self.naming).await?;

        let (filled, listener) = (slot.clone(), self.listener.clone());
        let saved = async {
            let pause = Pause::begin(&channel).await?;
            if archive.is_none() {
                let stream = channel.request(source.on_workspace(FileAction::Capture))?;
                let tally = workspace::relayed(stream, move |relay, unwanted| {
                    snapshot::freeze(
                        relay,
                        &filled.tree(),
                        snapshot::MAX_BYTES,
                        &listener,
                        unwanted,
                    )
                });
                let tally = tally.await?;
                pause.end().await?;
                return match slot.tree().is_dir() {
                    true => Ok((tally.bytes, tally.omitted)),
                    false => Err(Error::new(
                        ErrorCode::NotADirectory,
                        "the workspace is no longer a folder",
                    )),
                };
            }
            if wants_baseline {
                let place = Place::Guest(channel.clone(), source.superuser());
                let captured = workspace::blocking(move |unwanted| {
                    Baseline::capture(&place, None, &filled.baseline(), unwanted)
                });
                if let Err(error) = captured.await {
                    tracing::warn!("no diff against this snapshot will work: {error}");
                }
            }
            listener.tell(Progress::Engine { step: "saving the sandbox's files" });
            let saved = backend.snapshot(&site, &shelf).await?;
            // A cold one is of a machine that has stopped, and its guest with it.
            if !backend.capabilities().contains(&Capability::ColdSnapshots) {
                pause.end().await?;
            }
            Ok((saved.size, saved.omits))
        };
        let saved = saved.await;
        if archive.is_some()
            && lease.is_none()
            && backend.capabilities().contains(&Capability::ColdSnapshots)
        {
            let reclaimed = sandbox.reclaim().await;
            saved.as_ref().map_or(Ok(()), |_| reclaimed)?;
        }
        (record.snapshot.size, record.snapshot.omits) = sandbox.explained(saved).await?;
        Ok((record, source))
    }
}

crate::awaitable!(TakeSnapshot => Snapshot);
