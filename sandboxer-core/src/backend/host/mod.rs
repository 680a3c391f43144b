//! The backends whose guest is a process of this machine: `namespace`, `bwrap` and `local`.
//!
//! They differ only in what stands between the launcher and the guest.

mod cgroups;
mod diagnosis;
mod layout;
mod read_only;
mod storage;
mod system;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use sandboxer_guest::launch::{Access, Content, Isolation, Launch, Mount};
use serde::Deserialize;
use storage::Storage;
pub(crate) use system::{SYSTEM_PATHS, unprivileged_id};

use super::errand::find_program;
use super::{Backend, Capability, Condition, Provisioned, Site, Transport, launcher};
use crate::profile::{Limits, NetworkMode, Profile, default_pids};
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
    async fn start(self, site: &Site, purpose: Purpose) -> Result<Provisioned> {
        let (storage, program) = (Storage::of(site), site.state.guest()?);
        let mut warnings = Vec::new();
        let mut layout = || layout::build(site, &program, purpose, &mut warnings);
        let isolation = match self {
            Self::Namespace => Isolation::Namespace(layout()?),
            Self::Bwrap => {
                let bubblewrap = bwrap(site.profile())?;
                let mut layout = layout()?;
                if storage.shm.is_none() && !can_size_tmpfs(&bubblewrap) {
                    let folder = storage.shm_on_disk(layout.host_id)?;
                    let content = Content::Host(folder.into(), Access::Write);
                    layout.mounts.insert(0, Mount { target: "/dev/shm".into(), content });
                }
                Isolation::Bwrap { program: bubblewrap.into(), layout }
            }
            Self::Local => Isolation::None,
        };
        let (workdir, env, mut enforced) = match self {
            Self::Local => {
                let env = [("HOME", &storage.home), ("TMPDIR", &storage.tmp)];
                (storage.workspace.clone(), env.map(variable).into(), Enforced::default())
            }
            _ => {
                let env =
                    [("HOME", layout::HOME), ("USER", system::USER), ("LOGNAME", system::USER)];
                (layout::WORKDIR.into(), env.map(variable).into(), confined(site.network()))
            }
        };
        let dir = (purpose == Purpose::Work).then(|| site.dir().into());
        let limits = site.profile().limits.clone();
        let limits = if purpose == Purpose::Work { limits } else { Limits::default() };
        let (command, cgroups) = cgroups::prepare(site, &limits, &program)?;
        let is_capped = self != Self::Local && purpose == Purpose::Work;
        let launch = Launch {
            isolation,
            env,
            creator: std::process::id(),
            dir,
            cgroups,
            limits_memory: limits.memory.is_some(),
            max_processes: (is_capped && limits.pids.is_none()).then(default_pids),
            shm_size: is_capped.then(|| limits.shm_or_default()),
        };
        let launched = launcher::launch(command, &launch).await;
        let (stamp, transport) = launched
            .map_err(|error| diagnosis::explain(self, &program, cgroups::explain(error)))?;
        if is_capped {
            let mut found = cgroups::read_back(&limits, stamp.pid)?;
            let survey = launcher::survey(site).await?;
            found.pids = found.pids.into_iter().chain(survey.max_processes).min();
            enforced.limits = limits.as_found(found, storage.disk_size());
            // On a state directory in memory, a folder of it looks like a tmpfs of its own.
            enforced.limits.shm = survey.shm.filter(|_| !storage.has_shm());
            enforced.guest_protected = survey.is_protected;
            if !survey.is_protected {
                warnings.push(
                    "the workload can kill or trace the guest, which is not its PID 1 or is open to \
                     tracing; use the namespace backend, or a bubblewrap that is run as it is"
                        .into(),
                );
            }
        }

        Ok(Provisioned {
            handle: serde_json::json!(stamp),
            transport: Some(transport),
            host_workspace: Some(storage.workspace),
            shares_loopback: enforced.network == NetworkMode::Open,
            warnings,
            ..Provisioned::new(workdir, enforced)
        })
    }

    async fn stop(self, site: &Site) -> Result<()> {
        // Killing a PID 1 ends its namespace. Any other guest has to kill its descendants itself.
        launcher::stop(site, self != Self::Local).await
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
            Self::Local => &[OwnerExec, BindWorkspace, Gateway, Reopen, PrivateFolders],
            _ => &[
                Isolation,
                OwnerExec,
                HostPaths,
                BindWorkspace,
                Layers,
                Limits,
                NoNetwork,
                Gateway,
                SetupNetwork,
                Reopen,
                PrivateFolders,
            ],
        }
    }

    async fn preflight(&self, profile: &Profile) -> Result<()> {
        match self {
            Self::Bwrap => bwrap(profile).map(drop),
            _ => profile.settings(self.name()).map(|NoSettings {}| ()),
        }?;
        if profile.limits.disk.is_some() {
            return Err(super::unsupported(self.name(), "enforce limits.disk").with_hint(
                "keep the state directory on a filesystem of the size that you can spare, \
                 or use podman or docker on XFS with project quotas",
            ));
        }
        profile.read_only.iter().try_for_each(|path| read_only::check(profile, path))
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
        cgroups::remove(site).await?;
        Storage::of(site).remove().await
    }

    fn host_folders(&self, site: &Site) -> Option<[PathBuf; 4]> {
        let Storage { workspace, is_bound, home, tmp, var_tmp, .. } = Storage::of(site);
        // The upper folder of an overlay must not be changed while that is mounted.
        (!is_bound && site.lower_layer().is_none()).then_some([workspace, home, tmp, var_tmp])
    }

    async fn connect(&self, site: &Site) -> Result<Transport> {
        launcher::connect(site.dir()).await
    }

    async fn inspect(&self, site: &Site) -> Condition {
        launcher::inspect(site)
    }

    /// A process cannot be moved to another network namespace, so a new guest takes over the files.
    async fn switch_network(&self, site: &Site) -> Result<Provisioned> {
        self.stop(site).await?;
        self.start(site, Purpose::Work).await
    }

    async fn reopen(&self, site: &Site) -> Result<Transport> {
        let reading = Storage::of(site).hold().await?;
        let transport =
            self.start(site, Purpose::Salvage).await?.transport.map(|it| it.holding(reading));
        transport.ok_or_else(|| Error::new(ErrorCode::Internal, "the guest has no connection"))
    }
}

fn variable((name, value): (&str, impl Into<OsString>)) -> (String, OsString) {
    (name.into(), value.into())
}

fn confined(network: NetworkMode) -> Enforced {
    Enforced { isolation: "namespace".into(), network, seccomp: true, ..Enforced::default() }
}

/// Whether it has `--size`. Asking it would cost a process at each create.
fn can_size_tmpfs(bubblewrap: &Path) -> bool {
    let program = std::fs::read(bubblewrap).unwrap_or_default();
    let mut strings = program.split(|byte| *byte == 0);
    strings.any(|string| string.ends_with(b"--size"))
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
    find_program("bwrap").ok_or_else(|| {
        unavailable("bubblewrap is not installed: there is no `bwrap` on PATH".into()).with_hint(
            "`sandboxer install bwrap`, or use the namespace backend, which needs nothing",
        )
    })
}
