//! What `namespace` and `bwrap` share. They differ in the program that builds the layout.

use std::ffi::OsString;
use std::path::PathBuf;

use sandboxer_guest::plan::launch::{
    Confinement, Isolation, Launch, Layout, USUAL_PATH, can_scope_abstract_sockets,
};

use super::{Storage, cgroups, layout, own_paths, read_only, system};
use crate::backend::kit::launcher::{self, Launched};
use crate::backend::{Capability, Created, Plan, Purpose, SandboxContext, Started};
use crate::host::unprivileged_id;
use crate::model::unsupported;
use crate::profile::{Limits, NetworkMode, Profile, default_pids};
use crate::state::ProcessStamp;
use crate::{Enforced, Result};

pub const CAPABILITIES: &[Capability] = {
    use Capability::*;
    &[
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
        Resume,
        PrivateFolders,
        WorkspaceDir,
    ]
};

const UNPROTECTED: &str = "the workload can kill or trace the guest, which is not its PID 1 or is open to \
    tracing; use the namespace backend, or a bubblewrap that is run as it is";

pub fn plan(backend: &str, profile: &Profile) -> Result<Plan> {
    if profile.limits.disk.is_some() {
        return Err(unsupported(backend, "enforce limits.disk").with_hint(
            "keep the state directory on a filesystem of the size that you can spare, \
             or use podman or docker on XFS with project quotas",
        ));
    }
    for path in &profile.read_only {
        read_only::check(profile, path)?;
    }
    if let (Some(dir), None) = (&profile.workspace.dir, &profile.image) {
        layout::check_workdir(profile, dir)?;
    }
    Ok(Plan { tools: layout::tools::plan(profile)?, ..Plan::default() })
}

pub fn create(context: &SandboxContext) -> Result<Created> {
    super::create(context, unprivileged_id()?)
}

/// Starts a guest in the sandbox's layout. `isolate` says what is to build that.
pub async fn start(
    backend: &str,
    context: &SandboxContext,
    purpose: Purpose,
    isolate: impl FnOnce(Layout) -> Result<Isolation>,
) -> Result<Started> {
    if purpose == Purpose::Work && launcher::has_started(context) {
        launcher::kill(context).await?;
    }
    let mut launch = super::launch_of(&[
        ("HOME", &own_paths::HOME),
        ("USER", &system::USER),
        ("LOGNAME", &system::USER),
    ]);
    launch.env.extend(variables(context.plan()));
    let mut warnings = Vec::new();
    let guest = context.state_dir().guest()?;
    let isolate = || isolate(layout::build(context, &guest, purpose, &mut warnings)?);
    let mut started = start_confined(backend, context, purpose, launch, isolate).await?;
    started.warnings.splice(..0, warnings);
    Ok(started)
}

/// Those of its toolchains.
fn variables(plan: &Plan) -> Vec<(String, OsString)> {
    let mut variables: Vec<_> =
        plan.tools.env.iter().map(|(name, value)| (name.clone(), value.into())).collect();
    let on_nixos = Some(PathBuf::from(system::NIXOS_PROGRAMS)).filter(|it| it.is_dir());
    let folders = plan.tools.path.iter().map(|folder| plan.workdir.join(folder)).chain(on_nixos);
    let mut path: Vec<_> = folders.map(PathBuf::into_os_string).collect();
    if !path.is_empty() {
        path.push(USUAL_PATH.into());
        variables.push(("PATH".into(), path.join(":".as_ref())));
    }
    variables
}

/// Starts a guest that isolates itself, and finds out what holds there.
pub async fn start_confined(
    backend: &str,
    context: &SandboxContext,
    purpose: Purpose,
    mut launch: Launch,
    isolate: impl FnOnce() -> Result<Isolation>,
) -> Result<Started> {
    if purpose == Purpose::ReadFiles {
        return Ok(super::start(backend, context, purpose, launch, isolate)
            .await?
            .transport
            .into());
    }

    let limits = &context.profile().limits;
    launch.max_processes = Some(limits.pids.unwrap_or_else(default_pids));
    launch.shm_size = Some(limits.shm_or_default());
    let Launched { process: guest, transport, confinement } =
        super::start(backend, context, purpose, launch, isolate).await?;
    let enforced = enforced(context, &guest, &confinement)?;
    let mut warnings = Vec::new();
    if context.network() == NetworkMode::Open && !can_scope_abstract_sockets() {
        warnings.push(
            "with an open network, the workload can reach this host's abstract Unix sockets, such as X11's; \
             Linux 6.12 with Landlock stops that"
                .into(),
        );
    }
    if !enforced.guest_protected {
        warnings.push(UNPROTECTED.into());
    }
    Ok(Started {
        enforced,
        handle: serde_json::json!(guest),
        shares_loopback: context.network() == NetworkMode::Open,
        local_guest: (context.network() != NetworkMode::Open).then_some(guest),
        warnings,
        ..transport.into()
    })
}

/// What holds for a guest that has just started, as the kernel shows it.
fn enforced(
    context: &SandboxContext,
    guest: &ProcessStamp,
    confinement: &Confinement,
) -> Result<Enforced> {
    let storage = Storage::of(context);
    let asked = &context.profile().limits;
    let mut found = cgroups::read_back(asked, guest)?;
    let wanted = asked.for_kernel();
    let mut polled = Vec::new();
    for (key, wanted, found) in [
        ("memory", wanted.memory, &mut found.memory),
        ("cpus", wanted.millicpus, &mut found.millicpus),
    ] {
        if wanted.is_some_and(|wanted| found.is_none_or(|found| found > wanted)) {
            *found = wanted;
            polled.push(key.into());
        }
    }
    found.pids = found.pids.into_iter().chain(confinement.max_processes).min();
    let mut limits = asked.as_found(found, storage.disk_size());
    let only_pids = Limits { pids: asked.pids, ..Limits::default() };
    only_pids.must_hold(&limits).map_err(|error| error.with_hint(cgroups::FIX))?;
    // On a state directory in memory, a folder of it looks like a tmpfs of its own.
    limits.shm = confinement.shm.filter(|_| !storage.has_shm());
    Ok(Enforced {
        isolation: "namespace".into(),
        network: context.network(),
        seccomp: true,
        guest_protected: confinement.is_protected,
        limits,
        polled,
        ..Enforced::default()
    })
}
