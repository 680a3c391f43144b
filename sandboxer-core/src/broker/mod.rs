//! The broker: every sandbox of one state directory, and every check on the way to one.

mod create;
mod destroy;
mod doctor;
mod elsewhere;
mod fill;
mod gc;
mod list;
mod portable;
mod provision;
mod seed;
mod selection;
mod snapshots;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use create::Create;
pub use doctor::{Diagnosis, Doctor};
pub use gc::{Gc, GcFailure, GcReport, Spared};
use jiff::Timestamp;
pub use list::List;
pub use portable::{Export, Import};
pub(crate) use snapshots::Naming;

use crate::backend::{self, Backend, Condition, Site};
use crate::profile::{self, Override, Profile, ProfileEntry};
use crate::state::{Folder, Presence, Record, StateDir, Whereabouts};
use crate::{AuditEntry, Error, ErrorCode, Identity, Result, Sandbox, State, Status, Undo};

/// The operator's view of a state directory. It is cheap to clone, and holds no resource: any
/// number of brokers, in any number of processes, can share one directory.
#[derive(Clone)]
pub struct Broker(Arc<Shared>);

struct Shared {
    state: StateDir,
    backends: Vec<Arc<dyn Backend>>,
}

/// Options for a [`Broker`].
#[must_use]
pub struct BrokerBuilder {
    state_dir: Option<PathBuf>,
    backends: Vec<Arc<dyn Backend>>,
}

impl BrokerBuilder {
    /// Keeps state here, not in `SANDBOXER_STATE_DIR` or `$XDG_STATE_HOME/sandboxer`.
    pub fn state_dir(mut self, path: impl AsRef<Path>) -> Self {
        self.state_dir = Some(path.as_ref().into());
        self
    }

    /// Adds a backend, in place of any other of its name.
    pub fn backend(mut self, backend: impl Backend) -> Self {
        self.backends.retain(|other| other.name() != backend.name());
        self.backends.push(Arc::new(backend));
        self
    }

    /// Fails if the state directory exists and is not private. It is made with the first sandbox.
    pub fn build(self) -> Result<Broker> {
        Ok(Broker(Arc::new(Shared {
            state: StateDir::open(self.state_dir)?,
            backends: self.backends,
        })))
    }
}

impl Broker {
    /// A broker with the default state directory and the built-in backends.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// A broker with another state directory or more backends.
    pub fn builder() -> BrokerBuilder {
        BrokerBuilder { state_dir: None, backends: backend::built_in() }
    }

    /// The state directory, as an absolute path.
    pub fn state_dir(&self) -> &Path {
        self.0.state.path()
    }

    /// Creates a sandbox.
    pub fn create(&self) -> Create<'static> {
        Create::new(Some(self.clone()))
    }

    /// A handle on an existing sandbox. Its requests give `identity`, and each is checked.
    pub fn attach(&self, sandbox_id: impl AsRef<str>, identity: Identity) -> Result<Sandbox> {
        identity.check()?;
        let folder = self.folder(sandbox_id)?;
        folder.read()?;
        Ok(Sandbox::new(self.clone(), folder, identity, None))
    }

    /// The status of one sandbox.
    pub async fn get(&self, sandbox_id: impl AsRef<str>) -> Result<Status> {
        Ok(self.describe(&self.folder(sandbox_id)?).await?.status())
    }

    /// Every request that was made of a sandbox, refused ones included, oldest first.
    pub async fn audit(&self, sandbox_id: impl AsRef<str>) -> Result<Vec<AuditEntry>> {
        let folder = self.folder(sandbox_id)?;
        crate::workspace::blocking(move |_| folder.audit()).await
    }

    /// Puts back what the last apply or pull in `folder`, or below it, replaced or deleted, and removes
    /// what it added. Called again, it undoes the one before. Each can be undone for a week. It fails with
    /// `conflict` if one of those files has been changed since.
    pub fn undo(&self, folder: impl AsRef<Path>) -> Undo<'_> {
        Undo { state: self.state(), folder: folder.as_ref().into() }
    }

    /// The profiles that can be named.
    pub fn profiles(&self) -> Vec<ProfileEntry> {
        profile::list()
    }

    /// Reads and checks a profile, given its name or its path.
    pub fn profile(&self, reference: impl AsRef<Path>) -> Result<Profile> {
        self.load_profile(Some(reference.as_ref()), Vec::new())
    }

    fn load_profile(&self, reference: Option<&Path>, overrides: Vec<Override>) -> Result<Profile> {
        Profile::load(reference, overrides, &self.backend_names())
    }

    fn backend_names(&self) -> Vec<&str> {
        self.0.backends.iter().map(|backend| backend.name()).collect()
    }

    pub(crate) fn state(&self) -> &StateDir {
        &self.0.state
    }

    fn folder(&self, sandbox_id: impl AsRef<str>) -> Result<Folder> {
        Ok(self.state().folder(sandbox_id.as_ref().parse()?))
    }

    pub(crate) fn backend(&self, name: &str) -> Result<&dyn Backend> {
        let found = self.0.backends.iter().find(|backend| backend.name() == name);
        found.map(Arc::as_ref).ok_or_else(|| {
            Error::new(
                ErrorCode::BackendUnavailable,
                format!("this program has no backend {name:?}"),
            )
            .with_hint("use the program that created the sandbox")
        })
    }

    pub(crate) fn site(&self, record: &Record) -> Site {
        Site::new(self.state(), record)
    }

    /// The record of a sandbox that is to be acted on, with the state that it is really in.
    pub(crate) async fn observe(&self, folder: &Folder) -> Result<Record> {
        let record = self.describe(folder).await?;
        record.must_be_on_this_host().map(|()| record)
    }

    /// The same of any sandbox. One on another host is as that host last wrote.
    async fn describe(&self, folder: &Folder) -> Result<Record> {
        let stored = folder.read()?;
        let mut record = stored.clone();
        // An end is written down when it is first seen, so that `gc` can count from it.
        if self.update(&mut record).await
            && let Ok(Some(lock)) = folder.try_lock()
            && folder
                .read()
                .is_ok_and(|now| (now.state, now.expires_at) == (stored.state, stored.expires_at))
        {
            let _ = folder.write(&lock, &record);
        }
        // A create that crashed stays `provisioning` on disk, which is how `gc` knows it.
        if stored.profile.env != record.profile.env
            && let Ok(Some(lock)) = folder.try_lock()
            && let Ok(mut crashed @ Record { state: State::Provisioning, .. }) = folder.read()
        {
            crashed.profile.env.clear();
            let _ = folder.write(&lock, &crashed);
        }
        Ok(record)
    }

    /// Brings the state up to date, and says whether the backend has confirmed an end.
    async fn update(&self, record: &mut Record) -> bool {
        let folder = self.state().folder(record.id.clone());
        match record.whereabouts(&folder) {
            Whereabouts::Here => {}
            Whereabouts::Moved => self.follow_move(&folder, record),
            Whereabouts::Copied => {
                self.show_as_copied(&folder, record);
                return false;
            }
            Whereabouts::OtherHost => return false,
        }
        let (now, due) = (Timestamp::now(), record.expires_at.filter(|_| record.is_due()));
        if record.state == State::Provisioning {
            match record.creator.as_ref().map(|creator| creator.presence()) {
                Some(Presence::Exited) => record.end(State::Failed, Some("creator_exited"), now),
                Some(Presence::EarlierBoot) => {
                    record.end(State::Failed, Some("host_restarted"), now)
                }
                _ => {}
            }
        }
        if record.state != State::Ready {
            return false;
        }
        let condition = match self.backend(&record.backend) {
            Ok(backend) => backend.inspect(&self.site(record)).await,
            Err(_) => Condition::Running,
        };
        // A read of its files stops one that is due, and may get there just before its own clock does.
        let was_due = |at: &Option<Timestamp>| {
            due.is_some_and(|due| at.is_none_or(|at| due.duration_since(at).as_secs() < 1))
        };
        match (&condition, due) {
            (Condition::Ended { reason, at }, _)
                if reason == "expired" || reason == "stopped" && was_due(at) =>
            {
                record.end(State::Expired, None, at.or(due).unwrap_or(now));
            }
            (Condition::Ended { reason, at }, _) => {
                record.end(State::Stopped, Some(reason), at.or(due).unwrap_or(now))
            }
            (Condition::Running, Some(due)) => record.end(State::Expired, None, due),
            (Condition::Running, None) => {}
        }
        matches!(condition, Condition::Ended { .. })
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("state_dir", &self.state_dir()).finish_non_exhaustive()
    }
}
