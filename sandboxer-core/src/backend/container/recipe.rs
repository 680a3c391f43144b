//! The command lines that make and start a container.

use super::Container;
use super::engine::Engine;
use crate::backend::Site;
use crate::profile::{Limits, NetworkMode};
use crate::state::vantage;

pub const WORKDIR: &str = "/workspace";

/// In the root, so that no link or mount of the image's is on the way to it.
pub const GUEST_PATH: &str = "/.sandboxer-guest";

pub const ESTATE_LABEL: &str = "sandboxer.estate";
const ID_LABEL: &str = "sandboxer.id";

/// What package managers need in order to unpack files and drop to helper accounts. The guest also
/// uses `KILL`, on the commands of other accounts.
pub const CAPABILITIES: [&str; 8] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETFCAP", "SETGID", "SETUID"];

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
    "--security-opt=no-new-privileges",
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

pub fn vantage_label() -> String {
    let (boot, pid_namespace) = vantage().unwrap_or_default();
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
    site: &Site,
    name: &str,
    image: &str,
    corrections: &Corrections,
) -> Vec<String> {
    let limits = &site.profile().limits;
    let default_pids = engine.default_pids();
    let pids = limits.pids.or((!corrections.lacks_cgroup).then_some(default_pids));
    let own = if engine.kind == Container::Podman { ON_PODMAN } else { &[] };
    let chosen = [
        Some(format!("--name={name}")),
        Some(format!("--label={ID_LABEL}={}", site.id())),
        Some(format!("--label={ESTATE_LABEL}={}", site.estate().mark())),
        Some(format!("--label={}", vantage_label())),
        engine.is_local_podman().then(|| "--env-host=false".into()),
        Some(format!("--entrypoint={GUEST_PATH}")),
        (site.network() != NetworkMode::Open).then(|| "--network=none".into()),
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
        CAPABILITIES.map(|name| format!("--cap-add={name}")).into(),
        chosen.into_iter().flatten().collect(),
        corrections.flags.clone(),
        words(&[image]),
        words(if corrections.folders.is_empty() { &[] } else { &["with-folders"] }),
        corrections.folders.clone(),
        guest_args(limits, default_pids),
    ]
    .concat()
}

/// The guest's arguments. It holds the default cap on processes itself where no cgroup does.
pub fn guest_args(limits: &Limits, default_pids: u32) -> Vec<String> {
    let mut args = Vec::from(["serve", "--stdio", "--expected", "--confine"].map(String::from));
    if limits.pids.is_none() {
        args.extend(["--fallback-max-processes".into(), default_pids.to_string()]);
    }
    args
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
