//! How a command ended: the report of it, and the exit code.

use std::time::Duration;

use sandboxer_core::profile::Limit;
use sandboxer_core::{ErrorCode, ExecResult, Outcome, Result};

use super::Context;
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
