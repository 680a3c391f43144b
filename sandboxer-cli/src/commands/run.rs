//! `run`, `exec` and `shell`, whose output and exit code are the command's; and `create`.

use std::ffi::OsString;

use clap::{Args, Subcommand, ValueHint};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{ExecOptions, SpawnOptions};
use sandboxer_core::{Identity, Result, Sandbox};

use super::create::SandboxArgs;
use super::exit::{EXIT_CODES, conclude};
use super::start::StartArgs;
use super::target::{IdentityArgs, Target, name_or_id};
use super::values::size;
use super::{Context, create, live};
use crate::terminal::output;
use crate::terminal::signals::Signals;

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
