//! What the backends share whose sandbox is a container: on an engine, in Compose or in a pod.

use sandboxer_guest::wire::Probe;
use serde_json::{Map, Value};

use crate::backend::{Ids, Plan, SandboxContext};
use crate::profile::Limits;
use crate::{Enforced, Result};

pub const DEFAULT_IMAGE: &str = "docker.io/library/debian:stable-slim";

/// What package managers need in order to unpack files and drop to helper accounts. The guest also
/// uses `KILL`, on the commands of other accounts.
pub const CAPABILITIES: [&str; 8] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETFCAP", "SETGID", "SETUID"];

/// The guest's arguments. It holds the default cap on processes itself where no cgroup does.
pub fn guest_args(limits: &Limits, default_pids: u32) -> Vec<String> {
    let mut args = Vec::from(["serve", "--stdio", "--expected", "--confine"].map(String::from));
    if limits.pids.is_none() {
        args.extend(["--fallback-max-processes".into(), default_pids.to_string()]);
    }
    args
}

pub const LIMITS_FIX: &str = "a rootless engine needs cgroup v2, and `Delegate=cpu memory pids` on \
    user@.service; a host with swap needs swap accounting; limits.disk needs the engine's storage on XFS with project quotas";

/// What an engine sets by itself, to values that tell nothing of the host.
pub const OWN_VARIABLES: [&str; 5] = ["PATH", "TERM", "HOME", "HOSTNAME", "container"];

/// What holds in a container that has just started, as its guest finds it.
pub fn enforced(context: &SandboxContext, probe: &Probe) -> Result<Enforced> {
    let asked = &context.profile().limits;
    let mut found = probe.limits;
    found.pids = found.pids.into_iter().chain(probe.max_processes).min();
    let limits = Limits { shm: probe.shm, ..asked.as_found(found, Some(probe.disk)) };
    asked.must_hold(&limits).map_err(|error| error.with_hint(LIMITS_FIX))?;
    Ok(Enforced {
        isolation: "container".into(),
        network: context.network(),
        seccomp: true,
        guest_protected: probe.is_protected,
        limits,
        ..Enforced::default()
    })
}

pub const CONFIG_FILE: &str = "config.json";

/// The other keys of a `config.json`, if it has proxies.
pub fn without_proxies(config: &[u8]) -> Option<Map<String, Value>> {
    // Go reads the first value in the file, and matches its keys in any case.
    let mut values = serde_json::Deserializer::from_slice(config).into_iter::<Map<String, Value>>();
    let mut config = values.next()?.ok()?;
    let keys = config.len();
    config.retain(|key, _| !key.eq_ignore_ascii_case("proxies"));
    (config.len() < keys).then_some(config)
}

/// The plan of a container whose guest is root.
pub fn plan() -> Plan {
    Plan { ids: Ids::Range, capabilities: CAPABILITIES.map(Into::into).into(), ..Plan::default() }
}
