//! What a backend can do whose sandboxes are layers in the state directory.

use std::path::PathBuf;

use async_trait::async_trait;
use serde_json::Value;

use super::{SandboxContext, Saved, SnapshotStorage, Snapshots};
use crate::Result;

/// Its own kind of snapshot is `filesystem`, which a guest can be started on in order to read it.
#[async_trait]
pub trait Layered: Snapshots {
    /// Where the sandboxes that start on this one's image alone share the base of their diffs.
    fn shared_base(&self, context: &SandboxContext) -> Result<PathBuf>;

    /// Makes the files that it has now its start. The workload is paused.
    async fn mark_start(&self, context: &SandboxContext) -> Result<()>;

    /// Whether its start has the workspace as the base of its diffs has it.
    fn start_has_base(&self, context: &SandboxContext) -> Result<bool>;

    /// As [`Snapshots::stage_rollback`], to its start. If that lacks the base, the workspace stays as it is,
    /// and so the workload must stand still.
    async fn stage_start(&self, context: &SandboxContext) -> Result<Value>;

    /// As [`Snapshots::save`], with no copy, of a sandbox that has been stopped.
    async fn move_files(
        &self,
        context: &SandboxContext,
        storage: &SnapshotStorage,
    ) -> Result<Saved>;
}
