//! Terminals, background processes and forwards.

use std::ffi::OsString;
use std::io::IsTerminal;

use sandboxer_core::{ErrorCode, Process, ProcessInfo, Result, Sandbox, Spawn};
use serde_json::json;

use super::Context;
use super::command::{CANNOT_RUN, conclude};
use crate::args::{HostPort, StartArgs};
use crate::signals::Signals;
use crate::{table, terminal};

fn prepare<'a>(sandbox: &'a Sandbox, args: &StartArgs, argv: &[OsString]) -> Spawn<'a> {
    let mut spawn = sandbox.spawn(argv).credential_routes(&args.credential_route);
    spawn = args.env.iter().fold(spawn, |spawn, (name, value)| spawn.env(name, value));
    spawn = args.user.iter().fold(spawn, Spawn::user);
    spawn = args.cwd.iter().fold(spawn, Spawn::cwd);
    args.timeout.into_iter().fold(spawn, Spawn::timeout)
}

/// Runs `argv` in a terminal that is joined to this one. With none, a shell.
pub async fn in_terminal(
    cx: &Context,
    sandbox: &Sandbox,
    mut args: StartArgs,
    argv: &[OsString],
    signals: &mut Signals,
) -> Result<u8> {
    let ((rows, cols), kind) = (terminal::size(), std::env::var_os("TERM"));
    args.env.splice(..0, kind.map(|kind| ("TERM".into(), kind)));
    // A script needs none, and a shell that is still starting can miss the key that ends its input.
    let is_script = argv.is_empty() && !std::io::stdin().is_terminal();
    let start = |argv: &[OsString]| {
        let spawn = prepare(sandbox, &args, argv).attached(true);
        if is_script { spawn } else { spawn.pty(rows, cols) }
    };
    let started = match argv {
        [] => match start(&["bash".into()]).await {
            Err(error) if error.code() == ErrorCode::ProgramNotFound => start(&["sh".into()]).await,
            started => started,
        },
        argv => start(argv).await,
    };
    let ended = async {
        let process = started?;
        let ended = terminal::join(&process, true, signals).await?;
        if ended.is_none() {
            process.kill(9).await?;
        }
        Ok(ended)
    };
    let ended = ended.await.transpose();
    ended
        .map_or(Ok(signals.exit_code().unwrap_or(CANNOT_RUN)), |ended| conclude(cx, ended, signals))
}

/// Leaving ends nothing.
pub async fn attach(cx: &Context, sandbox: &Sandbox, id: &str) -> Result<u8> {
    let (process, mut signals) = (sandbox.process(id).await?, Signals::catch()?);
    let ended = terminal::join(&process, false, &mut signals).await.transpose();
    ended.map_or(Ok(signals.exit_code().unwrap_or(0)), |ended| conclude(cx, ended, &signals))
}

pub async fn spawn(
    cx: &Context,
    sandbox: &Sandbox,
    args: StartArgs,
    argv: &[OsString],
    tty: bool,
) -> Result<()> {
    let (spawn, (rows, cols)) = (prepare(sandbox, &args, argv), terminal::size());
    cx.output.show_record(if tty { spawn.pty(rows, cols) } else { spawn }.await?.info())
}

pub async fn processes(cx: &Context, sandbox: &Sandbox) -> Result<()> {
    let processes = sandbox.processes().await?;
    let infos: Vec<_> = processes.iter().map(Process::info).collect();
    let row = |info: &&ProcessInfo| {
        [
            info.process_id.clone(),
            if info.running { "running" } else { "ended" }.into(),
            info.member.clone().unwrap_or_default(),
            info.pty.map(|(rows, cols)| format!("{rows}x{cols}")).unwrap_or_default(),
            table::command_line(&info.argv),
        ]
    };
    cx.output.show(&infos, || {
        table::rows(["ID", "STATE", "MEMBER", "TERMINAL", "COMMAND"], infos.iter().map(row))
    })
}

pub async fn kill(cx: &Context, sandbox: &Sandbox, id: &str, signal: i32) -> Result<()> {
    sandbox.process(id).await?.kill(signal).await?;
    cx.output.show(&json!({ "process_id": id, "signal": signal }), || {
        format!("sent signal {signal} to {id}\n")
    })
}

pub async fn forward(
    cx: &Context,
    sandbox: &Sandbox,
    port: u16,
    HostPort { number, shared }: HostPort,
) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let forward = sandbox.forward(port).host_port(number.unwrap_or(0)).shared(shared).await?;
    let host_port = forward.host_port();
    cx.output.show(&json!({ "port": port, "host_port": host_port }), || {
        format!(
            "127.0.0.1:{host_port} leads to port {port} of {}; Ctrl-C ends that\n",
            sandbox.id()
        )
    })?;
    tokio::select! {
        () = forward.closed() => Ok(0),
        () = signals.arrival() => Ok(signals.exit_code().unwrap_or(1)),
    }
}
