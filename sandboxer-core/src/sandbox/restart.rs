//! Going on as the same sandbox, on the files of a snapshot of the backend's own kind.
//!
//! The old files stay until the record names a guest that is running on the new ones.

use std::time::Duration;

use jiff::Timestamp;
use sandboxer_guest::wire::{FileAction, Item, Message, Request, Stream};

use super::pause::Pause;
use crate::backend::{Backend, Provisioned, Restart, Restarting, Shelf, Tie};
use crate::channel::{Channel, Lease, PATIENCE, within};
use crate::error::printable;
use crate::gateway::Gateway;
use crate::snapshot::Slot;
use crate::state::{Lock, Presence, Record};
use crate::{Error, ErrorCode, Member, Result, Sandbox};

impl Sandbox {
    /// Ends every process, and goes on with the files of the snapshot in `slot`. After a failure it
    /// goes on with the files that it had. `pause` is the one under which those were saved. This
    /// takes the sandbox's lock.
    pub(super) async fn restart_from(&self, slot: &Slot, pause: Option<&Pause>) -> Result<()> {
        let broker = &self.0.broker;
        let lock = self.0.folder.lock().await?;
        let record = self.admit().await?;
        let backend = broker.backend(&record.backend)?;
        let snapshot = slot.read()?.snapshot;
        let restart = backend.restart()?;
        let tie = tie_of(&record)?;
        let site = broker.site(&record);

        let staged = async {
            let staged = restart.stage(&site, &Shelf { slot: slot.clone() }).await?;
            // A sandbox that has ended meanwhile, as with its creator, must not come back to life.
            self.explained(self.channel(&record).await?.survey().await).await?;
            // After that answer, since the guest's word on a pause that has lapsed comes before it.
            // What was written since then is in no snapshot.
            if let Some(pause) = pause {
                pause.check().await?;
            }
            Ok(staged)
        };
        let staged = match staged.await {
            Ok(staged) => staged,
            Err(error) => {
                tidy(restart.finish(&site).await);
                return Err(error);
            }
        };

        let restarting = Restarting::begin(&site).await?;
        let takeover = Takeover { sandbox: self, backend, restart, lock, tie };
        let is_foreign = snapshot.sandbox_id != record.id;
        let adopted = async {
            let started = restart.start(&site, Some(&staged), &takeover.tie).await?;
            takeover.adopt(Record::clone(&record), started, is_foreign).await
        };
        let restarted = match adopted.await {
            Ok((record, lease)) => takeover.finish(&record, lease).await,
            Err(error) => Err(takeover.go_back(&record, error).await),
        };
        // A request that waits for the restart holds the handle's connection.
        drop(restarting);
        self.disconnect().await;
        restarted
    }
}

/// A running sandbox that has outlived its creator is a detached one.
fn tie_of(record: &Record) -> Result<Tie> {
    let Some(creator) = &record.creator else { return Ok(Tie(None)) };
    match creator.presence() {
        Presence::Running => Ok(Tie(Some(creator.clone()))),
        Presence::Unknown => {
            let message = format!("the process that {} ends with is out of sight", record.id);
            Err(Error::new(ErrorCode::Unsupported, message)
                .with_hint("roll back from the pid namespace in which it was created"))
        }
        _ => Ok(Tie(None)),
    }
}

/// What a restart could not remove does no harm, and goes with the sandbox.
fn tidy(removed: Result<()>) {
    if let Err(error) = removed {
        tracing::warn!(%error, "cannot remove what a rollback left; `destroy` will");
    }
}

/// What it takes to put a new guest in the place of a sandbox's old one.
struct Takeover<'a> {
    sandbox: &'a Sandbox,
    backend: &'a dyn Backend,
    restart: &'a dyn Restart,
    lock: Lock,
    tie: Tie,
}

impl Takeover<'_> {
    /// Tells the guest all that the one before it knew, and then names it in the record.
    /// `is_foreign` says that its files were another sandbox's, whose workload may be another user.
    async fn adopt(
        &self,
        mut record: Record,
        started: Provisioned,
        is_foreign: bool,
    ) -> Result<(Record, Lease)> {
        let has_new_keeper = !started.handle.is_null();
        if has_new_keeper {
            record.handle = started.handle;
        }
        record.enforced = started.enforced;
        record.shares_loopback = started.shares_loopback;
        record.image_user = started.image_user.or(record.image_user);
        let site = self.sandbox.0.broker.site(&record);
        let transport = match started.transport {
            Some(transport) => transport,
            None => self.backend.connect(&site).await?,
        };
        let channel = Channel::open(transport).await?;
        let gateway = Gateway::of(&record, record.shares_loopback);
        let lease = channel.claim(&record, &gateway).await?;
        // A gateway lives as long as the keeper does.
        if has_new_keeper {
            gateway.open(&site).await?;
        }
        if is_foreign && record.image_user.is_some() {
            let hand_over = channel.request(record.on_workspace(FileAction::HandOver))?;
            within(PATIENCE, hand_over.recv_done()).await?;
        }
        grant_again(&channel, &mut record.members).await?;
        self.sandbox.0.folder.write(&self.lock, &record)?;
        Ok((record, lease))
    }

    async fn finish(&self, record: &Record, lease: Lease) -> Result<()> {
        tidy(self.restart.finish(&self.sandbox.0.broker.site(record)).await);
        let left = record
            .expires_at
            .and_then(|at| at.duration_since(Timestamp::now()).try_into().ok())
            .unwrap_or(Duration::from_millis(1));
        lease.ready(left, self.tie.0.is_none()).await
    }

    /// Starts the sandbox on its old files after `failure`, and gives the error to report.
    async fn go_back(&self, record: &Record, failure: Error) -> Error {
        let resumed = async {
            let site = self.sandbox.0.broker.site(record);
            let started = self.restart.start(&site, None, &self.tie).await?;
            let (record, lease) = self.adopt(record.clone(), started, false).await?;
            self.finish(&record, lease).await
        };
        match resumed.await {
            Ok(()) => failure.because("the rollback ended every process, and changed no file"),
            Err(error) => {
                tracing::warn!(%error, "cannot start the sandbox again");
                failure.because("the rollback stopped the sandbox, and changed no file")
            }
        }
    }
}

/// Gives each member the account that they had, or a new one if the snapshot is older than that.
async fn grant_again(channel: &Channel, members: &mut [Member]) -> Result<()> {
    let mut without_account = Vec::new();
    for member in members {
        match grant(channel, &member.name, member.user.clone()).await {
            Err(error) if error.code() == ErrorCode::UserNotFound => without_account.push(member),
            granted => drop(granted?),
        }
    }
    // Last, so that none of them is given the name that another has in the record.
    for member in without_account {
        member.user = grant(channel, &member.name, None).await?;
    }
    Ok(())
}

async fn grant(channel: &Channel, name: &str, user: Option<String>) -> Result<Option<String>> {
    match within(PATIENCE, channel.request(Request::Grant(name.into(), user))?.recv()).await? {
        Item::Message(Message::Account(user)) => Ok(user.as_deref().map(printable)),
        _ => Err(Stream::out_of_turn().into()),
    }
}
