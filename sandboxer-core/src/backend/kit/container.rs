//! What the backends share whose sandbox is a container: on an engine, in Compose or in a pod.

use std::collections::BTreeSet;

use sandboxer_guest::wire::Probe;
use serde_json::{Map, Value};

use crate::backend::{Ids, Plan, SandboxContext};
use crate::profile::{Limits, Profile};
use crate::{Enforced, Error, ErrorCode, Result};

pub const DEFAULT_IMAGE: &str = "docker.io/library/debian:stable-slim";

/// What package managers need in order to unpack files and drop to helper accounts. The guest also
/// uses `KILL`, on the commands of other accounts, and `sshd` uses `SYS_CHROOT`.
const CAPABILITIES: [&str; 9] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETFCAP",
    "SETGID",
    "SETUID",
    "SYS_CHROOT",
];

const UNPROTECTED: &str = "the workload may be able to trace or hinder the guest: check fs.suid_dumpable, \
    the profile's `capabilities`, and the engine's configuration and runtime";
const UNFILTERED: &str = "with `setuid`, only the engine filters system calls, and the workload can hinder \
    the guest; an image on the namespace backend has both `sudo` and a protected guest";

/// The guest's arguments. It holds the default cap on processes itself where no cgroup does.
pub fn guest_args(context: &SandboxContext, default_pids: u32) -> Vec<String> {
    let mut args = Vec::from(["serve", "--stdio", "--expected", "--system"].map(String::from));
    // Without `CAP_SYS_ADMIN`, a filter takes `no_new_privs`, under which no set-user-id program works.
    args.extend((!context.plan().setuid).then(|| "--confine".into()));
    if context.profile().limits.pids.is_none() {
        args.extend(["--fallback-max-processes".into(), default_pids.to_string()]);
    }
    args
}

pub const LIMITS_FIX: &str = "a rootless engine needs cgroup v2, and `Delegate=cpu memory pids` on \
    user@.service; a host with swap needs swap accounting; limits.disk needs the engine's storage on XFS with project quotas, \
    and Docker's overlay2 driver: its containerd store, the default from 29 on, ignores the size";

/// What an engine sets by itself, to values that tell nothing of the host.
pub const OWN_VARIABLES: [&str; 5] = ["PATH", "TERM", "HOME", "HOSTNAME", "container"];

/// What holds in a container that has just started, as its guest finds it.
pub fn enforced(context: &SandboxContext, probe: &Probe) -> Result<Enforced> {
    if probe.hides_writes {
        let message = "gVisor keeps this container's files from the engine, so a stop or a snapshot would lose them";
        return Err(Error::new(ErrorCode::Unsupported, message)
            .with_hint("add `--overlay2=none` and `--file-access=shared` to the arguments of the engine's runsc"));
    }
    let asked = &context.profile().limits;
    let mut found = probe.limits;
    found.pids = found.pids.into_iter().chain(probe.max_processes).min();
    let limits = Limits { shm: probe.shm, ..asked.as_found(found, Some(probe.disk)) };
    asked.must_hold(&limits).map_err(|error| error.with_hint(LIMITS_FIX))?;
    Ok(Enforced {
        isolation: "container".into(),
        network: context.network(),
        seccomp: probe.has_seccomp,
        guest_protected: probe.is_protected && !context.plan().setuid,
        limits,
        ..Enforced::default()
    })
}

/// What the caller should know of a container in which this holds.
pub fn warnings(context: &SandboxContext, enforced: &Enforced) -> Vec<String> {
    let warning = if context.plan().setuid { UNFILTERED } else { UNPROTECTED };
    Vec::from_iter((!enforced.guest_protected).then(|| warning.into()))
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
pub fn plan(profile: &Profile) -> Plan {
    let mut capabilities = BTreeSet::from(CAPABILITIES.map(String::from));
    capabilities.extend(profile.capabilities.iter().cloned());
    // `sudo` and `su` complain if they cannot write to the kernel's audit log.
    capabilities.extend(profile.setuid.then(|| "AUDIT_WRITE".into()));
    Plan {
        ids: Ids::Range,
        capabilities: Vec::from_iter(capabilities),
        setuid: profile.setuid,
        ..Plan::default()
    }
}
