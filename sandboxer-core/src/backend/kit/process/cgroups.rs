//! Limits for `namespace` and `bwrap`: cgroups that we make, or a scope that systemd makes.
//!
//! The guest is in them too, so they hold for the sandbox as a whole. A limit that gets no cgroup is left to the guest.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use rustix::fs::Access;
use sandboxer_guest::cgroup::{self, CPU, Cgroup, MEMORY, Membership, PIDS};
use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::{Launch, ShownCgroup};

use crate::backend::SandboxContext;
use crate::backend::kit::launcher;
use crate::host::find_program;
use crate::profile::Limits;
use crate::state::{Presence, ProcessStamp};
use crate::{Error, ErrorCode, Result};

/// In the sandbox's folder: the cgroups that may have been made for it.
const LIST: &str = "cgroups.json";

/// Names a cgroup of version 2 that has been delegated to this user.
const PARENT_VARIABLE: &str = "SANDBOXER_CGROUP";

/// The names of a cgroup's files, and what is written to each.
type Files = Vec<(&'static str, String)>;

const PERIOD_MICROS: u64 = 100_000;

pub const FIX: &str = "with cgroup v2, log in through systemd, with `Delegate=cpu memory pids` on \
    user@.service, or set SANDBOXER_CGROUP to a cgroup that is delegated to you; \
    with cgroup v1, run as root or in cgroups that you own";

/// Sets up the cgroups that can be had, tells `launch` of them, and gives the launcher's command.
pub fn prepare(
    context: &SandboxContext,
    limits: &Limits,
    guest: &Path,
    launch: &mut Launch,
) -> Result<Command> {
    let limits = limits.for_kernel();
    if limits == cgroup::Limits::default() {
        return Ok(launcher::command(guest, Some(context)));
    }
    let ours = Membership::of("self");
    let asked = [(MEMORY, limits.memory), (CPU, limits.millicpus), (PIDS, limits.pids)];
    let asked: Vec<_> =
        asked.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
    let (mut plan, mut held) = (Vec::new(), Vec::new());
    for (controller, value) in &asked {
        let Some(own) = ours.cgroup(controller) else { continue };
        match parent(&own, controller) {
            Ok(parent) => {
                plan.push((parent.join(name(context)), files(controller, *value, own.unified)));
                held.push(*controller);
            }
            Err(error) if own.unified && chosen_parent().is_some() => return Err(error),
            Err(_) => {
                if let Some(command) = own.unified.then(|| scope(context, limits, guest)).flatten()
                {
                    let held = Vec::from_iter(asked.iter().map(|(name, _)| *name));
                    note_held(&held, launch);
                    launch.shown_cgroups = shown(&ours, &asked, &held);
                    return Ok(command);
                }
            }
        }
    }
    note_held(&held, launch);
    launch.shown_cgroups = shown(&ours, &asked, &held);

    let mut dirs: Vec<_> = plan.iter().map(|(dir, _)| dir.clone()).collect();
    dirs.dedup();
    let list = context.dir().join(LIST);
    fs::write(&list, serde_json::json!(dirs).to_string())
        .context(|| format!("cannot write {list:?}"))?;
    for (dir, files) in plan {
        let failed =
            |error| refuse(Error::os(format_args!("cannot set up the cgroup {dir:?}"), error));
        fs::create_dir_all(&dir).map_err(failed)?;
        // The files about swap are missing where the kernel keeps no account of it.
        for (name, value) in files.iter().filter(|(name, _)| dir.join(name).exists()) {
            fs::write(dir.join(name), value).map_err(failed)?;
        }
    }
    launch.cgroups = dirs.into_iter().map(Into::into).collect();
    Ok(launcher::command(guest, Some(context)))
}

/// `held` are the controllers in which the sandbox has a cgroup of its own.
fn note_held(held: &[&str], launch: &mut Launch) {
    launch.limits_memory = held.contains(&MEMORY);
    launch.max_processes.take_if(|_| held.contains(&PIDS));
}

/// How programs get to see the limits that are `asked`.
fn shown(ours: &Membership, asked: &[(&str, u64)], held: &[&str]) -> Vec<ShownCgroup> {
    let texts = |only: Option<&str>| {
        let wanted = asked.iter().filter(|(controller, _)| only.is_none_or(|it| it == *controller));
        let all = wanted.flat_map(|(controller, value)| files(controller, *value, only.is_none()));
        all.map(|(name, value)| (name.into(), value + "\n")).collect()
    };
    let is_version_1 = |controller: &&str| ours.cgroup(controller).is_some_and(|own| !own.unified);
    if !is_version_1(&MEMORY) {
        let files = (held.len() < asked.len()).then(|| texts(None));
        return vec![ShownCgroup { controller: MEMORY.into(), files }];
    }
    let show = |controller: &str| ShownCgroup {
        controller: controller.into(),
        files: (!held.contains(&controller)).then(|| texts(Some(controller))),
    };
    // Java reads its limits only if it finds the last two as well.
    [MEMORY, CPU, PIDS, "cpuacct", "cpuset"].into_iter().filter(is_version_1).map(show).collect()
}

fn name(context: &SandboxContext) -> String {
    format!("sandboxer-{}", context.id())
}

fn refuse(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unsupported, format!("the limits cannot be enforced: {cause}"))
        .with_hint(FIX)
}

fn chosen_parent() -> Option<PathBuf> {
    std::env::var_os(PARENT_VARIABLE).filter(|path| !path.is_empty()).map(Into::into)
}

/// Where a cgroup with `controller` can be made.
///
/// In version 2, only the root can both have processes and pass controllers on. So the caller's own
/// cgroup seldom does, and the one above it does if the caller was moved into a leaf of it.
fn parent(own: &Cgroup, controller: &str) -> Result<PathBuf> {
    // A slice is systemd's, even where its mode lets us in.
    let is_ours = |dir: &&Path| {
        let is_systemds =
            dir.extension().is_some_and(|it| it == "slice") || *dir == own.mount && has_systemd();
        dir.starts_with(&own.mount) && !is_systemds
    };
    let candidates = match (own.unified, chosen_parent()) {
        (false, _) => vec![own.dir.clone()],
        (true, Some(chosen)) => vec![chosen],
        (true, None) => own.dir.ancestors().take(2).filter(is_ours).map(Into::into).collect(),
    };
    let serves = |dir: &&PathBuf| {
        rustix::fs::access(*dir, Access::WRITE_OK).is_ok()
            && (!own.unified || passes_on(dir, controller))
    };
    candidates.iter().find(serves).cloned().ok_or_else(|| {
        let tried = candidates.first().unwrap_or(&own.dir);
        refuse(format!(
            "this user cannot make a cgroup with the {controller} controller in {tried:?}"
        ))
    })
}

/// Whether the children of a version 2 cgroup have `controller`. This switches it on if it can.
fn passes_on(dir: &Path, controller: &str) -> bool {
    let lists = |file| fs::read_to_string(dir.join(file)).unwrap_or_default();
    // Switching on `cpu` or `pids` beside processes succeeds, and turns the cgroup into one of threads.
    let has_no_process = || lists("cgroup.procs").is_empty() || !dir.join("cgroup.type").exists();
    lists("cgroup.subtree_control").split_whitespace().any(|name| name == controller)
        || has_no_process()
            && fs::write(dir.join("cgroup.subtree_control"), format!("+{controller}")).is_ok()
}

/// What to write, in order. Swap would be a way around the limit on memory.
fn files(controller: &str, value: u64, unified: bool) -> Files {
    let text = value.to_string();
    let quota = || value * PERIOD_MICROS / 1000;
    match (controller, unified) {
        (MEMORY, true) => vec![("memory.max", text), ("memory.swap.max", "0".into())],
        (MEMORY, false) => vec![
            ("memory.limit_in_bytes", text.clone()),
            ("memory.memsw.limit_in_bytes", text),
            ("memory.swappiness", "0".into()),
        ],
        (CPU, true) => vec![("cpu.max", format!("{} {PERIOD_MICROS}", quota()))],
        (CPU, false) => vec![
            ("cpu.cfs_period_us", PERIOD_MICROS.to_string()),
            ("cpu.cfs_quota_us", quota().to_string()),
        ],
        _ => vec![("pids.max", text)],
    }
}

fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// `systemd-run` moves itself into a new scope and becomes the launcher. The scope goes by itself
/// with its last process.
fn scope(context: &SandboxContext, limits: cgroup::Limits, guest: &Path) -> Option<Command> {
    let mut command = Command::new(find_program("systemd-run").filter(|_| has_systemd())?);
    command.env_clear();
    let uid = rustix::process::geteuid();
    if !uid.is_root() {
        let runtime = std::env::var_os("XDG_RUNTIME_DIR")
            .unwrap_or(format!("/run/user/{}", uid.as_raw()).into());
        Path::new(&runtime).join("systemd").is_dir().then_some(())?;
        command.arg("--user").env("XDG_RUNTIME_DIR", runtime);
    }
    let unit = format!("--unit={}-{:04x}", name(context), crate::model::random().ok()? as u16);
    let properties = [
        // Without this, systemd would stop the whole scope at the first OOM kill.
        Some("Delegate=yes".to_owned()),
        limits.memory.map(|bytes| format!("MemoryMax={bytes}")),
        limits.memory.map(|_| "MemorySwapMax=0".into()),
        limits.millicpus.map(|millis| format!("CPUQuota={}%", millis / 10)),
        limits.pids.map(|pids| format!("TasksMax={pids}")),
    ];
    command.args(["--scope", "--quiet", "--collect", &unit]);
    command.args(properties.iter().flatten().map(|property| format!("--property={property}")));
    command.arg("--").arg(guest).arg(launcher::role(Some(context)));
    Some(command)
}

/// Tells a launch that failed for want of a cgroup from any other.
pub fn explain(error: Error) -> Error {
    let causes = ["cannot join the cgroup", "transient scope", "Failed to connect to"];
    if causes.iter().any(|cause| error.message().contains(cause)) { refuse(error) } else { error }
}

/// What the kernel holds the guest to. Systemd accepts a limit whose controller it lacks.
pub fn read_back(asked: &Limits, guest: &ProcessStamp) -> Result<cgroup::Limits> {
    if asked.for_kernel() == cgroup::Limits::default() {
        return Ok(cgroup::Limits::default());
    }
    let found = Membership::of(guest.pid).limits();
    // Version 1 shows an exiting process in the root cgroup, which would read as a host with no limits.
    if guest.is_exiting() || guest.presence() == Presence::Exited {
        return Err(launcher::ended_early());
    }
    Ok(found)
}

pub async fn remove(context: &SandboxContext) -> Result<()> {
    let list = context.dir().join(LIST);
    let Ok(json) = fs::read(&list) else { return Ok(()) };
    let dirs: Vec<PathBuf> = serde_json::from_slice(&json).unwrap_or_default();
    for dir in dirs.iter().filter(|dir| dir.ends_with(name(context))) {
        // Bubblewrap, and the launcher of a create that was cancelled, outlast the guest a little.
        let mut removed = fs::remove_dir(dir);
        for _ in 0..2000 {
            if !removed.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy) {
                break;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
            removed = fs::remove_dir(dir);
        }
        if dir.exists() {
            removed.context(|| format!("cannot remove the cgroup {dir:?}"))?;
        }
    }
    crate::state::remove_tree(&list)
}

#[test]
fn a_dead_guest_is_not_taken_for_one_with_no_limits() {
    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
    let asked = Limits { pids: Some(64), ..Limits::default() };
    let mut child = Command::new("sleep").arg("30").spawn().unwrap();
    let guest = ProcessStamp::of(child.id()).unwrap();
    let failure = || read_back(&asked, &guest).err().map(|error| error.code());
    assert_eq!(failure(), None);

    child.kill().unwrap();
    let unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(&child)), unreaped).unwrap();
    assert_eq!(failure(), Some(ErrorCode::BackendFailed));
    child.wait().unwrap();
    assert_eq!(failure(), Some(ErrorCode::BackendFailed));
}
