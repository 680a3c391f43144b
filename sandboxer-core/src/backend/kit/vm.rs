//! What the backends share whose sandbox is a virtual machine.
//!
//! The machine is the boundary, so nothing in it is confined: `sudo`, `mount` and an engine of the
//! workload's own all work. For the same reason, root in there can reach the guest.

use std::ffi::OsString;
use std::path::Path;

use sandboxer_guest::plan::launch::ShimPlan;

use super::remote::{Runner, SHORT, check_machine};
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

/// What runs a line of `sh` in a machine, from the sandbox's folder beside it.
pub struct VmShell {
    /// The command that takes the line as its last argument.
    pub command: Vec<OsString>,
    /// Whether the line passes through a login shell, and so needs quotes around it.
    pub is_login: bool,
}

impl VmShell {
    /// The command that runs `line`, which is our own text and has no single quote.
    pub fn argv(&self, line: &str) -> Vec<OsString> {
        let line = format!("cd || exit; {line}");
        let words = if self.is_login {
            vec![format!("sh -c '{line}'")]
        } else {
            vec!["sh".into(), "-c".into(), line]
        };
        self.command.iter().cloned().chain(words.into_iter().map(Into::into)).collect()
    }

    /// Copies the guest in, over any that a workload may have changed. Gives the login's name.
    pub async fn install(&self, runner: &Runner, dir: &Path) -> Result<String> {
        let program = runner.link().program()?;
        // By its length, since not every way in passes on the end of its input.
        let line = format!(
            "rm -f {GUEST} && head -c {} >{GUEST} && chmod 755 {GUEST} && \
             {{ echo; uname -sm; id -un; {AS_ROOT} id -u || echo; }}",
            program.len()
        );
        let said = runner.run_in(dir, self.argv(&line), Some(program.clone()), SHORT).await?;
        // A login may print a banner first.
        let mut lines = said.lines().rev();
        let [root, login, machine] = [(); 3].map(|()| lines.next().unwrap_or_default());
        check_machine(machine, &program)?;
        if root == "0" { Ok(login.into()) } else { Err(not_root(login)) }
    }

    /// The plan of a shim that starts the installed guest.
    pub fn plan(&self) -> ShimPlan {
        let attach = self.argv(&format!("exec {AS_ROOT} ./{GUEST} enclose"));
        ShimPlan { attach, halt: Vec::new(), reconnects: false }
    }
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
