//! Terminals, background processes and forwards.

use std::ffi::OsString;
use std::io::IsTerminal;

use clap::{Subcommand, ValueHint};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{ForwardOptions, SpawnOptions};
use sandboxer_core::{Error, ErrorCode, Process, ProcessInfo, Result, Sandbox};
use serde_json::json;

use super::Context;
use super::exit::{CANNOT_RUN, EXIT_CODES, conclude};
use super::start::StartArgs;
use super::target::Target;
use crate::terminal::output::is_broken_pipe;
use crate::terminal::signals::Signals;
use crate::terminal::{interactive, process_output, table};

#[derive(Subcommand)]
pub enum Verb {
    /// Start a command in the background
    Spawn {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        start: StartArgs,
        /// Give it a terminal, which every driver may type into
        #[arg(long, short)]
        tty: bool,
        /// The program and its arguments, best after `--`. No shell reads them
        #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
        argv: Vec<OsString>,
    },
    /// List a sandbox's background processes
    Processes(Target),
    /// Print the output that is kept of a background process
    Logs {
        #[command(flatten)]
        target: Target,
        /// The process's id [default: the latest]
        process: Option<String>,
        /// Go on printing until the process ends
        #[arg(long, short)]
        follow: bool,
    },
    /// Join a background process or a shared terminal; `~.` at the start of a line leaves a terminal
    #[command(after_help = EXIT_CODES)]
    Attach {
        #[command(flatten)]
        target: Target,
        /// The process's id
        process: String,
    },
    /// Kill a background process with all that it started, or send it a signal
    Kill {
        #[command(flatten)]
        target: Target,
        /// The process's id
        process: String,
        /// The signal's number
        #[arg(long, short, default_value_t = 9)]
        signal: i32,
    },
    /// Show a port of the sandbox on this host's 127.0.0.1, until interrupted
    Forward {
        #[command(flatten)]
        target: Target,
        /// The port inside
        port: u16,
        /// The port on this host [default: a free one]
        #[arg(long)]
        host_port: Option<u16>,
        /// Let other users of this host connect too
        #[arg(long)]
        shared: bool,
    },
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Spawn { target, start, tty, argv } => {
                let options = SpawnOptions { pty: tty.then(interactive::size), ..start.into() };
                let process = cx.attach(target)?.spawn(argv).with_options(options).await?;
                cx.output.show_record(process.info())?;
            }
            Self::Processes(target) => processes(cx, &cx.attach(target)?).await?,
            Self::Logs { target, process, follow } => {
                show_logs(&named_or_latest(&cx.attach(target)?, process).await?, follow).await?
            }
            Self::Attach { target, process } => {
                return attach(cx, &cx.attach(target)?, &process).await;
            }
            Self::Kill { target, process, signal } => {
                kill(cx, &cx.attach(target)?, &process, signal).await?
            }
            Self::Forward { target, port, host_port, shared } => {
                let options = ForwardOptions { host_port, shared };
                return forward(cx, &cx.attach(target)?, port, options).await;
            }
        }
        Ok(0)
    }
}

/// Runs `argv` in a terminal that is joined to this one. An empty `argv` runs a shell.
pub async fn in_terminal(
    cx: &Context,
    sandbox: &Sandbox,
    mut options: SpawnOptions,
    argv: &[OsString],
    signals: &mut Signals,
) -> Result<u8> {
    if let Some(term) = std::env::var_os("TERM") {
        options.env.insert(0, ("TERM".into(), term));
    }
    // A script needs no terminal, and a shell that is still starting can miss the end-of-file key.
    let is_script = argv.is_empty() && !std::io::stdin().is_terminal();
    options.pty = (!is_script).then(interactive::size);
    let start =
        |argv: &[OsString]| sandbox.spawn(argv).with_options(options.clone()).attached(true);
    let started = match argv {
        [] => match start(&["bash".into()]).await {
            Err(error) if error.code() == ErrorCode::ProgramNotFound => start(&["sh".into()]).await,
            started => started,
        },
        argv => start(argv).await,
    };
    let ended = async {
        let process = started?;
        let ended = interactive::join(&process, true, signals).await?;
        if ended.is_none() {
            process.kill(9).await?;
        }
        Ok(ended)
    };
    match ended.await.transpose() {
        Some(ended) => conclude(cx, ended, signals).await,
        None => Ok(signals.exit_code().unwrap_or(CANNOT_RUN)),
    }
}

/// Joins a background process, which goes on if the user leaves.
async fn attach(cx: &Context, sandbox: &Sandbox, id: &str) -> Result<u8> {
    let process = sandbox.process(id).await?;
    let mut signals = Signals::catch()?;
    match interactive::join(&process, false, &mut signals).await.transpose() {
        Some(ended) => conclude(cx, ended, &mut signals).await,
        None => Ok(signals.exit_code().unwrap_or(0)),
    }
}

async fn named_or_latest(sandbox: &Sandbox, id: Option<String>) -> Result<Process> {
    match id {
        Some(id) => sandbox.process(id).await,
        None => sandbox.processes().await?.pop().ok_or_else(|| {
            Error::new(ErrorCode::ProcessNotFound, "the sandbox has no background process")
        }),
    }
}

async fn show_logs(process: &Process, follow: bool) -> Result<()> {
    let shown = if follow {
        process_output::follow(process).await
    } else {
        process_output::so_far(process).await
    };
    match shown {
        Err(error) if is_broken_pipe(&error) => Ok(()),
        shown => shown,
    }
}

async fn processes(cx: &Context, sandbox: &Sandbox) -> Result<()> {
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

async fn kill(cx: &Context, sandbox: &Sandbox, id: &str, signal: i32) -> Result<()> {
    sandbox.process(id).await?.kill(signal).await?;
    cx.output.show(&json!({ "process_id": id, "signal": signal }), || {
        format!("sent signal {signal} to {id}\n")
    })
}

async fn forward(
    cx: &Context,
    sandbox: &Sandbox,
    port: u16,
    options: ForwardOptions,
) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let forward = sandbox.forward(port).with_options(options).await?;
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
