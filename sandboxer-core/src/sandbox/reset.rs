//! Rolling the workspace back to the diff's base, for which no snapshot has to have been taken.

use sandboxer_guest::wire::Request;

use super::Sandbox;
use super::rollback::KEPT;
use super::snapshots::Options;
use crate::apply::{Inbound, RefsReset};
use crate::changes::{Place, to_path};
use crate::connection::{IDLE_TIMEOUT, within};
use crate::profile::WorkspaceMode;
use crate::task::{Cancel, blocking};
use crate::{Error, ErrorCode, Result, SnapKind, Snapshot};

impl Sandbox {
    /// Returns the workspace to the diff's base, and ends every process: all that a diff shows is undone, and new
    /// ignored files are removed. Git's branches, `HEAD` and index return too. Files outside the workspace stay.
    ///
    /// As with [`rollback`](Self::rollback), the result is a snapshot of what was replaced.
    #[tracing::instrument(skip_all, fields(sandbox = %self.id()))]
    pub async fn rollback_to_start(&self) -> Result<Snapshot> {
        self.change(self.entry("rollback"), |sandbox, cancel| async move {
            sandbox.explained(sandbox.reset(&cancel).await).await
        })
        .await
    }

    async fn reset(&self, cancel: &Cancel) -> Result<Snapshot> {
        let record = cancel.or(self.admit()).await?;
        self.must_be_owner("roll back")?;
        if record.profile.workspace.mode == WorkspaceMode::Bind {
            let message = "a bound folder is not rolled back: that would delete files of the host";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let _lock = cancel.or(self.lock_base()).await?;
        let channel = cancel.or(self.channel(&record)).await?;
        cancel.check()?;
        within(IDLE_TIMEOUT, channel.request(Request::Clear)?.recv_done()).await?;

        // The diff comes before the snapshot. A file that changes after it is a conflict, and so is not lost.
        let diff = cancel.or(self.diff().ignored(true).through(&channel, &record)).await?;
        let inside = Place::workspace(channel.clone(), None);
        let base = cancel.or(self.base(&record)).await?;
        let planned = blocking(move |unwanted| {
            let refs = RefsReset::plan(&diff, &base.open()?)?;
            Ok((Inbound::reverting(&diff, &inside, unwanted)?, refs))
        });
        let ((files, left), refs) = cancel.or(planned).await?;
        for path in left {
            tracing::warn!(
                "{:?} stays as it is: git ignores it, so the base does not have its contents",
                to_path(&path)
            );
        }

        let manager = &self.0.manager;
        let folder = &self.0.folder;
        let replaced = manager.with_new_storage(Some(folder), |aside| async move {
            let options = Options { kind: Some(SnapKind::Workspace), ..Options::default() };
            let saved = self.fill(&aside, &options, cancel).await?;
            manager.publish_automatic(folder, &aside, saved).await
        });
        let replaced = replaced.await?;
        files.write(&channel, cancel).await?;
        refs.run(&channel).await.map_err(|error| {
            error.with_hint(format!("try again, or roll back to {}", replaced.snapshot_id))
        })?;
        if let Err(error) = manager.drop_automatic_snapshots(folder, KEPT).await {
            tracing::warn!(%error, "cannot delete what an earlier rollback replaced");
        }
        Ok(replaced)
    }
}
