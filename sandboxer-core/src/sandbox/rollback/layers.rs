//! Rolling back a sandbox whose files are layers. What it has written is moved aside, and not copied.

use std::path::PathBuf;

use serde_json::Value;

use super::KEPT;
use crate::backend::Layered;
use crate::lifecycle::{Restart, finish_rollback};
use crate::snapshot::SnapshotStorage;
use crate::task::Cancel;
use crate::{Result, Sandbox, SnapKind, Snapshot};

/// The files that a sandbox is to go on with.
pub(in crate::sandbox) struct Staged {
    /// The backend's handle on them.
    pub handle: Result<Value>,
    /// Whether they are from a sandbox with another user.
    pub is_foreign: bool,
    /// Whether they have what syncs have brought.
    pub keeps_syncs: bool,
    /// If not, what the base is while the files are exchanged.
    pub interim_base: Option<PathBuf>,
    /// Whether they may be from what an earlier rollback replaced, which must then last until this one is over.
    pub is_from_a_snapshot: bool,
}

impl Sandbox {
    /// Starts the sandbox on the staged files. Those that it had become a snapshot in the empty storage `aside`.
    pub(in crate::sandbox) async fn exchange_layers(
        &self,
        layered: &dyn Layered,
        Staged { handle, is_foreign, keeps_syncs, interim_base, is_from_a_snapshot }: Staged,
        aside: SnapshotStorage,
        cancel: &Cancel,
    ) -> Result<Snapshot> {
        let manager = &self.0.manager;
        let folder = &self.0.folder;
        let stopped = async {
            let handle = handle?;
            let lock = cancel.or(folder.lock()).await?;
            let record = cancel.or(self.admit()).await?;
            let replaced =
                cancel.or(self.describe(&aside, &record, SnapKind::Filesystem, true)).await?;
            // A sandbox that has ended meanwhile, as with its creator, must not come back to life.
            self.explained(self.channel(&record).await?.probe().await).await?;
            cancel.check()?;
            Ok((Restart::begin(manager, &record, lock).await?, handle, replaced))
        };
        let (restart, handle, mut replaced) = match stopped.await {
            Ok(stopped) => stopped,
            Err(error) => {
                finish_rollback(layered, &manager.context(&folder.read()?)).await;
                return Err(error);
            }
        };
        let moved = async {
            replaced.snapshot.size = layered.move_files(&restart.context(), &aside).await?.size;
            let replaced = manager.publish_automatic(folder, &aside, replaced).await?;
            // Before any file is replaced: a base that is newer than the files would show the host's edits as undone.
            if !keeps_syncs {
                self.forget_syncs(interim_base.as_deref())?;
            }
            Result::<_>::Ok(replaced)
        };
        let replaced = match moved.await {
            Ok(replaced) => replaced,
            Err(error) => {
                finish_rollback(layered, &restart.context()).await;
                restart.finish().await?;
                return Err(error.because("the rollback ended every process, and changed no file"));
            }
        };
        let prune = async {
            // While the guest starts. The caller does so again, and tells of a failure.
            if !is_from_a_snapshot {
                let _ = manager.drop_automatic_snapshots(folder, KEPT).await;
            }
        };
        let (rolled_back, ()) =
            tokio::join!(biased; restart.roll_back(layered, handle, is_foreign), prune);
        rolled_back.map(|()| replaced)
    }
}
