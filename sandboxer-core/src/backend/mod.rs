//! For those who add a kind of sandbox.
//!
//! A backend only provisions: it makes a place, starts the guest in it, and supplies a byte stream
//! to that guest. Identity, exec, files and bounds are the broker's and the guest's work, and the
//! same on every backend. Register one with [`BrokerBuilder::backend`](crate::BrokerBuilder::backend).
//!
//! The guest is the static program at [`Estate::guest_program`]. Start it, as PID 1 if you can, with
//! `serve --listen PATH` to serve a Unix socket, `serve --stdio` to serve its stdin and stdout, or
//! both flags. Commands run as the guest's user and inherit its environment.

mod archive;
mod compose;
mod container;
mod errand;
mod estate;
mod host;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod launcher;
mod remote;
mod restart;
mod site;
mod transport;
mod vm;

use std::path::PathBuf;
use std::sync::Arc;

pub use archive::{Archive, Saved, Shelf};
/// Implementations of [`Backend`] need this attribute.
pub use async_trait::async_trait;
pub(crate) use container::ImageScreen;
pub(crate) use errand::{Tool, find_program};
pub use estate::Estate;
pub(crate) use host::{SYSTEM_PATHS, unprivileged_id};
use jiff::Timestamp;
pub(crate) use launcher::{ask_guest_to_stop, guest_answers};
pub(crate) use restart::Restarting;
#[doc(hidden)]
pub use restart::{Restart, Staged, Tie};
pub(crate) use site::Cargo;
pub use site::Site;
pub use transport::Transport;

use crate::profile::Profile;
use crate::{Enforced, Error, ErrorCode, Reachability, Result, SandboxId};

/// The backends that every broker has.
pub(crate) fn built_in() -> Vec<Arc<dyn Backend>> {
    use {container::Container, host::Host};
    vec![
        Arc::new(Host::Namespace),
        Arc::new(Host::Bwrap),
        Arc::new(Container::Podman),
        Arc::new(Container::Docker),
        Arc::new(vm::Multipass),
        Arc::new(compose::Compose),
        Arc::new(vm::Packer),
        #[cfg(feature = "kubernetes")]
        Arc::new(kubernetes::Kubernetes),
        Arc::new(Host::Local),
    ]
}

/// A way to make sandboxes.
///
/// Any process may call any method on any sandbox, so what a backend has to remember belongs in
/// [`Provisioned::handle`] or in [`Site::dir`]. Any call may be cancelled by dropping its future.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// What profiles call it. Its settings are the profile's table of the same name.
    fn name(&self) -> &str;

    /// What it can do. The broker refuses a profile or a request that needs more.
    fn capabilities(&self) -> &[Capability];

    /// Checks the settings and the host, quickly and without making anything.
    async fn preflight(&self, profile: &Profile) -> Result<()>;

    /// Makes the sandbox, with an empty working directory and the network of [`Site::network`].
    ///
    /// Name or label all that you make by [`Site::id`]: after a failure or a crash in here,
    /// [`destroy`](Self::destroy) is called with no handle.
    async fn provision(&self, site: &Site) -> Result<Provisioned>;

    /// Where the provisioned sandbox is.
    fn reachability(&self, site: &Site) -> Reachability;

    /// Removes all that was made for the sandbox. Finding nothing is a success.
    async fn destroy(&self, site: &Site) -> Result<()>;

    /// A new connection to the guest. Needed for [`Capability::OwnerExec`].
    async fn connect(&self, _site: &Site) -> Result<Transport> {
        Err(unsupported(self.name(), "run commands"))
    }

    /// Whether the sandbox still runs. `list` calls this for each one, so it should be quick.
    async fn inspect(&self, _site: &Site) -> Condition {
        Condition::Running
    }

    /// Moves from the network of `setup` to that of [`Site::network`]. If that takes a new guest,
    /// the result has a transport to it. Needed for [`Capability::SetupNetwork`].
    async fn switch_network(&self, _site: &Site) -> Result<Provisioned> {
        Err(unsupported(self.name(), "change the network after setup"))
    }

    /// Starts a guest, for one connection, on the files of a sandbox that has ended. No command is
    /// run in it. Needed for [`Capability::Reopen`].
    async fn reopen(&self, _site: &Site) -> Result<Transport> {
        Err(unsupported(self.name(), "reach the files of a sandbox that has ended"))
    }

    /// The workspace, the home, `/tmp` and `/var/tmp`, if they are plain folders in [`Site::dir`]. A
    /// rollback then moves what it replaces, and does not copy it.
    #[doc(hidden)]
    fn host_folders(&self, _site: &Site) -> Option<[PathBuf; 4]> {
        None
    }

    /// Where it keeps snapshots of its own kind, if it has one. `workspace` snapshots need none.
    fn archive(&self) -> Option<&dyn Archive> {
        None
    }

    /// Takes a snapshot of its own kind. The workload stands still meanwhile.
    async fn snapshot(&self, _site: &Site, _shelf: &Shelf) -> Result<Saved> {
        Err(unsupported(self.name(), "take snapshots of its own"))
    }

    /// As [`provision`](Self::provision), but with the files of such a snapshot.
    async fn restore(&self, _site: &Site, _shelf: &Shelf) -> Result<Provisioned> {
        Err(unsupported(self.name(), "restore snapshots of its own"))
    }

    /// How it rolls a running sandbox back to such a snapshot.
    #[doc(hidden)]
    fn restart(&self) -> Result<&dyn Restart> {
        Err(unsupported(self.name(), "roll back to snapshots of its own kind")
            .with_hint("create a new sandbox from the snapshot"))
    }

    /// For `gc`: removes what carries the estate's mark and the id of a sandbox that it does not
    /// hold, and says how that went for each. An engine that cannot be reached has nothing to remove.
    async fn sweep(&self, _estate: &Estate, _dry_run: bool) -> Vec<(SandboxId, Result<()>)> {
        Vec::new()
    }

    /// For `doctor`, which creates no sandbox on a backend with [`Capability::Images`], since that
    /// may mean a download: checks as much as can be without one, and leaves nothing behind.
    async fn examine(&self, _estate: &Estate, _profile: &Profile) -> Result<()> {
        Ok(())
    }
}

pub(crate) fn unsupported(backend: &str, what: &str) -> Error {
    Error::new(ErrorCode::Unsupported, format!("the {backend} backend cannot {what}"))
}

crate::words! {
    /// Something that a [`Backend`] can do.
    Capability {
        /// It keeps the workload from the host. Without this, a caller has to consent.
        Isolation = "isolation",
        /// It supplies a connection to a guest.
        OwnerExec = "owner_exec",
        /// It shows the host's system and the profile's `read_only` paths.
        HostPaths = "host_paths",
        /// It takes `workspace.mode = "bind"`.
        BindWorkspace = "bind_workspace",
        /// It takes `workspace.mode = "layered"`, over [`Site::lower_layer`].
        Layers = "layers",
        /// It takes `image`.
        Images = "images",
        /// It takes `user`. Its guest is root, and it sets [`Provisioned::image_user`].
        Accounts = "accounts",
        /// It takes `[limits]`. The broker refuses a sandbox whose [`Enforced::limits`] fall short.
        Limits = "limits",
        /// It can enforce `network.mode = "none"`.
        NoNetwork = "no_network",
        /// It takes `network.mode = "allowlist"`, as it takes `none`, and `network.host_ports`. For
        /// these, its guest must be reachable through the socket `guest.sock` in [`Site::dir`].
        Gateway = "gateway",
        /// It takes a `network.setup_mode` that differs from `network.mode`.
        SetupNetwork = "setup_network",
        /// The files of a sandbox that has ended can still be read.
        Reopen = "reopen",
        /// The workload's home and temporary folders are the sandbox's own, so that a `filesystem` snapshot
        /// may hold them and a rollback replace them.
        PrivateFolders = "private_folders",
/// A snapshot of its own kind restarts the machine. It leaves a new guest, for the broker to claim.
        ColdSnapshots = "cold_snapshots",
    }
}

/// What [`Backend::provision`] made.
#[non_exhaustive]
pub struct Provisioned {
    /// The working directory, inside.
    pub workdir: PathBuf,
    /// What really holds.
    pub enforced: Enforced,
    /// Stored, and given back as [`Site::handle`].
    pub handle: serde_json::Value,
    /// The first connection, if starting the guest gave one. Otherwise the broker connects.
    pub transport: Option<Transport>,
    /// The working directory as a folder of this host, if it is one. The broker then copies the
    /// source straight into it, for its owner, and not through the guest.
    pub host_workspace: Option<PathBuf>,
    /// With [`Capability::Accounts`]: the workload's account if the profile names none.
    pub image_user: Option<String>,
    /// Whether its loopback is this host's own.
    pub shares_loopback: bool,
    /// What the caller should know.
    pub warnings: Vec<String>,
}

impl Provisioned {
    /// With all else empty.
    pub fn new(workdir: impl Into<PathBuf>, enforced: Enforced) -> Self {
        Self {
            workdir: workdir.into(),
            enforced,
            handle: serde_json::Value::Null,
            transport: None,
            host_workspace: None,
            image_user: None,
            shares_loopback: false,
            warnings: Vec::new(),
        }
    }
}

/// What [`Backend::inspect`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Condition {
    /// It runs, or nothing says otherwise.
    Running,
    /// It has ended for good.
    #[non_exhaustive]
    Ended {
        /// One word, such as `expired`, `creator_exited` or `host_restarted`.
        reason: String,
        /// When, if that is known.
        at: Option<Timestamp>,
    },
}

impl Condition {
    /// See [`Condition::Ended`].
    pub fn ended(reason: impl Into<String>, at: Option<Timestamp>) -> Self {
        Self::Ended { reason: reason.into(), at }
    }
}
