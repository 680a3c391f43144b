//! `run`, `exec` and `shell`, whose output and exit code are the command's; and `create`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Subcommand, ValueHint};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{ExecOptions, SpawnOptions};
use sandboxer_core::profile::Limit;
use sandboxer_core::{ErrorCode, ExecResult, Identity, Outcome, Result, Sandbox};

use super::create::SandboxArgs;
use super::target::{IdentityArgs, Target, name_or_id};
use super::values::{duration, size, variable};
use super::{Context, create, live};
use crate::terminal::output::{self, Output, is_broken_pipe};
use crate::terminal::signals::Signals;

/// These follow `timeout(1)`, shells and Docker.
const TIMED_OUT: u8 = 124;
pub const CANNOT_RUN: u8 = 125;
const CANNOT_START: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED: u8 = 128 + 9;
const BROKEN_PIPE: u8 = 128 + 13;

/// How long after a signal the result may take to be written. Its reader may never read it.
const REPORT_GRACE: Duration = Duration::from_secs(1);

pub const EXIT_CODES: &str = "\
Exit codes:
  the command's own, or 128+N if signal N killed it
  124  it timed out
  126  it could not start
  127  its program was not found
  125  any other error";

#[derive(Subcommand)]
pub enum Verb {
    /// Create a sandbox, run a command in it, and destroy it
    #[command(after_help = EXIT_CODES)]
    Run {
        #[command(flatten)]
        sandbox: SandboxArgs,
        /// Do not destroy it: it lasts as one from `create` does
        #[arg(long)]
        keep: bool,
        #[command(flatten)]
        command: CommandArgs,
        #[command(flatten)]
        identity: IdentityArgs,
    },
    /// Create a sandbox that lasts until it expires or is destroyed
    Create {
        #[command(flatten)]
        sandbox: SandboxArgs,
        #[command(flatten)]
        identity: IdentityArgs,
    },
    /// Run a command in a sandbox
    #[command(after_help = EXIT_CODES)]
    Exec {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        command: CommandArgs,
    },
    /// Open a shell in a sandbox; `~.` at the start of a line ends it
    #[command(after_help = EXIT_CODES)]
    Shell {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        start: StartArgs,
    },
}

#[derive(Args)]
pub struct StartArgs {
    /// The folder to start in, inside
    #[arg(long, value_name = "PATH")]
    pub cwd: Option<PathBuf>,
    /// Set a variable; a NAME alone takes its value from this environment
    #[arg(long, short, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    pub env: Vec<(OsString, OsString)>,
    /// Kill it after this long [default: the profile's for a plain command, else never]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Run it as this account, on a backend that has accounts
    #[arg(long, short)]
    pub user: Option<String>,
    /// Name a credential route of the profile's catalog
    #[arg(long, value_name = "ROUTE")]
    pub credential_route: Vec<String>,
}

impl From<StartArgs> for SpawnOptions {
    fn from(args: StartArgs) -> Self {
        Self {
            cwd: args.cwd,
            env: args.env,
            timeout: args.timeout,
            user: args.user,
            credential_routes: args.credential_route,
            ..Self::default()
        }
    }
}

#[derive(Args)]
pub struct CommandArgs {
    #[command(flatten)]
    pub start: StartArgs,
    /// Run it in a terminal, joined to this one; `~.` at the start of a line ends it
    #[arg(long, short, conflicts_with_all = ["json", "max_output"])]
    pub tty: bool,
    /// How much of each stream --json keeps [default: the profile's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_output: Option<u64>,
    /// Send its stderr into its stdout
    #[arg(long)]
    pub merge_stderr: bool,
    /// Pass on stdin, which is otherwise /dev/null
    #[arg(long, short)]
    pub interactive: bool,
    /// The program and its arguments, best after `--`. No shell reads them
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub argv: Vec<OsString>,
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Run { sandbox, keep, command, identity } => {
                run(cx, sandbox, keep, identity.into(), command).await
            }
            Self::Create { sandbox, identity } => {
                create::detached(cx, sandbox, identity.into()).await
            }
            Self::Exec { target, command } => {
                execute(cx, &cx.attach(target)?, command, &mut Signals::catch()?).await
            }
            Self::Shell { target, start } => {
                let sandbox = cx.attach(target)?;
                live::in_terminal(cx, &sandbox, start.into(), &[], &mut Signals::catch()?).await
            }
        }
    }
}

async fn run(
    cx: &Context,
    sandbox: SandboxArgs,
    keep: bool,
    identity: Identity,
    command: CommandArgs,
) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let (sandbox, status) = match create::create(cx, sandbox, identity, keep, &mut signals).await {
        Ok(created) => created,
        Err(error) => return signals.exit_code().ok_or(error),
    };
    let code = execute(cx, &sandbox, command, &mut signals).await;
    if keep {
        let name = name_or_id(&status);
        output::note(format_args!("kept {name}; `sandboxer destroy {name}` removes it"));
    } else if let Err(error) = sandbox.destroy().await {
        output::warn(format_args!("cannot destroy {}: {error}", sandbox.id()));
    }
    code
}

async fn execute(
    cx: &Context,
    sandbox: &Sandbox,
    args: CommandArgs,
    signals: &mut Signals,
) -> Result<u8> {
    let start = SpawnOptions::from(args.start);
    if args.tty {
        return live::in_terminal(cx, sandbox, start, &args.argv, signals).await;
    }
    let options = ExecOptions {
        max_output: args.max_output,
        merge_stderr: args.merge_stderr,
        ..start.into()
    };
    let mut exec = sandbox.exec(args.argv).with_options(options);
    if args.interactive {
        exec = exec.stdin_from(tokio::io::stdin());
    }
    if !cx.output.json {
        exec = exec.max_output(0).stdout_to(tokio::io::stdout()).stderr_to(tokio::io::stderr());
    }

    let ended = exec.cancel_on(signals.arrival()).await;
    conclude(cx, ended, signals).await
}

/// Says how a command ended, where its output has not, and gives the exit code.
pub async fn conclude(
    cx: &Context,
    ended: Result<ExecResult>,
    signals: &mut Signals,
) -> Result<u8> {
    let output = cx.output;
    let code = match &ended {
        Ok(result) => exit_code(result),
        Err(error) if is_broken_pipe(error) => return Ok(BROKEN_PIPE),
        Err(error) => match error.code() {
            ErrorCode::ProgramNotFound => NOT_FOUND,
            ErrorCode::PermissionDenied | ErrorCode::FileNotFound | ErrorCode::NotADirectory => {
                CANNOT_START
            }
            _ => CANNOT_RUN,
        },
    };
    if output.json || !ended.as_ref().is_ok_and(|result| warnings(result).is_empty()) {
        // A write to a full pipe blocks, and a signal that we catch does not end it.
        let reporting = tokio::task::spawn_blocking(move || report(output, ended));
        let give_up = async {
            signals.arrival().await;
            tokio::time::sleep(REPORT_GRACE).await;
        };
        tokio::select! {
            reported = reporting => reported.map_err(std::io::Error::from)??,
            () = give_up => {}
        }
    }
    Ok(signals.exit_code().unwrap_or(code))
}

fn report(output: Output, ended: Result<ExecResult>) -> Result<()> {
    match ended {
        Ok(result) if output.json => output.show(&result, String::new)?,
        Ok(result) => warnings(&result).iter().for_each(output::warn),
        Err(error) => output.error(&error),
    }
    Ok(())
}

fn warnings(result: &ExecResult) -> Vec<String> {
    let mut warnings = Vec::new();
    if !matches!(result.outcome, Outcome::Exited | Outcome::Signaled | Outcome::Cancelled) {
        let ExecResult { duration, outcome, .. } = result;
        warnings.push(format!("the command was killed after {duration:.1?}: {outcome}"));
    }
    // The output was shown as it came, so none of it is missing.
    let limits = result.limits_reached.iter().filter(|limit| **limit != Limit::MaxOutput);
    warnings.extend(limits.map(|limit| limit.explanation().into()));
    warnings.extend(result.network_refusals.iter().cloned());
    warnings
}

fn exit_code(result: &ExecResult) -> u8 {
    match (result.outcome, result.exit_code, result.signal) {
        (Outcome::TimedOut | Outcome::Expired, ..) => TIMED_OUT,
        (Outcome::OutOfMemory | Outcome::OutOfDisk, ..) => KILLED,
        (_, Some(code), _) => code as u8,
        (_, _, Some(signal)) => 128u8.saturating_add(signal as u8),
        _ => CANNOT_RUN,
    }
}
