//! A handle on one sandbox, and the requests that reach inside it.

mod admission;
mod base;
mod capture;
mod changes;
mod command;
mod exchange;
mod exec;
mod files;
mod folders;
mod fork;
mod forward;
mod members;
mod pause;
mod process;
mod restart;
mod result;
mod rollback;
mod snapshots;
mod spawn;
mod transfer;
mod unsaved;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use changes::Compare;
pub use exec::Exec;
pub(crate) use exec::{run_errand, run_setup};
pub use files::{FileInfo, FileKind, ListDir, ReadFile, Remove, Stat, WriteFile};
pub(crate) use folders::restore_the_rest;
pub use fork::Fork;
pub use forward::{Forward, OpenForward};
use jiff::Timestamp;
pub use members::{Grant, Member};
pub(crate) use process::size;
pub use process::{Chunk, OutputStream, Process, ProcessInfo, Read, Wait};
pub use result::{ExecResult, Outcome};
pub use rollback::Rollback;
pub use snapshots::TakeSnapshot;
pub use spawn::Spawn;
use tokio::sync::Mutex;
pub use transfer::{Transfer, TransferReport};
#[cfg(feature = "embed")]
pub use {capture::text as output_text, exchange::Taker, exec::chunks_to, result::failure};

use crate::cancel::{Abandoned, Cancel, settle};
use crate::channel::Channel;
use crate::per_process::PerProcess;
use crate::state::{Folder, RecordCache};
use crate::units::format_duration;
use crate::{AuditEntry, Broker, Create, Error, Identity, Result, SandboxId, Status};

/// A handle on a sandbox, with the identity that its requests give.
///
/// Clones share one connection, and can be used from any task, runtime or forked process.
/// Dropping a handle stops nothing: a
/// sandbox ends when it is destroyed, when it expires, or with the process that created it.
#[derive(Clone)]
pub struct Sandbox(Arc<Shared>);

struct Shared {
    broker: Broker,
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
        broker: Broker,
        folder: Folder,
        identity: Identity,
        channel: Option<Channel>,
    ) -> Self {
        let local = Arc::new(Local { channel: Mutex::new(channel), ..Local::default() }.into());
        Self(Arc::new(Shared { broker, folder, identity, member: None, local }))
    }

    /// Creates a sandbox, with the default [`Broker`].
    pub fn create() -> Create<'static> {
        Create::new(None)
    }

    /// A handle on an existing sandbox of the default [`Broker`]. See [`Broker::attach`].
    pub fn attach(sandbox_id: impl AsRef<str>, identity: Identity) -> Result<Self> {
        Broker::new()?.attach(sandbox_id, identity)
    }

    /// Its id.
    pub fn id(&self) -> &SandboxId {
        self.0.folder.id()
    }

    /// Its status, as of now.
    pub async fn status(&self) -> Result<Status> {
        self.0.broker.get(self.id()).await
    }

    /// Moves the expiry to `ttl` from now, and returns the new status. It is refused if the sandbox
    /// would then be ready for longer than its profile's `max_ttl`.
    #[tracing::instrument(skip_all, fields(sandbox = %self.id()))]
    pub async fn set_ttl(&self, ttl: Duration) -> Result<Status> {
        let entry = AuditEntry { ttl: Some(ttl), ..self.entry("set_ttl") };
        self.change(entry, |sandbox, cancel| async move { sandbox.move_expiry(ttl, cancel).await })
            .await
    }

    async fn move_expiry(&self, ttl: Duration, cancel: Cancel) -> Result<Status> {
        let folder = &self.0.folder;
        let lock = cancel.or(folder.lock()).await?;
        let mut record = Arc::unwrap_or_clone(cancel.or(self.admit()).await?);
        self.must_be_owner("change the ttl")?;
        let now = Timestamp::now();
        let lived = record
            .ready_at
            .and_then(|at| now.duration_since(at).try_into().ok())
            .unwrap_or_default();
        let left = record.profile.max_ttl.saturating_sub(lived);
        if ttl.is_zero() || ttl > left {
            let (max_ttl, left) =
                (format_duration(record.profile.max_ttl), Duration::from_secs(left.as_secs()));
            let message = format!(
                "the ttl must be more than zero and within max_ttl, which is {max_ttl} from ready"
            );
            return Err(Error::invalid(message)
                .with_hint(format!("at most {} is left", format_duration(left))));
        }
        // The guest first: a record that promises more time than the guest has would be a lie.
        if record.owner_exec {
            self.explained(self.channel(&record).await?.set_ttl(ttl).await).await?;
        }
        record.expires_at = Some(now + ttl);
        folder.with_reserve(|| folder.write(&lock, &record))?;
        Ok(record.status())
    }

    /// Kills what runs in it and removes its files. See [`Broker::destroy`].
    pub async fn destroy(&self) -> Result<()> {
        if let Err(refusal) = self.must_be_owner("destroy the sandbox") {
            return self.0.folder.begin(self.entry("destroy"))?.end(Err(refusal));
        }
        self.0.broker.destroy_as(&self.0.folder, Some(&self.0.identity)).await?;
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
