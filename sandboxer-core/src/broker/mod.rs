//! The broker: every sandbox of one state directory, and every check on the way to one.

mod audit;
mod build;
mod create;
mod doctor;
mod export;
mod fill;
mod fork;
mod gc;
mod images;
mod list;
mod provision;
mod restore;
mod selection;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::backend::Backend;
use crate::lifecycle::Manager;
use crate::profile::{self, Profile, ProfileEntry};
use crate::state::StateDir;
use crate::{AuditEntry, Identity, Result, Sandbox, SandboxId, Snapshot, Status, Undo, backends};

pub use audit::Audit;
pub use build::BuildImage;
pub(crate) use build::build_image;
pub use create::Create;
pub use doctor::{Diagnosis, Doctor};
pub use export::{Export, Import};
pub use fork::Fork;
pub use gc::{Gc, GcFailure, GcReport, Spared};
pub use images::{ExportImage, ImportImage, PruneImages, PullImage};
pub use list::List;

/// The operator's view of a state directory. It is cheap to clone, and holds no resource: any
/// number of brokers, in any number of processes, can share one directory.
///
/// A sandbox is given by its id, or by a name that only one project has.
#[derive(Clone)]
pub struct Broker {
    manager: Manager,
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
        Ok(Broker { manager: Manager::new(StateDir::open(self.state_dir)?, self.backends) })
    }
}

impl Broker {
    /// A broker with the default state directory and the built-in backends.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// A broker with another state directory or more backends.
    pub fn builder() -> BrokerBuilder {
        BrokerBuilder { state_dir: None, backends: backends::built_in() }
    }

    /// The state directory, as an absolute path.
    pub fn state_dir(&self) -> &Path {
        self.manager.state().path()
    }

    pub(crate) fn manager(&self) -> &Manager {
        &self.manager
    }

    /// Creates a sandbox.
    pub fn create(&self) -> Create<'static> {
        Create::new(Some(self.manager.clone()))
    }

    /// A handle on an existing sandbox, by its id or by its name in the identity's project. Its requests
    /// give `identity`, and each is checked.
    pub fn attach(&self, sandbox_id: impl AsRef<str>, identity: Identity) -> Result<Sandbox> {
        identity.check()?;
        let folder = self.manager.find(sandbox_id.as_ref(), Some(&identity.project))?;
        folder.read()?;
        Ok(Sandbox::new(self.manager.clone(), folder, identity, None))
    }

    /// The status of one sandbox.
    pub async fn get(&self, sandbox_id: impl AsRef<str>) -> Result<Status> {
        Ok(self.manager.describe(&self.manager.find(sandbox_id.as_ref(), None)?).await?.status())
    }

    /// The id of the sandbox that a person means by an id, a name, or the first four or more digits of an id.
    /// A name is looked for in `project`, or else in all.
    #[doc(hidden)]
    pub fn resolve(&self, typed: &str, project: Option<&str>) -> Result<SandboxId> {
        Ok(self.manager.find_abbreviated(typed, project)?.id().clone())
    }

    /// Stops a sandbox whatever its identity. See [`Sandbox::stop`].
    pub async fn stop(&self, sandbox_id: impl AsRef<str>) -> Result<Status> {
        let folder = self.manager.find(sandbox_id.as_ref(), None)?;
        let pending = folder.begin(AuditEntry::new("stop", None))?;
        pending.end(self.manager.stop(&folder).await)?;
        self.get(folder.id()).await
    }

    /// Kills what runs in a sandbox and removes its files. Its record and audit log stay until `gc`.
    /// Destroying it again succeeds.
    pub async fn destroy(&self, sandbox_id: impl AsRef<str>) -> Result<()> {
        self.manager.destroy(&self.manager.find(sandbox_id.as_ref(), None)?, None).await
    }

    /// Every snapshot, oldest first. One whose record cannot be read is left out, with a warning.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        self.manager.snapshots().await
    }

    /// Deletes a snapshot, by id or label. Sandboxes that were made from it are not affected: its
    /// space is freed when the last of them is destroyed.
    pub async fn delete_snapshot(&self, snapshot: impl AsRef<str>) -> Result<()> {
        self.manager.delete_snapshot(snapshot).await
    }

    /// Puts back what the last apply or pull in `folder`, or below it, replaced or deleted, and removes
    /// what it added. Called again, it undoes the one before. Each can be undone for a week. It fails with
    /// `conflict` if one of those files has been changed since.
    pub fn undo(&self, folder: impl AsRef<Path>) -> Undo<'_> {
        Undo { state: self.manager.state(), folder: folder.as_ref().into() }
    }

    /// The profiles that can be named.
    pub fn profiles(&self) -> Vec<ProfileEntry> {
        profile::list()
    }

    /// Reads and checks a profile, given its name or its path.
    pub fn profile(&self, reference: impl AsRef<Path>) -> Result<Profile> {
        self.manager.load_profile(Some(reference.as_ref()), Vec::new())
    }
}

impl Sandbox {
    /// Creates a sandbox, with the default [`Broker`].
    pub fn create() -> Create<'static> {
        Create::new(None)
    }

    /// A handle on an existing sandbox of the default [`Broker`]. See [`Broker::attach`].
    pub fn attach(sandbox_id: impl AsRef<str>, identity: Identity) -> Result<Self> {
        Broker::new()?.attach(sandbox_id, identity)
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("state_dir", &self.state_dir()).finish_non_exhaustive()
    }
}
