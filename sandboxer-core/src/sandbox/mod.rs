//! A handle on one sandbox, and the requests that reach inside it.

mod admission;
mod base;
mod changes;
mod command;
mod commit;
mod exec;
mod fetch;
mod files;
mod folders;
mod forward;
mod members;
mod network;
mod process;
mod reset;
mod rollback;
mod service;
mod shell;
mod snapshots;
mod spawn;
mod stop;
mod sync;
mod transfer;
mod unsaved;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Mutex;

use crate::connection::Channel;
use crate::lifecycle::Manager;
use crate::state::{Folder, Pending, RecordCache};
use crate::task::{Abandoned, Cancel, PerProcess, settle};
use crate::{AuditEntry, Identity, Result, SandboxId, Status};

pub use changes::Compare;
pub use exec::Exec;
#[cfg(feature = "embed")]
pub use exec::chunks_to;
pub(crate) use exec::run_setup;
pub use fetch::Fetch;
pub use files::{FileInfo, FileKind, ListDir, ReadFile, Remove, Stat, WriteFile};
pub(crate) use folders::restore_the_rest;
pub use forward::{Forward, OpenForward};
pub use members::Grant;
pub use network::SetNetwork;
pub(crate) use process::size;
pub use process::{Chunk, Process, ProcessInfo, Read, Wait};
pub use rollback::Rollback;
pub use shell::{OpenShell, Run, Shell};
pub use snapshots::TakeSnapshot;
pub use spawn::Spawn;
pub use stop::Resume;
pub use sync::{SyncRepo, SyncReport};
pub use transfer::{Transfer, TransferReport};

/// A handle on a sandbox, with the identity that its requests give.
///
/// Clones share one connection, and can be used from any task, runtime or forked process.
/// Dropping a handle stops nothing: a
/// sandbox ends when it is destroyed, when it expires, or with the process that created it.
#[derive(Clone)]
pub struct Sandbox(Arc<Shared>);

struct Shared {
    manager: Manager,
    folder: Folder,
    identity: Identity,
    /// Whose requests these are, if not the owner's.
    member: Option<String>,
    local: Arc<PerProcess<Local>>,
}

#[derive(Default)]
struct Local {
    record: RecordCache,
    channel: Mutex<Option<Channel>>,
    abandoned: Abandoned,
}

impl Sandbox {
    pub(crate) fn new(
        manager: Manager,
        folder: Folder,
        identity: Identity,
        channel: Option<Channel>,
    ) -> Self {
        let local = Arc::new(Local { channel: Mutex::new(channel), ..Local::default() }.into());
        Self(Arc::new(Shared { manager, folder, identity, member: None, local }))
    }

    /// Its id.
    pub fn id(&self) -> &SandboxId {
        self.0.folder.id()
    }

    /// Its status, as of now.
    pub async fn status(&self) -> Result<Status> {
        Ok(self.0.manager.describe(&self.0.folder).await?.status())
    }

    /// Moves the expiry to `ttl` from now, and returns the new status. It is refused if the sandbox
    /// would then be ready for longer than its profile's `max_ttl`. The services of a group move together.
    #[tracing::instrument(skip_all, fields(sandbox = %self.id()))]
    pub async fn set_ttl(&self, ttl: Duration) -> Result<Status> {
        let entry = AuditEntry { ttl: Some(ttl), ..self.entry("set_ttl") };
        let moved = self.change(entry, |sandbox, cancel| async move {
            let now = Timestamp::now();
            let status = sandbox.move_expiry(now, ttl, cancel).await?;
            sandbox.share_expiry(now, ttl).await.map(|()| status)
        });
        moved.await
    }

    async fn move_expiry(&self, now: Timestamp, ttl: Duration, cancel: Cancel) -> Result<Status> {
        let folder = &self.0.folder;
        let lock = cancel.or(folder.lock()).await?;
        let mut record = Arc::unwrap_or_clone(cancel.or(self.admit()).await?);
        self.must_be_owner("change the ttl")?;
        record.check_ttl(ttl, record.time_left())?;
        // The guest first: a record that promises more time than the guest has would be a lie.
        if record.owner_exec {
            self.explained(self.channel(&record).await?.set_ttl(ttl).await).await?;
        }
        record.expires_at = Some(now + ttl);
        folder.with_reserve(|| folder.write(&lock, &record))?;
        Ok(record.status())
    }

    /// Kills what runs in it and removes its files. See [`crate::Broker::destroy`].
    pub async fn destroy(&self) -> Result<()> {
        if let Err(refusal) = self.must_be_owner("destroy the sandbox") {
            return self.0.folder.begin(self.entry("destroy"))?.end(Err(refusal));
        }
        self.0.manager.destroy(&self.0.folder, Some(&self.0.identity)).await?;
        self.disconnect().await;
        Ok(())
    }

    /// Logs a request that changes something, and runs it until it is settled, even if it is cancelled.
    async fn change<T: 'static, F>(
        &self,
        entry: AuditEntry,
        work: impl FnOnce(Self, Cancel) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let pending = self.0.folder.begin_change(entry)?;
        settle(self.local().abandoned.clone(), |cancel| {
            let work = work(self.clone(), cancel);
            async move { pending.end(work.await) }
        })
        .await
    }

    pub(crate) fn manager(&self) -> &Manager {
        &self.0.manager
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// Logs a request that has no arguments.
    pub(crate) fn log(&self, op: &str) -> Result<Pending> {
        self.0.folder.begin(self.entry(op))
    }

    fn local(&self) -> &Local {
        self.0.local.get_or_init(Local::default)
    }

    fn entry(&self, op: &str) -> AuditEntry {
        AuditEntry { member: self.0.member.clone(), ..AuditEntry::new(op, Some(&self.0.identity)) }
    }
}

impl fmt::Debug for Sandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sandbox")
            .field("id", self.id())
            .field("identity", &self.0.identity)
            .finish_non_exhaustive()
    }
}
