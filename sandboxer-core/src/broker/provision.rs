//! From nothing to a ready sandbox, or back to nothing.
//!
//! The record is written before anything else is made, so that `gc` finds whatever a crash leaves.

use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;
use sandboxer_guest::wire::{Context, FileAction};
use tokio::sync::Mutex;
use tracing::Instrument;

use super::seed::Seed;
use super::{Broker, selection};
use crate::backend::{Backend, Capability, Cargo, Provisioned, Shelf};
use crate::channel::{Channel, Lease, PATIENCE, within};
use crate::gateway::Gateway;
use crate::profile::Profile;
use crate::progress::Listener;
use crate::sandbox::{restore_the_rest, run_setup};
use crate::snapshot::SlotRecord;
use crate::state::{Folder, Lock, Origin, ProcessStamp, Record};
use crate::workspace::Selection;
use crate::{
    AuditEntry, BoxFuture, Error, ErrorCode, Identity, Progress, Result, Sandbox, Snapshot, State,
};

/// What to make.
pub struct Order {
    pub profile: Profile,
    pub source: Option<PathBuf>,
    pub seed: Option<Seed>,
    /// The record of the snapshot that it starts from, if that is one of ours.
    pub parent: Option<SlotRecord>,
    pub identity: Identity,
    pub detach: bool,
    pub listener: Listener,
}

pub fn cancelled() -> Error {
    Error::new(ErrorCode::Cancelled, "the create was cancelled")
}

/// A sandbox in the making. If it is dropped, it is undone in the background.
pub struct Provisioning(Option<Unfinished>);

pub struct Unfinished {
    pub broker: Broker,
    pub folder: Folder,
    pub record: Record,
    /// Held by a thread that writes for it.
    pub writing: Arc<Mutex<()>>,
    /// Once a command has run inside, the audit log is worth keeping.
    ran_setup: bool,
}

/// A claimed guest.
struct Guest {
    channel: Channel,
    lease: Lease,
}

impl Provisioning {
    pub async fn begin(broker: &Broker, backend: &dyn Backend, order: &Order) -> Result<Self> {
        let creator = ProcessStamp::of(std::process::id()).context(|| "cannot read /proc")?;
        let (folder, lock) = broker.state().new_folder().await?;
        tracing::Span::current()
            .record("sandbox", folder.id().as_str())
            .record("backend", backend.name());
        let mut record = Record::new(folder.id().clone());
        record.backend = backend.name().into();
        record.owner_exec = backend.capabilities().contains(&Capability::OwnerExec);
        record.identity = order.identity.clone();
        record.profile_name = order.profile.name().into();
        record.profile = order.profile.clone();
        record.source = order.source.clone();
        record.ancestors = order.parent.as_ref().map(|it| it.lineage.clone()).unwrap_or_default();
        let snapshot = order.parent.as_ref().map(|parent| &parent.snapshot);
        if let Some(Snapshot { withheld, .. }) = snapshot.filter(|it| !it.withheld.is_empty()) {
            let (count, first) = (withheld.len(), &withheld[..withheld.len().min(5)]);
            record.warnings.push(format!(
                "the snapshot was exported without {count} of its secrets, such as {first:?}"
            ));
        }
        record.creator = Some(creator);
        record.origin = Some(Origin::of(&folder)?);
        if let Err(error) = folder.write(&lock, &record) {
            let _ = folder.remove(&lock).await;
            return Err(error);
        }
        Ok(Self(Some(Unfinished {
            broker: broker.clone(),
            folder,
            record,
            writing: Arc::default(),
            ran_setup: false,
        })))
    }

    pub async fn run(mut self, order: &Order, cancel: &mut BoxFuture<'_, ()>) -> Result<Sandbox> {
        let Some(unfinished) = &mut self.0 else { return Err(cancelled()) };
        let built = tokio::select! {
            biased;
            () = cancel => Err(cancelled()),
            built = unfinished.build(order) => built,
        };
        if let Err(error) = &built {
            unfinished.undo(error.code()).await;
        }
        self.0 = None;
        built
    }
}

impl Drop for Provisioning {
    fn drop(&mut self) {
        if let (Some(mut unfinished), Ok(runtime)) =
            (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(
                async move { unfinished.undo(ErrorCode::Cancelled).await }.in_current_span(),
            );
        }
    }
}

impl Unfinished {
    async fn build(&mut self, order: &Order) -> Result<Sandbox> {
        let host_path = order.source.as_ref().map(AuditEntry::text);
        let entry = AuditEntry::new("create", Some(&order.identity));
        let pending = self.folder.begin(AuditEntry {
            host_path,
            snapshot: order.parent.as_ref().map(|parent| parent.snapshot.snapshot_id.clone()),
            ttl: Some(order.profile.ttl),
            ..entry
        })?;
        let channel = pending.end(self.make_ready(order).await)?;
        for warning in &self.record.warnings {
            tracing::warn!(sandbox = %self.record.id, "{warning}");
        }
        Ok(Sandbox::new(self.broker.clone(), self.folder.clone(), order.identity.clone(), channel))
    }

    async fn make_ready(&mut self, order: &Order) -> Result<Option<Channel>> {
        let (broker, profile) = (self.broker.clone(), &order.profile);
        let backend = broker.backend(&self.record.backend)?;
        let isolates = backend.capabilities().contains(&Capability::Isolation);
        if !isolates {
            self.record.warnings.push(format!(
                "the {} backend has no isolation: commands run on this host with all your files and its network",
                backend.name()
            ));
        }

        let files = self.gather(backend, order).await?;
        let left_out = files.as_ref().map(Selection::left_out);
        let setup_network = selection::setup_network(profile);
        let site = broker.site(&self.record).in_the_making(
            setup_network,
            order.listener.clone(),
            Cargo::new(files),
        );
        let made = async {
            match &order.seed {
                Some(Seed::Saved(slot)) => {
                    backend.restore(&site, &Shelf { slot: slot.clone() }).await
                }
                _ => backend.provision(&site).await,
            }
        };
        let mut provisioned = made.instrument(tracing::debug_span!("provision")).await?;
        self.record.warnings.extend(site.cargo.warning());
        let files = site.cargo.take();
        let began_empty = provisioned.host_workspace.is_some();
        let mut guest = self.adopt(backend, &mut provisioned, None).await?;
        if order.source.is_some() || files.is_some() || !profile.setup.is_empty() {
            // What follows may take long, and an operator may want to destroy it meanwhile.
            self.folder.write(&self.lock().await?, &self.record)?;
        }
        if let Some(files) = files {
            self.fill(
                files,
                provisioned.host_workspace,
                guest.as_ref().map(|guest| &guest.channel),
                order,
            )
            .await?;
        }
        if let Some(left_out) = left_out {
            self.note_left_out(&left_out);
        }
        if let Some(Guest { channel, .. }) = &guest {
            if self.record.image_user.is_some() && !profile.setup.is_empty() {
                // It may be the SSH login's, and git would not work for root in that.
                let take_over = channel.request(self.record.on_workspace(FileAction::TakeOver))?;
                within(PATIENCE, take_over.recv_done()).await?;
            }
            if order.source.is_some() && !profile.setup.is_empty() {
                self.note_what_was_copied(channel, order).await?;
            }
            for argv in &profile.setup {
                order.listener.tell(Progress::Setup { argv });
                self.ran_setup = true;
                run_setup(&self.folder, &self.record, channel, argv).await?;
            }
        }
        if isolates && setup_network != profile.network.mode {
            let mut switched = backend.switch_network(&broker.site(&self.record)).await?;
            guest = self.adopt(backend, &mut switched, guest).await?;
        }

        if let Some(Guest { channel, .. }) = &guest {
            if self.record.image_user.is_some() {
                within(
                    PATIENCE,
                    channel.request(self.record.on_workspace(FileAction::HandOver))?.recv_done(),
                )
                .await?;
            }
            if let Some(Seed::Tree(slot)) = &order.seed {
                let left_out =
                    restore_the_rest(backend, &self.record, channel, slot, &order.listener);
                let left_out = left_out.await?;
                self.record.warnings.extend(left_out);
            }
            self.record.base = self.take_base(channel, began_empty, order).await?;
        }

        let lock = self.lock().await?;
        let now = Timestamp::now();
        let mut channel = None;
        if let Some(guest) = guest {
            guest.lease.ready(profile.ttl, order.detach).await?;
            channel = Some(guest.channel);
        }
        (self.record.state, self.record.ready_at) = (State::Ready, Some(now));
        self.record.expires_at = Some(now + profile.ttl);
        self.folder.write(&lock, &self.record)?;
        Ok(channel)
    }

    /// Notes what the backend made, and claims its guest unless that is still the `current` one.
    async fn adopt(
        &mut self,
        backend: &dyn Backend,
        made: &mut Provisioned,
        current: Option<Guest>,
    ) -> Result<Option<Guest>> {
        let record = &mut self.record;
        (record.workdir, record.enforced) = (made.workdir.clone(), made.enforced.clone());
        (record.handle, record.shares_loopback) = (made.handle.take(), made.shares_loopback);
        record.image_user = made.image_user.take().or(record.image_user.take());
        record.profile.limits.must_hold(&record.enforced.limits)?;
        made.warnings.retain(|warning| !record.warnings.contains(warning));
        record.warnings.append(&mut made.warnings);
        let site = self.broker.site(record);
        record.reachability = backend.reachability(&site);

        let transport = match made.transport.take() {
            Some(transport) if record.owner_exec => transport,
            None if record.owner_exec && current.is_none() => backend.connect(&site).await?,
            _ => return Ok(current),
        };
        let channel = Channel::open(transport).await?;
        let gateway = Gateway::of(record, made.shares_loopback);
        let lease = channel.claim(record, &gateway).await?;
        gateway.open(&site).await?;
        Ok(Some(Guest { lease, channel }))
    }

    /// The lock, unless an operator has destroyed the sandbox in the meantime.
    pub async fn lock(&self) -> Result<Lock> {
        let lock = self.folder.lock().await?;
        match self.folder.read()?.state {
            State::Provisioning => Ok(lock),
            _ => Err(Error::new(
                ErrorCode::NotReady,
                "the sandbox was destroyed while it was being created",
            )),
        }
    }

    async fn undo(&mut self, cause: ErrorCode) {
        let undone = async {
            let _writing = self.writing.lock().await;
            let (broker, folder, lock) = (&self.broker, &self.folder, self.folder.lock().await?);
            match folder.read() {
                Ok(stored) if stored.state == State::Destroyed => {
                    broker.release(folder, &lock, &mut self.record, State::Destroyed, None).await
                }
                _ if self.ran_setup => {
                    broker
                        .release(
                            folder,
                            &lock,
                            &mut self.record,
                            State::Failed,
                            Some(cause.as_str()),
                        )
                        .await
                }
                _ => broker.erase(folder, &lock, Some(&self.record)).await,
            }
        };
        if let Err(error) = undone.await {
            tracing::warn!(sandbox = %self.record.id, %error, "cannot undo the create; `gc` will once this process has ended");
        }
    }
}
