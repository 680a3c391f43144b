//! Ending a sandbox for good. None of this needs free space on the disk.

use jiff::Timestamp;

use super::Manager;
use crate::backend::kit::launcher::ask_guest_to_stop;
use crate::snapshot::SnapshotStorage;
use crate::state::{Folder, Lock, Record, remove_tree};
use crate::task::blocking;
use crate::{AuditEntry, Error, ErrorCode, Identity, Result, State};

impl Manager {
    #[tracing::instrument(name = "destroy", skip_all, fields(sandbox = %folder.id()))]
    pub async fn destroy(&self, folder: &Folder, identity: Option<&Identity>) -> Result<()> {
        let lock = folder.lock().await?;
        let mut record = match folder.read() {
            Err(error) if is_lost(folder, &error) => {
                return self.erase(folder, &lock, None).await;
            }
            record => record?,
        };
        let logged = folder.begin(AuditEntry::new("destroy", identity));
        let destroyed = match record.state {
            State::Destroyed => Ok(()),
            _ => self.release(folder, &lock, &mut record, State::Destroyed, None).await,
        };
        match logged {
            Ok(pending) => pending.end(destroyed),
            Err(_) => destroyed,
        }
    }

    /// Removes all but the record and the audit log.
    pub async fn release(
        &self,
        folder: &Folder,
        lock: &Lock,
        record: &mut Record,
        state: State,
        reason: Option<&str>,
    ) -> Result<()> {
        self.dismantle(folder, record).await?;
        self.drop_base(folder, record.storage.as_deref()).await?;
        record.end(state, reason, Timestamp::now());
        match folder.write(lock, record) {
            // No record is better than one that says the sandbox is still there.
            Err(error) if error.code() == ErrorCode::NoSpace => folder.remove(lock).await?,
            written => written?,
        }
        // Last, so that after a kill the next `down` still finds a service that is half removed.
        self.leave_group(record).await
    }

    /// Removes the base of a sandbox's diffs, and each snapshot's storage that only this sandbox needed.
    async fn drop_base(&self, folder: &Folder, storage_key: Option<&str>) -> Result<()> {
        self.drop_unfinished_snapshots(folder).await?;
        self.drop_automatic_snapshots(folder, 0).await?;
        self.drop_temporary_snapshots(folder).await?;
        let changes = folder.changes();
        if changes.exists() {
            blocking(move |_| remove_tree(&changes)).await?;
        }
        if let Some(key) = storage_key {
            SnapshotStorage::remove_user(self.state(), key, folder);
            self.release_storage(key).await;
        }
        Ok(())
    }

    /// Removes what the users of an image have written, with no help from the record.
    pub(super) async fn remove_roots(&self, folder: &Folder) -> Result<()> {
        crate::backend::kit::process::remove_image_files(&self.images(), folder.path()).await
    }

    /// Removes every trace of a sandbox. With no `record`, the spare copy is used if there is one.
    pub async fn erase(&self, folder: &Folder, lock: &Lock, record: Option<&Record>) -> Result<()> {
        let spare = if record.is_none() { folder.read_spare() } else { None };
        match record.or(spare.as_ref()) {
            Some(record) if record.state == State::Destroyed => {}
            Some(record) => {
                self.dismantle(folder, record).await?;
                self.drop_base(folder, record.storage.as_deref()).await?;
                self.leave_group(record).await?;
            }
            None => {
                ask_guest_to_stop(folder.path()).await?;
                must_hold_nothing_outside(folder)?;
                self.remove_roots(folder).await?;
                self.drop_base(folder, None).await?;
            }
        }
        if let Some(record) = record {
            self.drop_name(record).await;
        }
        folder.remove(lock).await
    }
}

/// Whether `error`, from reading the record, means that there is a sandbox with no usable record.
fn is_lost(folder: &Folder, error: &Error) -> bool {
    error.code() == ErrorCode::StateCorrupt
        || error.code() == ErrorCode::SandboxNotFound && folder.outside_resource().is_some()
}

/// A folder with no record is kept while it is the only sign of a container or a machine.
fn must_hold_nothing_outside(folder: &Folder) -> Result<()> {
    let Some((note, resource)) = folder.outside_resource() else { return Ok(()) };
    let id = folder.id();
    let message = format!("the record of {id} is damaged, so {resource} cannot be removed");
    Err(Error::new(ErrorCode::StateCorrupt, message).with_hint(format!(
        "remove what is named after {id} by hand, delete {:?}, and destroy the sandbox again",
        folder.path().join(note)
    )))
}
