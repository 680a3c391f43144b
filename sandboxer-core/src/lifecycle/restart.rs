//! Stopping a sandbox and starting it again, while callers see it as running throughout.
//!
//! A cold snapshot does this, and so does a rollback to a backend's own kind of snapshot. The old files
//! stay until the record names a guest that is running on the new ones.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use sandboxer_guest::error::Context;
use sandboxer_guest::wire::{FileAction, Item, Message, Request, Stream};
use serde_json::Value;

use super::{Guest, Manager};
use crate::backend::{SandboxContext, Snapshots};
use crate::connection::{Channel, IDLE_TIMEOUT, Lease, within};
use crate::model::printable;
use crate::state::{Folder, Lock, Presence, ProcessStamp, Record};
use crate::{Error, ErrorCode, Member, Result};

/// In the sandbox's folder. It is locked for as long as the sandbox is between two guests.
const LOCK: &str = "restart.lock";

/// A sandbox that has been stopped in order to be started again. If this is dropped, it stays stopped.
pub(crate) struct Restart {
    manager: Manager,
    folder: Folder,
    record: Record,
    creator: Option<ProcessStamp>,
    marker: PathBuf,
    _marker_lock: Lock,
    record_lock: Lock,
}

impl Restart {
    /// Stops the sandbox. `record` must have been read under `record_lock`.
    pub async fn begin(manager: &Manager, record: &Record, record_lock: Lock) -> Result<Self> {
        let creator = creator_of(record)?;
        let folder = manager.folder(&record.id)?;
        let marker = folder.path().join(LOCK);
        File::create(&marker).context(|| format!("cannot write {marker:?}"))?;
        let _marker_lock = Lock::on_path(&marker).await?;
        let restart = Self {
            manager: manager.clone(),
            folder,
            record: record.clone(),
            creator,
            marker,
            _marker_lock,
            record_lock,
        };
        manager.backend_for(record)?.stop(&manager.context(record)).await?;
        Ok(restart)
    }

    /// The sandbox as it was when it was stopped.
    pub fn context(&self) -> SandboxContext {
        self.manager.context(&self.record)
    }

    /// Starts it on the files that it had.
    pub async fn finish(&self) -> Result<()> {
        let (record, lease) = self.start(self.record.clone(), false).await?;
        self.make_ready(&record, lease).await
    }

    /// Starts it on the files that [`Snapshots::stage_rollback`] gave the handle of; or, if that fails, on
    /// the files that it had. `is_foreign` says that the new ones are from a sandbox with another user.
    pub async fn roll_back(
        &self,
        snapshots: &dyn Snapshots,
        staged: Value,
        is_foreign: bool,
    ) -> Result<()> {
        let mut attempt = self.record.clone();
        attempt.handle = staged;
        let attempt_context = self.manager.context(&attempt);
        let failure = match self.start(attempt, is_foreign).await {
            Ok((record, lease)) => {
                finish_rollback(snapshots, &self.manager.context(&record)).await;
                return self.make_ready(&record, lease).await;
            }
            Err(failure) => failure,
        };
        let resumed = async {
            // The shim of the attempt would write in the folder as it ends.
            self.manager.backend_for(&self.record)?.stop(&attempt_context).await?;
            self.finish().await
        };
        if let Err(error) = resumed.await {
            tracing::warn!(%error, "cannot start the sandbox again");
            return Err(failure.because("the rollback stopped the sandbox, and changed no file"));
        }
        finish_rollback(snapshots, &self.manager.context(&self.record)).await;
        Err(failure.because("the rollback ended every process, and changed no file"))
    }

    /// Starts a guest, tells it all that the one before it knew, and then names it in the record.
    async fn start(&self, mut record: Record, is_foreign: bool) -> Result<(Record, Lease)> {
        let mut context = self.manager.context(&record);
        context.creator = self.creator.clone();
        let Some(Guest { channel, lease }) = self.manager.start(&mut record, &mut context).await?
        else {
            return Err(Error::new(ErrorCode::Internal, "a sandbox with no guest was restarted"));
        };

        if is_foreign && record.has_accounts() {
            let hand_over = channel.request(record.on_workspace(FileAction::HandOver))?;
            within(IDLE_TIMEOUT, hand_over.recv_done()).await?;
        }
        grant_again(&channel, &mut record.members).await?;
        let warning = self.manager.restart_command(&record, &channel).await;
        record.warn(warning);
        self.folder.write(&self.record_lock, &record)?;
        Ok((record, lease))
    }

    async fn make_ready(&self, record: &Record, lease: Lease) -> Result<()> {
        let left =
            record.expires_at.and_then(|at| at.duration_since(Timestamp::now()).try_into().ok());
        lease.ready(left.unwrap_or(Duration::from_millis(1)), self.creator.is_none()).await
    }
}

impl Drop for Restart {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.marker);
    }
}

/// Removes the files that a rollback has not kept. What cannot be removed goes with the sandbox.
pub(crate) async fn finish_rollback(snapshots: &dyn Snapshots, context: &SandboxContext) {
    if let Err(error) = snapshots.finish_rollback(context).await {
        tracing::warn!(%error, "cannot remove what a rollback left; `destroy` will");
    }
}

/// Whether the guest that `record` names has been replaced, or is about to be.
pub(super) fn has_replaced(folder: &Folder, record: &Record) -> bool {
    // In this order, since a restart writes the record before it lets go of its lock.
    is_under_way(folder) || folder.read().is_ok_and(|stored| stored.handle != record.handle)
}

fn is_under_way(folder: &Folder) -> bool {
    matches!(File::open(folder.path().join(LOCK)).and_then(Lock::try_shared), Ok(None))
}

/// Returns once no restart is under way.
pub(super) async fn wait(folder: &Folder) {
    while is_under_way(folder) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The process that a running sandbox ends with. A detached one has none.
fn creator_of(record: &Record) -> Result<Option<ProcessStamp>> {
    let Some(creator) = &record.creator else { return Ok(None) };
    match creator.presence() {
        Presence::Running => Ok(Some(creator.clone())),
        Presence::Unknown => {
            let message = format!("the process that {} ends with is out of sight", record.id);
            Err(Error::new(ErrorCode::Unsupported, message)
                .with_hint("do this from the pid namespace in which it was created"))
        }
        _ => Err(Error::new(ErrorCode::NotReady, "the sandbox's creator has exited")),
    }
}

/// Gives each member the account that they had, or a new one if the snapshot is older than that.
pub(super) async fn grant_again(channel: &Channel, members: &mut [Member]) -> Result<()> {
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
    match within(IDLE_TIMEOUT, channel.request(Request::Grant(name.into(), user))?.recv()).await? {
        Item::Message(Message::Account(user)) => Ok(user.as_deref().map(printable)),
        _ => Err(Stream::out_of_turn().into()),
    }
}
