//! One engine's command line.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::Path;
use std::time::Duration;

use rustix::fs::MemfdFlags;
use sandboxer_guest::error::Context;
use sandboxer_guest::plan::CONTAINER_GUEST;

use super::address::Address;
use super::{diagnosis, proxies};
use crate::backend::SandboxContext;
use crate::backends::container::Container;
use crate::backends::container::plan::program;
use crate::host::Tool;
use crate::profile::{Profile, REMOTE_PIDS, default_pids};
use crate::snapshot::SnapshotStorage;
use crate::state::{Lock, StateDir, remove_tree};
use crate::{Error, ErrorCode, Result};

/// In the folder of a sandbox or a snapshot, for as long as the engine may hold anything of it.
const ADDRESS: &str = "engine.json";

/// In a snapshot's folder, once the engine has been asked to make something for it.
const ASKED: &str = "engine.asked";

/// The time limit of a command that moves a whole image.
pub const LONG: Duration = Duration::from_secs(3600);

pub struct Engine {
    pub kind: Container,
    pub tool: Tool,
    address: Address,
}

impl Engine {
    /// The engine that this process's environment chooses.
    pub fn new(kind: Container, state: &StateDir, profile: &Profile) -> Result<Self> {
        Self::at(kind, state, Address::chosen(kind, profile)?)
    }

    /// The engine that a sandbox was made in. `None` if nothing was made.
    pub fn of(kind: Container, context: &SandboxContext) -> Result<Option<Self>> {
        Self::noted(kind, context.state_dir(), context.dir(), context.profile())
    }

    /// The engine that has a snapshot's image.
    pub fn holding(kind: Container, storage: &SnapshotStorage) -> Result<Self> {
        let state = storage.state_dir();
        let profile = Profile::default();
        Self::noted(kind, state, &storage.path(), &profile)?
            .map_or_else(|| Self::new(kind, state, &profile), Ok)
    }

    /// Leaves its address in `dir`.
    pub fn note(&self, dir: &Path) -> Result<()> {
        let path = dir.join(ADDRESS);
        Ok(fs::write(&path, serde_json::json!(self.address).to_string())
            .and_then(|()| [&path, dir].into_iter().try_for_each(crate::state::sync))
            .context(|| format!("cannot write {path:?}"))?)
    }

    fn noted(
        kind: Container,
        state: &StateDir,
        dir: &Path,
        profile: &Profile,
    ) -> Result<Option<Self>> {
        let path = dir.join(ADDRESS);
        let json = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json.context(|| format!("cannot read {path:?}"))?,
        };
        match serde_json::from_slice::<Address>(&json) {
            Ok(address) if address.program.is_file() => Self::at(kind, state, address),
            Ok(address) => {
                Self::at(kind, state, Address { program: program(kind, profile)?, ..address })
            }
            Err(_) => Self::new(kind, state, profile),
        }
        .map(Some)
    }

    pub fn required(kind: Container, context: &SandboxContext) -> Result<Self> {
        Self::of(kind, context)?.ok_or_else(|| {
            Error::new(ErrorCode::NotReady, format!("{} has no container", context.id()))
        })
    }

    fn at(kind: Container, state: &StateDir, address: Address) -> Result<Self> {
        let inherited = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
            .filter(|(name, _)| !address.variables.contains_key(name))
            // These are for this process, as a systemd service. Podman would pass them inside.
            .filter(|(name, _)| name != "NOTIFY_SOCKET" && !name.starts_with("LISTEN_"));
        let fixed = address
            .variables
            .iter()
            .filter_map(|(name, value)| Some((name.clone(), value.as_ref()?.into())));
        let env = inherited.chain(fixed).collect();
        Ok(Self {
            kind,
            tool: Tool { guest: state.guest()?, program: address.program.clone(), env },
            address,
        })
    }

    /// Whether it is a Podman on this machine. A remote one lacks some flags.
    pub fn is_local_podman(&self) -> bool {
        let is_set = |name| self.address.variables.get(name).is_some_and(Option::is_some);
        self.kind == Container::Podman
            && !is_set("CONTAINER_HOST")
            && !is_set("CONTAINER_CONNECTION")
            && !self.address.program.ends_with("podman-remote")
    }

    /// Whether it is a Podman that is not known to run as root.
    pub fn may_be_rootless_podman(&self) -> bool {
        self.kind == Container::Podman
            && !(self.is_local_podman() && rustix::process::geteuid().is_root())
    }

    /// The cap on processes of a sandbox whose profile names none.
    pub fn default_pids(&self) -> u32 {
        let variable = |name| self.address.variables.get(name).and_then(Option::as_deref);
        let is_local = match (self.kind, variable("DOCKER_HOST")) {
            (Container::Podman, _) => self.is_local_podman(),
            (Container::Docker, Some(host)) => host.starts_with("unix://"),
            (Container::Docker, None) => variable("DOCKER_CONTEXT") == Some("default"),
        };
        if is_local { default_pids() } else { REMOTE_PIDS }
    }

    /// Copies the guest in as an archive, which replaces a link at its path. A plain copy would follow it.
    pub async fn copy_guest(&self, state: &StateDir, container: &str) -> Result<()> {
        let root = format!("{container}:/");
        // It spares Podman a look at the container's accounts, and Docker does not by default.
        let copied = self
            .tool
            .subprocess(["cp", "--archive=false", "-", &root])
            .stdin(guest_archive(state)?)
            .run()
            .await;
        copied.map(drop).map_err(|error| diagnosis::explain(self.kind, "cp", error))
    }

    /// The stdout of a short command.
    pub async fn run(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        let args: Vec<_> = args.into_iter().map(|arg| arg.as_ref().to_owned()).collect();
        let ran = self.tool.subprocess(&args).run().await;
        ran.map_err(|error| diagnosis::explain(self.kind, &args[0].to_string_lossy(), error))
    }

    /// Runs a command that makes something. It keeps the sandbox's [`turn`] until it ends, even if
    /// this process does so first, so that no destroy can come before it and miss what it makes.
    pub async fn make(
        &self,
        context: &SandboxContext,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
        limit: Duration,
    ) -> Result<String> {
        self.run_locked(turn(context).await?, args, limit).await
    }

    /// As [`make`](Self::make), for a snapshot: its storage is not collected before the command ends.
    pub async fn make_for(
        &self,
        storage: &SnapshotStorage,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<String> {
        let dir = storage.path();
        let lock = File::create(dir.join(ASKED)).and_then(|_| {
            Lock::try_shared(File::open(&dir)?)?.ok_or(io::ErrorKind::WouldBlock.into())
        });
        self.run_locked(lock.context(|| format!("cannot write in {dir:?}"))?, args, LONG).await
    }

    pub fn has_made_for(storage: &SnapshotStorage) -> bool {
        storage.path().join(ASKED).exists()
    }

    async fn run_locked(
        &self,
        lock: Lock,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
        limit: Duration,
    ) -> Result<String> {
        let args: Vec<_> = args.into_iter().map(|arg| arg.as_ref().to_owned()).collect();
        let made = self.tool.subprocess(&args).limit(limit).stdin(lock.into_file()).run().await;
        made.map_err(|error| diagnosis::explain(self.kind, &args[0].to_string_lossy(), error))
    }

    /// As [`make`](Self::make), for the command that creates a container.
    pub async fn create(&self, context: &SandboxContext, args: &[String]) -> Result<()> {
        let turn = turn(context).await?;
        let client = match self.kind {
            Container::Docker => proxies::client_without(&self.tool, context.dir(), false)?,
            Container::Podman => None,
        };
        let subprocess = client.as_ref().unwrap_or(&self.tool).subprocess(args);
        let made = subprocess.limit(LONG / 12).stdin(turn.into_file()).run().await;
        let tidied = proxies::remove_folder(context);
        made.map_err(|error| diagnosis::explain(self.kind, "create", error))?;
        tidied
    }

    /// As [`create`](Self::create), for a sandbox that has nothing in the engine yet.
    pub async fn create_first(&self, context: &SandboxContext, args: &[String]) -> Result<()> {
        self.note(context.dir())?;
        match self.create(context, args).await {
            // An engine that cannot be reached could not be asked to undo this either.
            Err(error) if error.code() == ErrorCode::BackendUnavailable => {
                forget(context).and(Err(error))
            }
            made => made,
        }
    }

    /// Commits a container. `run` runs the command under the right lock.
    pub async fn commit<F: Future<Output = Result<String>>>(
        &self,
        args: &[&str],
        run: impl Fn(Vec<String>) -> F,
    ) -> Result<()> {
        let with = |verb: &[&str]| verb.iter().chain(args).map(ToString::to_string).collect();
        match run(with(&["commit"])).await {
            // Podman cannot add to an image whose history leaves out a layer, but can flatten it.
            Err(error) if error.message().contains("non-empty layers") => {
                run(with(&["commit", "--squash"])).await
            }
            // Docker 30 has only `--no-pause`, which came in 29.
            Err(error) if error.message().contains("unknown flag: --pause") => {
                let renamed =
                    |arg: String| if arg == "--pause=false" { "--no-pause".into() } else { arg };
                let args: Vec<_> = with(&["commit"]);
                run(args.into_iter().map(renamed).collect()).await
            }
            committed => committed,
        }
        .map(drop)
    }

    /// Runs a command that removes something. Its being gone already is a success.
    pub async fn remove<const N: usize>(&self, args: [&str; N]) -> Result<()> {
        let mut tries = 0..100;
        loop {
            match self.run(args).await {
                Err(error) if diagnosis::is_missing(&error) => return Ok(()),
                Err(error) if diagnosis::lost_a_race(&error) && tries.next().is_some() => {}
                removed => return removed.map(drop),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

/// A tar of the guest alone, at its path inside.
pub fn guest_archive(state: &StateDir) -> Result<File> {
    let guest = state.guest_program()?;
    let build = || {
        let mut archive =
            tar::Builder::new(File::from(rustix::fs::memfd_create(c"guest", MemfdFlags::CLOEXEC)?));
        archive.mode(tar::HeaderMode::Deterministic);
        archive.append_path_with_name(&guest, CONTAINER_GUEST.trim_start_matches('/'))?;
        let mut file = archive.into_inner()?;
        file.rewind()?;
        io::Result::Ok(file)
    };
    Ok(build().context(|| format!("cannot read the guest {guest:?}"))?)
}

/// Takes the lock for making, restarting or removing what the engine holds of a sandbox.
pub async fn turn(context: &SandboxContext) -> Result<Lock> {
    Lock::on_path(&context.dir().join(ADDRESS)).await
}

/// Removes the notes about the engine, once it holds nothing of the sandbox.
pub fn forget(context: &SandboxContext) -> Result<()> {
    proxies::remove_folder(context)?;
    remove_tree(&context.dir().join(ADDRESS))
}
