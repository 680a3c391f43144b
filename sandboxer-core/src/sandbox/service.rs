//! What a group does with the sandboxes of its services.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sandboxer_guest::wire::{FileAction, FileCall, Request};

use super::{Process, Sandbox};
use crate::connection::{IDLE_TIMEOUT, within};
use crate::{AuditEntry, Result};

impl Sandbox {
    /// Starts the profile's `command`, if it has one.
    pub(crate) async fn start_command(&self) -> Result<Option<Process>> {
        let record = self.admit().await?;
        let answer = self.0.manager.start_command(&record, &self.channel(&record).await?).await?;
        answer.map(|answer| Process::new(self, answer, None)).transpose()
    }

    /// Gives the workload what root has in a folder.
    pub(crate) async fn hand_over(&self, folder: &str) -> Result<()> {
        let record = self.admit().await?;
        if !record.has_accounts() {
            return Ok(());
        }
        let call = FileCall {
            path: folder.into(),
            action: FileAction::HandOver,
            user: record.superuser(),
        };
        let stream = self.channel(&record).await?.request(Request::File(call))?;
        within(IDLE_TIMEOUT, stream.recv_done()).await
    }

    /// Starts its time anew at `start`, once its whole group is up.
    pub(crate) async fn begin_life(
        &self,
        start: Timestamp,
        ttl: Duration,
        detach: bool,
    ) -> Result<()> {
        let lock = self.0.folder.lock().await?;
        let mut record = Arc::unwrap_or_clone(self.admit().await?);
        let channel = self.channel(&record).await?;
        channel.set_ttl(ttl).await?;
        if detach {
            within(IDLE_TIMEOUT, channel.request(Request::Detach)?.recv_done()).await?;
            record.creator = None;
        }
        record.profile.ttl = ttl;
        record.ready_at = Some(start);
        record.expires_at = Some(start + ttl);
        self.0.folder.write(&lock, &record)
    }

    /// Gives the other services of its group the expiry that it has.
    pub(super) async fn share_expiry(&self, start: Timestamp, ttl: Duration) -> Result<()> {
        let manager = &self.0.manager;
        for peer in manager.running_peers(&self.0.folder.read()?).await? {
            let peer = Self::new(manager.clone(), manager.folder(&peer.id)?, peer.identity, None);
            let entry = AuditEntry { ttl: Some(ttl), ..peer.entry("set_ttl") };
            peer.change(
                entry,
                |peer, cancel| async move { peer.move_expiry(start, ttl, cancel).await },
            )
            .await?;
        }
        Ok(())
    }
}
