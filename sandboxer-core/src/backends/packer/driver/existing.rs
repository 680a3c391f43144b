//! The SSH host as the machine. A sandbox there has its own workspace and processes, and no more.

use sandboxer_guest::plan::launch::ShimPlan;

use super::qemu::Machine;
use crate::backend::Started;
use crate::backend::kit::vm::{not_root, started};
use crate::profile::{Limits, NetworkMode};
use crate::{ErrorCode, Result};

const SHARED: &str = "the machine was not made for this sandbox: all of it but /workspace, its accounts included, \
    is shared with whatever else runs there, and what is changed stays after the destroy";

/// The guest's command line, as root.
async fn as_root(machine: &Machine<'_>, args: &[&str]) -> Result<Vec<std::ffi::OsString>> {
    let is_root = machine.runner.run(["id", "-u"]).await?.trim() == "0";
    let sudo = ["sudo", "-n"].into_iter().filter(|_| !is_root).map(Into::into);
    Ok(sudo.chain([machine.runner.guest().into()]).chain(args.iter().map(Into::into)).collect())
}

pub async fn plan(machine: &Machine<'_>) -> Result<ShimPlan> {
    let attach = as_root(machine, &["enclose", "workspace"]).await?;
    Ok(ShimPlan { attach, halt: Vec::new(), reconnects: false })
}

pub async fn start(machine: &mut Machine<'_>) -> Result<Started> {
    let login = machine.runner.run(["id", "-un"]).await?.trim().to_owned();
    let checked = machine.runner.run(as_root(machine, &["check"]).await?).await;
    checked.map_err(|error| match error.code() {
        ErrorCode::ConnectionLost => error,
        _ => not_root(&login),
    })?;
    machine.remote.facts.login = login.clone();
    machine.remote.note(machine.context)?;

    let shim =
        machine.remote.start(machine.context, &machine.runner, &plan(machine).await?).await?;
    let mut made = started(shim, login, NetworkMode::Open, Limits::default());
    made.warnings.push(SHARED.into());
    if machine.context.network() != NetworkMode::Open {
        made.warnings
            .push("network.mode is not enforced: the workload has the machine's network".into());
    }
    Ok(made)
}

/// Empties the workspace as root, since its files may be any account's.
pub async fn wipe(machine: &Machine<'_>) -> Result<()> {
    if machine.remote.facts.login.is_empty() {
        return Ok(());
    }
    let workspace = machine.remote.workspace();
    let wipe = as_root(machine, &["wipe", &workspace.to_string_lossy(), "--and-free"]).await?;
    machine.runner.run(wipe).await.map(drop)
}
