//! What the backends share whose sandbox is a virtual machine.
//!
//! The machine is the boundary, so nothing in it is confined: `sudo`, `mount` and an engine of the
//! workload's own all work. For the same reason, root in there can reach the guest.

use std::ffi::OsString;
use std::net::IpAddr;
use std::path::Path;

use sandboxer_guest::plan::launch::ShimPlan;

use super::remote::{Runner, SHORT, SSH_OPTIONS, check_machine};
use crate::backend::{Ids, Plan, Started};
use crate::connection::Transport;
use crate::model::unsupported;
use crate::profile::{Limits, NetworkMode};
use crate::state::ProcessStamp;
use crate::{Enforced, Error, ErrorCode, Result};

/// In the home of the machine's login.
pub const GUEST: &str = ".sandboxer-guest";

/// In a line of `sh`, this runs what follows as root.
pub const AS_ROOT: &str = "$(test $(id -u) = 0 || echo sudo -n)";

/// The machine's name in [`SSH_CONFIG`], a file in the sandbox's folder.
pub const SSH_HOST: &str = "vm";
pub const SSH_CONFIG: &str = "ssh_config";

/// The text of [`SSH_CONFIG`]. It needs the files `key` and `known_hosts` beside it.
pub fn ssh_config(address: IpAddr, port: u16, login: &str) -> String {
    format!(
        "Host {SSH_HOST}\nHostName {address}\nPort {port}\nUser {login}\nIdentityFile ./key\nIdentitiesOnly yes\n\
         IdentityAgent none\nHostKeyAlias {SSH_HOST}\nUserKnownHostsFile ./known_hosts\nGlobalKnownHostsFile /dev/null\n\
         UpdateHostKeys no\nKexAlgorithms ^curve25519-sha256\n"
    )
}

/// Makes the file `key` in the sandbox's folder, unless it is there. Gives its public half.
pub async fn make_key(runner: &Runner, dir: &Path) -> Result<String> {
    let make = r#"cd "$1" && { [ -s key.pub ] || { rm -f key; ssh-keygen -q -t ed25519 -N "" -C sandboxer -f key; }; } && cat key.pub"#;
    Ok(runner.script(make, [dir]).await?.trim().into())
}

/// Whether this can stand for an account in a line of [`SSH_CONFIG`].
pub fn is_login(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// The command that runs `line` in the machine, from the sandbox's folder. The line is our own text and has no
/// single quote.
pub fn argv(line: &str) -> Vec<OsString> {
    let line = format!("sh -c 'cd || exit; {line}'");
    let command = ["ssh", "-F", SSH_CONFIG].into_iter().chain(SSH_OPTIONS).chain([SSH_HOST, &line]);
    command.map(Into::into).collect()
}

/// Copies the guest in, over any that a workload may have changed. Gives the plan of a shim that starts it.
pub async fn install(runner: &Runner, dir: &Path) -> Result<ShimPlan> {
    let program = runner.link().program()?;
    let line = format!(
        "rm -f {GUEST} && cat >{GUEST} && chmod 755 {GUEST} && {{ echo; uname -sm; id -un; {AS_ROOT} id -u || echo; }}"
    );
    let said = runner.run_in(dir, argv(&line), Some(program.clone()), SHORT).await?;
    // A login may print a banner first.
    let mut lines = said.lines().rev();
    let [root, login, machine] = [(); 3].map(|()| lines.next().unwrap_or_default());
    check_machine(machine, &program)?;
    if root != "0" {
        return Err(not_root(login));
    }
    let attach = argv(&format!("exec {AS_ROOT} ./{GUEST} enclose"));
    Ok(ShimPlan { attach, halt: Vec::new(), reconnects: false })
}

pub fn not_root(login: &str) -> Error {
    let message = format!("{login:?} cannot become root in the virtual machine");
    Error::new(ErrorCode::BackendUnavailable, message)
        .with_hint("log in as root, or give that user `sudo` with no password")
}

/// The limits of a machine are its size.
pub fn check_limits(backend: &str, limits: &Limits) -> Result<()> {
    let what = match limits {
        Limits { pids: Some(_), .. } => "enforce limits.pids",
        Limits { shm: Some(_), .. } => "enforce limits.shm",
        // The guest sees the machine's disk, and not the host's.
        Limits { min_free_disk: Some(1..), .. } => "enforce limits.min_free_disk",
        Limits { cpus: Some(cpus), .. } if cpus.fract() != 0.0 => "give a part of a processor",
        _ => return Ok(()),
    };
    Err(unsupported(backend, what).with_hint(
        "a machine takes memory, disk and whole cpus; the other backends take the rest, on cgroup v2 or v1",
    ))
}

/// The plan of a machine, in which root can do anything.
pub fn plan() -> Plan {
    Plan { ids: Ids::Range, capabilities: vec!["ALL".into()], setuid: true, ..Plan::default() }
}

pub fn started(
    (shim, transport): (ProcessStamp, Transport),
    login: String,
    network: NetworkMode,
    limits: Limits,
) -> Started {
    let enforced = Enforced { isolation: "vm".into(), network, limits, ..Enforced::default() };
    Started {
        enforced,
        handle: serde_json::json!(shim),
        image_user: Some(login),
        ..transport.into()
    }
}
