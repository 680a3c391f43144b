//! The backends whose guest is a process of this machine: `namespace`, `bwrap` and `local`.
//!
//! They differ only in what stands between the launcher and the guest.

mod diagnosis;
mod guest;
mod layout;
mod storage;
mod system;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
pub(crate) use guest::{ask_guest_to_stop, guest_answers};
use sandboxer_guest::launch::{Isolation, Launch};
use serde::Deserialize;
use storage::Storage;
pub(crate) use system::SYSTEM_PATHS;

use super::{Backend, Capability, Condition, Provisioned, Site, Transport};
use crate::profile::{NetworkMode, Profile};
use crate::state::ProcessStamp;
use crate::{Enforced, Error, ErrorCode, Reachability, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Host {
    Namespace,
    Bwrap,
    Local,
}

/// What a guest is started for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Work,
    /// Reading the files of a sandbox that has ended.
    Salvage,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoSettings {}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BwrapSettings {
    program: Option<PathBuf>,
}

impl Host {
    pub const ALL: [Self; 3] = [Self::Namespace, Self::Bwrap, Self::Local];

    async fn start(self, site: &Site, purpose: Purpose) -> Result<Provisioned> {
        let (storage, program) = (Storage::of(site), site.state.guest()?);
        let mut warnings = Vec::new();
        let mut layout = || layout::build(site, &program, purpose, &mut warnings);
        let isolation = match self {
            Self::Namespace => Isolation::Namespace(layout()?),
            Self::Bwrap => {
                Isolation::Bwrap { program: bwrap(site.profile())?.into(), layout: layout()? }
            }
            Self::Local => Isolation::None,
        };
        let (workdir, env, enforced) = match self {
            Self::Local => {
                let env = [("HOME", storage.home), ("TMPDIR", storage.tmp)];
                (storage.workspace.clone(), env.map(variable).into(), Enforced::default())
            }
            _ => {
                let env =
                    [("HOME", layout::HOME), ("USER", system::USER), ("LOGNAME", system::USER)];
                (layout::WORKDIR.into(), env.map(variable).into(), confined(site.network()))
            }
        };
        let dir = (purpose == Purpose::Work).then(|| site.dir().into());
        let launch = Launch { isolation, env, creator: std::process::id(), dir };
        let launched = guest::launch(&program, &launch).await;
        let (stamp, transport) =
            launched.map_err(|error| diagnosis::explain(self, &program, error))?;

        Ok(Provisioned {
            handle: serde_json::json!(stamp),
            transport: Some(transport),
            host_workspace: Some(storage.workspace),
            warnings,
            ..Provisioned::new(workdir, enforced)
        })
    }

    async fn stop(self, site: &Site) -> Result<()> {
        // Killing a PID 1 ends its namespace. Any other guest has to kill its descendants itself.
        guest::stop(site, self != Self::Local).await
    }
}

#[async_trait]
impl Backend for Host {
    fn name(&self) -> &str {
        match self {
            Self::Namespace => "namespace",
            Self::Bwrap => "bwrap",
            Self::Local => "local",
        }
    }

    fn capabilities(&self) -> &[Capability] {
        use Capability::*;
        match self {
            Self::Local => &[OwnerExec, BindWorkspace, Reopen],
            _ => &[Isolation, OwnerExec, HostPaths, BindWorkspace, NoNetwork, SetupNetwork, Reopen],
        }
    }

    async fn preflight(&self, profile: &Profile) -> Result<()> {
        match self {
            Self::Bwrap => bwrap(profile).map(drop),
            _ => profile.settings(self.name()).map(|NoSettings {}| ()),
        }?;
        profile.read_only.iter().try_for_each(|path| layout::check_read_only(profile, path))
    }

    async fn provision(&self, site: &Site) -> Result<Provisioned> {
        let owner = if *self == Self::Local { None } else { system::unprivileged_id()? };
        Storage::of(site).create(owner)?;
        self.start(site, Purpose::Work).await
    }

    fn reachability(&self, site: &Site) -> Reachability {
        Reachability {
            pid: site.handle::<ProcessStamp>().map(|guest| guest.pid),
            workspace_dir: Some(Storage::of(site).workspace),
            ..Reachability::default()
        }
    }

    async fn destroy(&self, site: &Site) -> Result<()> {
        self.stop(site).await?;
        Storage::of(site).remove().await
    }

    async fn connect(&self, site: &Site) -> Result<Transport> {
        guest::connect(site.dir()).await
    }

    async fn inspect(&self, site: &Site) -> Condition {
        guest::inspect(site)
    }

    /// A process cannot be moved to another network namespace, so a new guest takes over the files.
    async fn switch_network(&self, site: &Site) -> Result<Provisioned> {
        self.stop(site).await?;
        self.start(site, Purpose::Work).await
    }

    async fn reopen(&self, site: &Site) -> Result<Transport> {
        let transport = self.start(site, Purpose::Salvage).await?.transport;
        transport.ok_or_else(|| Error::new(ErrorCode::Internal, "the guest has no connection"))
    }
}

fn variable((name, value): (&str, impl Into<OsString>)) -> (String, OsString) {
    (name.into(), value.into())
}

fn confined(network: NetworkMode) -> Enforced {
    Enforced {
        isolation: "namespace".into(),
        network,
        seccomp: true,
        guest_protected: true,
        ..Enforced::default()
    }
}

fn bwrap(profile: &Profile) -> Result<PathBuf> {
    let unavailable = |message: String| Error::new(ErrorCode::BackendUnavailable, message);
    if let Some(program) = profile.settings::<BwrapSettings>("bwrap")?.program {
        return match program.is_absolute() && program.is_file() {
            true => Ok(program),
            false => Err(unavailable(format!("there is no bubblewrap at {program:?}"))
                .with_hint("set bwrap.program to its absolute path")),
        };
    }
    // A relative entry of PATH could name the very repo that is not trusted.
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let is_program = |path: &Path| {
        path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
    };
    let mut candidates = std::env::split_paths(&path).map(|dir| dir.join("bwrap"));
    candidates.find(|path| path.is_absolute() && is_program(path)).ok_or_else(|| {
        unavailable("bubblewrap is not installed: there is no `bwrap` on PATH".into()).with_hint(
            "install the `bubblewrap` package, or use the namespace backend, which needs nothing",
        )
    })
}
