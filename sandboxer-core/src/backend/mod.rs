//! For those who add a kind of sandbox.
//!
//! A backend makes a sandbox's storage, starts the guest on it, and supplies a byte stream to that
//! guest. Identity, exec, files and bounds are the broker's and the guest's work, and the same on every
//! backend. Register one with [`BrokerBuilder::backend`](crate::BrokerBuilder::backend).
//!
//! ```text
//! plan ─> create ─> start ─> stop ─> remove
//!                     ^───────┘
//! ```
//!
//! The guest is the static program at [`StateDir::guest_program`]. Start it, as PID 1 if you can, with
//! `serve --listen PATH` to serve a Unix socket, `serve --stdio` to serve its stdin and stdout, or
//! both flags. Commands run as the guest's user and inherit its environment.

pub(crate) mod builder;
mod context;
pub(crate) mod kit;
mod layered;
mod results;
mod snapshots;

use std::path::PathBuf;

/// Implementations of [`Backend`] need this attribute.
pub use async_trait::async_trait;
pub(crate) use context::PendingCopy;
pub use context::SandboxContext;
pub(crate) use layered::Layered;
pub use results::{Condition, Created, Started, Swept};
pub use snapshots::{Saved, Snapshots};

pub use crate::connection::Transport;
pub use crate::model::{Capability, Ids};
use crate::profile::Profile;
pub use crate::snapshot::SnapshotStorage;
pub use crate::state::{ImageCommand, Plan, StateDir};
use crate::{Reachability, Result};

/// A way to make sandboxes.
///
/// Any process may call any method on any sandbox, so what a backend has to remember belongs in its
/// [handle](SandboxContext::handle) or in [`SandboxContext::dir`]. Any call may be cancelled by dropping
/// its future.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// What profiles call it. Its settings are the profile's table of the same name.
    fn name(&self) -> &str;

    /// What it can do. The broker refuses a profile or a request that needs more.
    fn capabilities(&self) -> &[Capability];

    /// Checks the settings and the host, and decides what the sandbox will be. It makes nothing.
    async fn plan(&self, profile: &Profile) -> Result<Plan>;

    /// Makes the sandbox's storage: an empty workspace, or the files of [`SandboxContext::snapshot`].
    ///
    /// Name or label all that you make by [`SandboxContext::id`]: after a failure or a crash in here,
    /// [`remove`](Self::remove) is called with no handle.
    async fn create(&self, context: &SandboxContext) -> Result<Created>;

    /// Starts a guest on that storage. If an earlier guest still runs, the new one replaces it.
    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started>;

    /// Ends every process of the sandbox, and keeps its storage. Finding none is a success.
    async fn stop(&self, context: &SandboxContext) -> Result<()>;

    /// Ends whatever still runs, and removes all that was made. Finding nothing is a success.
    async fn remove(&self, context: &SandboxContext) -> Result<()>;

    /// Where a sandbox that has been started is. By default, the engine is this backend and the name
    /// is the sandbox's id.
    fn reachability(&self, context: &SandboxContext) -> Reachability {
        Reachability {
            engine: Some(self.name().into()),
            name: Some(context.id().to_string()),
            ..Reachability::default()
        }
    }

    /// A new connection to the guest. By default it leads to `guest.sock` in [`SandboxContext::dir`].
    async fn connect(&self, context: &SandboxContext) -> Result<Transport> {
        kit::launcher::connect(context.dir()).await
    }

    /// Whether the sandbox still runs. `list` calls this for each one, so it should be quick.
    ///
    /// The default watches the process that a built-in backend's handle names. With any other handle
    /// it says [`Condition::Running`].
    async fn inspect(&self, context: &SandboxContext) -> Condition {
        kit::launcher::inspect(context)
    }

    /// The workspace, the home, `/tmp` and `/var/tmp`, if they are plain folders in
    /// [`SandboxContext::dir`]. A rollback then moves what it replaces, and does not copy it.
    #[doc(hidden)]
    fn host_folders(&self, _context: &SandboxContext) -> Option<[PathBuf; 4]> {
        None
    }

    /// The form that it takes for a profile with an `image`, if that is another.
    #[doc(hidden)]
    fn with_image(&self) -> Option<&dyn Backend> {
        None
    }

    /// What it can do because a sandbox's files are layers in the state directory.
    #[doc(hidden)]
    fn layered(&self) -> Option<&dyn Layered> {
        None
    }

    /// What builds its images, if that is an engine.
    #[doc(hidden)]
    fn image_builder(&self) -> Option<&dyn builder::ImageBuilder> {
        None
    }

    /// Its own kind of snapshot, if it has one. `workspace` and `filesystem` snapshots need none.
    fn snapshots(&self) -> Option<&dyn Snapshots> {
        None
    }

    /// For `gc`: finds what carries [`StateDir::label`] but has no record, and removes it unless this is
    /// a dry run.
    async fn sweep(&self, _state: &StateDir, _dry_run: bool) -> Swept {
        Swept::default()
    }

    /// For `doctor`, which creates no sandbox on a backend with [`Capability::Images`], since that
    /// may mean a download: checks as much as can be without one, and leaves nothing behind.
    async fn examine(&self, _state: &StateDir, _profile: &Profile) -> Result<()> {
        Ok(())
    }
}

/// What a guest is started for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Running the workload, with the network of [`SandboxContext::network`].
    Work,
    /// Reading the files of a sandbox that has ended. The guest runs no command, and ends with its one
    /// connection, [`Started::transport`]. Only a backend with [`Capability::Reopen`] is asked for this.
    ReadFiles,
}
