//! Ending a sandbox for good. None of this needs free space on the disk.

use jiff::Timestamp;

use super::Manager;
use crate::backend::kit::launcher::ask_guest_to_stop;
use crate::snapshot::SnapshotStorage;
use crate::state::{Folder, Lock, Record, remove_tree};
use crate::task::blocking;
use crate::{AuditEntry, ErrorCode, Identity, Result, State};

impl Manager {
    #[tracing::instrument(name = "destroy", skip_all, fields(sandbox = %folder.id()))]
    pub async fn destroy(&self, folder: &Folder, identity: Option<&Identity>) -> Result<()> {
        let lock = folder.lock().await?;
        let mut record = match folder.read() {
            Err(error) if error.code() == ErrorCode::StateCorrupt => {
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
        self.drop_base(folder, record).await?;
        record.end(state, reason, Timestamp::now());
        match folder.write(lock, record) {
            // No record is better than one that says the sandbox is still there.
            Err(error) if error.code() == ErrorCode::NoSpace => folder.remove(lock).await,
            written => written,
        }
    }

    /// Removes what its diffs start from, and the slot that it rests on if nothing else needs that.
    async fn drop_base(&self, folder: &Folder, record: &Record) -> Result<()> {
        self.drop_automatic_snapshots(folder, 0).await?;
        let changes = folder.changes();
        if changes.exists() {
            blocking(move |_| remove_tree(&changes)).await?;
        }
        if let Some(key) = &record.storage {
            SnapshotStorage::remove_user(self.state(), key, folder);
            self.let_go_of(key).await;
        }
        Ok(())
    }

    /// Removes every trace. Without a record, only a guest on this machine can be found.
    pub async fn erase(&self, folder: &Folder, lock: &Lock, record: Option<&Record>) -> Result<()> {
        match record {
            Some(record) if record.state == State::Destroyed => {}
            Some(record) => {
                self.dismantle(folder, record).await?;
                self.drop_base(folder, record).await?;
            }
            None => ask_guest_to_stop(folder.path()).await?,
        }
        folder.remove(lock).await
    }
}
