//! Snapshots as stopped clones.
//!
//! Multipass's own snapshots go when their instance is deleted, and restore only into that instance.

use async_trait::async_trait;

use super::{Client, Multipass};
use crate::backend::{Archive, Shelf};
use crate::{Error, ErrorCode, Result, SnapKind};

/// The instance that holds it.
pub fn instance(shelf: &Shelf) -> String {
    format!("sandboxer-snapshot-{}", shelf.key())
}

/// The same, unless it has gone.
pub async fn held(client: &Client, shelf: &Shelf) -> Result<String> {
    let name = instance(shelf);
    if client.info(&name).await?.is_none() {
        let message = format!("Multipass no longer has the snapshot's instance, {name}");
        return Err(Error::new(ErrorCode::SnapshotNotFound, message));
    }
    Ok(name)
}

/// A label is ours alone, so nothing here gives or looks for one.
#[async_trait]
impl Archive for Multipass {
    fn kind(&self) -> SnapKind {
        SnapKind::Multipass
    }

    async fn discard(&self, shelf: &Shelf) -> Result<()> {
        Client::new(&shelf.estate())?.delete(&instance(shelf)).await
    }
}
