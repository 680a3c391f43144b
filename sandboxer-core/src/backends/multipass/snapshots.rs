//! Snapshots as stopped clones.
//!
//! Multipass's own snapshots go when their instance is deleted, and restore only into that instance.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Multipass;
use super::driver::client::Client;
use super::driver::instance::{DISK_USE, Instance};
use crate::backend::{SandboxContext, Saved, Snapshots};
use crate::snapshot::SnapshotStorage;
use crate::{Error, ErrorCode, Result, SnapKind};

/// The handle of a sandbox whose next start is to be on a clone of `source`.
#[derive(Serialize, Deserialize)]
pub struct Rollback {
    pub source: String,
}

/// The instance that holds a snapshot.
pub fn instance(storage: &SnapshotStorage) -> String {
    format!("sandboxer-snapshot-{}", storage.key())
}

/// The name of a snapshot's instance, or an error if Multipass no longer has it.
pub async fn held(client: &Client, storage: &SnapshotStorage) -> Result<String> {
    let name = instance(storage);
    if client.info(&name).await?.is_none() {
        let message = format!("Multipass no longer has the snapshot's instance, {name}");
        return Err(Error::new(ErrorCode::SnapshotNotFound, message));
    }
    Ok(name)
}

/// A label is ours alone, so nothing here gives or looks for one.
#[async_trait]
impl Snapshots for Multipass {
    async fn save(&self, context: &SandboxContext, storage: &SnapshotStorage) -> Result<Saved> {
        Instance::of(context).await?.copy_to(&instance(storage)).await?;
        Ok(Saved { size: context.read_note(DISK_USE)?.unwrap_or(0), ..Saved::default() })
    }

    async fn stage_rollback(
        &self,
        context: &SandboxContext,
        storage: &SnapshotStorage,
    ) -> Result<Value> {
        let source = held(&Client::new(context.state_dir())?, storage).await?;
        Ok(serde_json::json!(Rollback { source }))
    }

    async fn finish_rollback(&self, context: &SandboxContext) -> Result<()> {
        Instance::of(context).await?.forget_previous().await
    }

    fn kind(&self) -> SnapKind {
        SnapKind::Multipass
    }

    async fn discard(&self, storage: &SnapshotStorage) -> Result<()> {
        Client::new(storage.state_dir())?.delete(&instance(storage)).await
    }
}
