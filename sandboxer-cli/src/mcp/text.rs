//! Results as text for a model, within a size that its context can take.

use std::fmt::Write;

use sandboxer_core::profile::Limit;
use sandboxer_core::{Error, ExecResult, Outcome};

/// The most bytes in an answer, but for its notes.
pub const MAX_ANSWER: usize = 32 << 10;

pub fn of_error(error: &Error) -> String {
    let hint = error.hint().map(|hint| format!("; {hint}")).unwrap_or_default();
    cut(format!("{}: {}{hint}", error.code(), error.message()), "the rest is left out")
}

/// Keeps the whole lines that fit, and says how to get the `rest`.
pub fn cut(mut text: String, rest: &str) -> String {
    if text.len() > MAX_ANSWER {
        let whole = text.len();
        let fitting = (0..=MAX_ANSWER).rfind(|end| text.is_char_boundary(*end)).unwrap_or(0);
        text.truncate(text[..fitting].rfind('\n').unwrap_or(fitting));
        let _ = write!(text, "\n[{} of {whole} bytes are shown; {rest}]", text.len());
    }
    text
}

/// The output, and on a line of its own what follows it.
pub fn noted(output: &str, note: &str) -> String {
    let gap = if output.is_empty() || output.ends_with('\n') { "" } else { "\n" };
    format!("{output}{gap}[{note}]")
}

/// How a command ended, and what it ran into.
pub fn ending(result: &ExecResult) -> String {
    let mut notes = vec![match (result.outcome, result.exit_code, result.signal) {
        (Outcome::Exited, Some(code), _) => format!("exit code {code}"),
        (Outcome::Signaled, _, Some(signal)) => format!("killed by signal {signal}"),
        (Outcome::TimedOut, ..) => {
            "timed out and was killed; raise `timeout`, or use `spawn`".into()
        }
        (outcome, ..) => format!("killed: {outcome}"),
    }];
    let reached = result.limits_reached.iter().filter(|limit| **limit != Limit::MaxOutput);
    notes.extend(reached.map(|limit| limit.explanation().to_owned()));
    notes.extend(result.network_refusals.iter().cloned());
    notes.join("; ")
}
