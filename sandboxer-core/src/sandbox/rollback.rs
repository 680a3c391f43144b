//! Going back to a snapshot.

#[path = "restart.rs"]
mod restart;

use super::Sandbox;
use crate::profile::WorkspaceMode;
use crate::progress::Listener;
use crate::workspace::{self, Selection};
use crate::{AuditEntry, Error, ErrorCode, Progress, Result, SnapKind};
use sandboxer_guest::wire::FileAction;

/// A rollback, from [`Sandbox::rollback`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Rollback<'a> {
    sandbox: &'a Sandbox,
    snapshot: String,
    listener: Listener,
}

impl Sandbox {
    /// Returns the workspace to a `workspace` snapshot, and ends every process. Until all of the
    /// snapshot's files are there, a failure changes nothing.
    pub fn rollback(&self, snapshot: impl AsRef<str>) -> Rollback<'_> {
        Rollback {
            sandbox: self,
            snapshot: snapshot.as_ref().into(),
            listener: Listener::default(),
        }
    }
}

impl Rollback<'_> {
    /// Reports the copy as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    #[tracing::instrument(name = "rollback", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<()> {
        let entry =
            AuditEntry { snapshot: Some(self.snapshot.clone()), ..self.sandbox.entry("rollback") };
        let pending = self.sandbox.0.folder.begin(entry)?;
        pending.end(self.replace().await)
    }

    async fn replace(self) -> Result<()> {
        let Self { sandbox, snapshot, listener } = self;
        let record = sandbox.admit().await?;
        sandbox.must_be_owner("roll back")?;
        let refuse = |why: String| {
            Err(Error::new(ErrorCode::Unsupported, why)
                .with_hint("create a new sandbox from the snapshot"))
        };
        if record.profile.workspace.mode == WorkspaceMode::Bind {
            return refuse(
                "a bound folder is not rolled back: that would delete files of the host".into(),
            );
        }
        let slot = sandbox.0.broker.names().find(&snapshot).await?;
        if slot.read()?.snapshot.kind != SnapKind::Workspace {
            return sandbox.restart_from(&slot).await;
        }
        let stream =
            sandbox.channel(&record).await?.request(record.on_workspace(FileAction::Replace))?;
        sandbox
            .explained(
                workspace::upload(Selection::all(&slot.tree()), stream, listener, None).await,
            )
            .await
            .map(drop)
    }
}

crate::awaitable!(Rollback => ());
