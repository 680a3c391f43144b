//! Rolling the workspace back to the diff's base, for which no snapshot has to have been taken.

use sandboxer_guest::wire::{Request, Stream};

use super::Sandbox;
use super::rollback::KEPT;
use super::rollback::layers::Staged;
use super::snapshots::Options;
use crate::apply::{Inbound, RefsReset};
use crate::backend::Layered;
use crate::changes::{Place, to_path};
use crate::connection::{Channel, IDLE_TIMEOUT, within};
use crate::profile::WorkspaceMode;
use crate::state::Record;
use crate::task::{Cancel, blocking};
use crate::{Error, ErrorCode, Result, SnapKind, Snapshot};

impl Sandbox {
    /// Returns the workspace to the diff's base, and ends every process: all that a diff shows is undone, and new
    /// ignored files are removed. Git's branches, `HEAD` and index return too. With an image on `namespace`, all other files return to
    /// how they were at the start too. Elsewhere those stay.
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
        let manager = &self.0.manager;
        let replaced = match manager.backend_for(&record)?.layered() {
            Some(layered) => self.reset_layers(layered, &record, cancel).await?,
            None => self.reset_workspace(&record, None, cancel).await?,
        };
        if let Err(error) = manager.drop_automatic_snapshots(&self.0.folder, KEPT).await {
            tracing::warn!(%error, "cannot delete what an earlier rollback replaced");
        }
        Ok(replaced)
    }

    /// Returns the whole filesystem to its start. That has no repo, so a workspace with one is reset by its diff.
    async fn reset_layers(
        &self,
        layered: &dyn Layered,
        record: &Record,
        cancel: &Cancel,
    ) -> Result<Snapshot> {
        let manager = &self.0.manager;
        // An earlier rollback may have given it another handle.
        let context = manager.context(&self.0.folder.read()?);
        let has_base = layered.start_has_base(&context)?;
        let mut cleared = None;
        if !has_base {
            let base = cancel.or(self.base(record)).await?;
            cancel.or(blocking(move |_| base.open())).await?;
            cleared = Some(self.clear(&cancel.or(self.channel(record)).await?, cancel).await?);
        }
        let staged = Staged {
            handle: layered.stage_start(&context).await,
            is_foreign: false,
            keeps_syncs: true,
            interim_base: None,
            is_from_a_snapshot: false,
        };
        let exchange = |aside| self.exchange_layers(layered, staged, aside, cancel);
        let replaced = manager.with_new_storage(Some(&self.0.folder), exchange).await?;
        drop(cleared);
        if has_base {
            return Ok(replaced);
        }
        self.disconnect().await;
        let hint = format!("try again, or roll back to {}", replaced.snapshot_id);
        let reset =
            self.reset_workspace(&self.0.folder.read()?, Some(replaced), &Cancel::default()).await;
        reset
            .map_err(|error| error.because("all but the workspace was rolled back").with_hint(hint))
    }

    /// Ends every process. No other starts while the stream lives.
    async fn clear(&self, channel: &Channel, cancel: &Cancel) -> Result<Stream> {
        cancel.check()?;
        let stream = channel.request(Request::Clear)?;
        within(IDLE_TIMEOUT, stream.recv_done()).await?;
        Ok(stream)
    }

    /// Undoes the diff. Unless `replaced` has the files already, it first takes a snapshot of them.
    async fn reset_workspace(
        &self,
        record: &Record,
        replaced: Option<Snapshot>,
        cancel: &Cancel,
    ) -> Result<Snapshot> {
        let channel = cancel.or(self.channel(record)).await?;
        self.clear(&channel, cancel).await?;
        // The diff comes before the snapshot. A file that changes after it is a conflict, and so is not lost.
        let diff = cancel.or(self.diff().ignored(true).through(&channel, record)).await?;
        let inside = Place::workspace(channel.clone(), None);
        let base = cancel.or(self.base(record)).await?;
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
        let save = |aside| async move {
            let options = Options { kind: Some(SnapKind::Workspace), ..Options::default() };
            let saved = self.fill(&aside, &options, cancel).await?;
            manager.publish_automatic(folder, &aside, saved).await
        };
        let replaced = match replaced {
            Some(replaced) => replaced,
            None => manager.with_new_storage(Some(folder), save).await?,
        };
        files.write(&channel, cancel).await?;
        refs.run(&channel).await.map_err(|error| {
            error.with_hint(format!("try again, or roll back to {}", replaced.snapshot_id))
        })?;
        manager.restart_command(record, &channel).await;
        Ok(replaced)
    }
}
