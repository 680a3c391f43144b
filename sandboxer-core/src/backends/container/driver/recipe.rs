//! The command lines that make and start a container.

use sandboxer_guest::plan::CONTAINER_GUEST;

use super::engine::Engine;
use crate::backend::SandboxContext;
use crate::backend::kit::container::guest_args;
use crate::backends::container::Container;
use crate::profile::NetworkMode;
use crate::state::pid_scope;

pub const STATE_LABEL: &str = "sandboxer.estate";
const ID_LABEL: &str = "sandboxer.id";

const ON_BOTH: &[&str] = &[
    "--interactive",
    "--pull=never",
    // The guest is root so that it can act as any account. It, not the engine, applies `USER`.
    "--user=0:0",
    "--workdir=/",
    "--hostname=sandbox",
    "--init=false",
    "--no-healthcheck",
    "--stop-timeout=0",
    // Its stdout is the connection: a log would hold every file and all output.
    "--log-driver=none",
    "--cap-drop=ALL",
];

/// What Podman would otherwise take from the host, or from `containers.conf`.
const ON_PODMAN: &[&str] = &[
    // It would list the host's names, and a gateway to it.
    "--no-hosts",
    "--http-proxy=false",
    // A commit would leave a volume out.
    "--image-volume=ignore",
    "--privileged=false",
    "--pid=private",
    "--ipc=private",
    "--uts=private",
    "--systemd=false",
];

/// At the start, a local Podman would add what the distribution's `mounts.conf` lists, such as the
/// host's subscription keys.
const NO_DEFAULT_MOUNTS: &str = "--default-mounts-file=/dev/null";

pub fn pid_scope_label() -> String {
    let (boot, pid_namespace) = pid_scope().unwrap_or_default();
    format!("sandboxer.vantage={boot}-{pid_namespace}")
}

/// What a second try at a container does differently.
#[derive(Default, PartialEq, Eq)]
pub struct Corrections {
    pub flags: Vec<String>,
    /// The absolute paths of the image's volumes, which are to be plain folders.
    pub folders: Vec<String>,
    /// The engine would fail to start a container with a limit, so it gets none that was not asked for.
    pub lacks_cgroup: bool,
}

pub fn create(
    engine: &Engine,
    context: &SandboxContext,
    name: &str,
    image: &str,
    corrections: &Corrections,
) -> Vec<String> {
    let limits = &context.profile().limits;
    let default_pids = engine.default_pids();
    let pids = limits.pids.or((!corrections.lacks_cgroup).then_some(default_pids));
    let own = if engine.kind == Container::Podman { ON_PODMAN } else { &[] };
    let is_closed = context.network() != NetworkMode::Open;
    let chosen = [
        Some(format!("--name={name}")),
        Some(format!("--label={ID_LABEL}={}", context.id())),
        Some(format!("--label={STATE_LABEL}={}", context.state_dir().label())),
        Some(format!("--label={}", pid_scope_label())),
        (!context.plan().setuid).then(|| "--security-opt=no-new-privileges".into()),
        engine.is_local_podman().then(|| "--env-host=false".into()),
        Some(format!("--entrypoint={CONTAINER_GUEST}")),
        is_closed.then(|| "--network=none".into()),
        // Docker sets this by itself.
        (is_closed && engine.kind == Container::Podman)
            .then(|| "--sysctl=net.ipv4.ip_unprivileged_port_start=0".into()),
        limits.memory.map(|bytes| format!("--memory={bytes}")),
        limits.memory.map(|bytes| format!("--memory-swap={bytes}")),
        limits.container_shm().map(|bytes| format!("--shm-size={bytes}")),
        limits.for_kernel().millicpus.map(|millis| format!("--cpus={}", millis as f64 / 1000.0)),
        pids.map(|pids| format!("--pids-limit={pids}")),
        limits.disk.map(|bytes| format!("--storage-opt=size={bytes}")),
    ];
    let words = |words: &[&str]| words.iter().map(ToString::to_string).collect::<Vec<_>>();
    [
        words(&["create"]),
        words(ON_BOTH),
        words(own),
        context.plan().capabilities.iter().map(|name| format!("--cap-add={name}")).collect(),
        chosen.into_iter().flatten().collect(),
        corrections.flags.clone(),
        words(&[image]),
        words(if corrections.folders.is_empty() { &[] } else { &["with-folders"] }),
        corrections.folders.clone(),
        guest_args(context, default_pids),
    ]
    .concat()
}

pub fn attach<'a>(engine: &Engine, name: &'a str) -> Vec<&'a str> {
    let mut args = vec!["start", "--attach", "--interactive"];
    if engine.kind == Container::Podman {
        // It looks for its detach keys even when there is no terminal.
        args.extend(["--detach-keys=", "--sig-proxy=false"]);
    }
    args.extend(engine.is_local_podman().then_some(NO_DEFAULT_MOUNTS));
    args.push(name);
    args
}
