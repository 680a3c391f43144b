//! `run` and `exec`, whose output and exit code are the command's.

use sandboxer_core::profile::Limit;
use sandboxer_core::{ErrorCode, ExecResult, Identity, Outcome, Result, Sandbox};

use super::{Context, create, live};
use crate::args::{CommandArgs, SandboxArgs};
use crate::output::{self, is_broken_pipe};
use crate::signals::Signals;

/// These follow `timeout(1)`, shells and Docker.
const TIMED_OUT: u8 = 124;
pub const CANNOT_RUN: u8 = 125;
const CANNOT_START: u8 = 126;
const NOT_FOUND: u8 = 127;
const KILLED: u8 = 128 + 9;
const BROKEN_PIPE: u8 = 128 + 13;

pub async fn run(
    cx: &Context,
    sandbox: SandboxArgs,
    identity: Identity,
    command: CommandArgs,
) -> Result<u8> {
    let mut signals = Signals::catch()?;
    let sandbox = match create::create(cx, sandbox, identity, false, &mut signals).await {
        Ok((sandbox, _)) => sandbox,
        Err(error) => return signals.exit_code().ok_or(error),
    };
    let code = execute(cx, &sandbox, command, &mut signals).await;
    if let Err(error) = sandbox.destroy().await {
        output::warn(format_args!("cannot destroy {}: {error}", sandbox.id()));
    }
    code
}

pub async fn exec(cx: &Context, sandbox: &Sandbox, command: CommandArgs) -> Result<u8> {
    execute(cx, sandbox, command, &mut Signals::catch()?).await
}

async fn execute(
    cx: &Context,
    sandbox: &Sandbox,
    args: CommandArgs,
    signals: &mut Signals,
) -> Result<u8> {
    if args.tty {
        return live::in_terminal(cx, sandbox, args.start, &args.argv, signals).await;
    }
    let mut exec = sandbox
        .exec(args.argv)
        .credential_routes(args.start.credential_route)
        .merge_stderr(args.merge_stderr);
    exec = args.start.env.into_iter().fold(exec, |exec, (name, value)| exec.env(name, value));
    exec = args.start.user.into_iter().fold(exec, |exec, user| exec.user(user));
    exec = args.start.cwd.into_iter().fold(exec, |exec, cwd| exec.cwd(cwd));
    exec = args.start.timeout.into_iter().fold(exec, |exec, timeout| exec.timeout(timeout));
    exec = args.max_output.into_iter().fold(exec, |exec, bytes| exec.max_output(bytes));
    if args.interactive {
        exec = exec.stdin_from(tokio::io::stdin());
    }
    if !cx.output.json {
        exec = exec.max_output(0).stdout_to(tokio::io::stdout()).stderr_to(tokio::io::stderr());
    }

    let ended = exec.cancel_on(signals.arrival()).await;
    conclude(cx, ended, signals)
}

/// Says how a command ended, where its output has not, and gives the exit code.
pub fn conclude(cx: &Context, ended: Result<ExecResult>, signals: &Signals) -> Result<u8> {
    match ended {
        Ok(result) => {
            cx.output.show(&result, String::new)?;
            if !cx.output.json {
                explain(&result);
            }
            Ok(signals.exit_code().unwrap_or_else(|| exit_code(&result)))
        }
        Err(error) if is_broken_pipe(&error) => Ok(BROKEN_PIPE),
        Err(error) => {
            cx.output.error(&error);
            Ok(match error.code() {
                ErrorCode::ProgramNotFound => NOT_FOUND,
                ErrorCode::PermissionDenied
                | ErrorCode::FileNotFound
                | ErrorCode::NotADirectory => CANNOT_START,
                _ => CANNOT_RUN,
            })
        }
    }
}

fn explain(result: &ExecResult) {
    if !matches!(result.outcome, Outcome::Exited | Outcome::Signaled | Outcome::Cancelled) {
        output::warn(format_args!(
            "the command was killed after {:.1?}: {}",
            result.duration, result.outcome
        ));
    }
    // The output was shown as it came, so none of it is missing.
    for limit in result.limits_reached.iter().filter(|limit| **limit != Limit::MaxOutput) {
        output::warn(format_args!("{}", limit.explanation()));
    }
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
