//! How a command ended.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxer_guest::wire::{Exit, Reached};
use serde::{Serialize, Serializer};

use super::capture::{self, Capture};
use super::{Limit, printable};
use crate::{Error, ErrorCode, Result};

/// How many lines of output an error quotes.
const QUOTED_LINES: usize = 10;

super::words! {
    /// One of a process's two streams of output.
    OutputStream {
        /// Standard output, or the process's terminal.
        Stdout,
        /// Standard error.
        Stderr,
    }
}

super::words! {
    /// Why a command ended.
    Outcome {
        /// The command exited, with any code.
        Exited,
        /// A signal killed the command.
        Signaled,
        /// The command ran past its timeout, and was killed with all that it had started.
        TimedOut,
        /// For lack of memory the kernel killed the command, or a child, after which it exited with 137.
        OutOfMemory,
        /// The caller cancelled the command, which was killed with all that it had started.
        Cancelled,
        /// The sandbox's time ran out while the command ran.
        Expired,
        /// The command wrote past `limits.min_free_disk`, and was killed with all that it had started.
        OutOfDisk,
    }
}

/// The end of a command that started. A non-zero exit and a timeout are results, not errors.
///
/// In JSON, `stdout` and `stderr` are the text views, with `stdout_base64` or `stderr_base64` beside
/// one that is not exact.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExecResult {
    /// Why the command ended.
    pub outcome: Outcome,
    /// The exit code, if the command exited.
    pub exit_code: Option<i32>,
    /// The signal that killed the command, if one did.
    pub signal: Option<i32>,
    /// What was kept of stdout: all of it, or the first and the last half of `max_output`, with the
    /// line `[... N bytes truncated ...]` between them.
    pub stdout: Vec<u8>,
    /// What was kept of stderr.
    pub stderr: Vec<u8>,
    /// How many bytes the command wrote to stdout.
    pub stdout_total: u64,
    /// How many bytes the command wrote to stderr.
    pub stderr_total: u64,
    /// Whether any bytes of stdout or stderr were not kept.
    pub truncated: bool,
    /// How long the command ran, not counting any pause for a snapshot.
    pub duration: Duration,
    /// The limits that the command ran into. Except for `max_output`, they are reported only if it
    /// failed.
    pub limits_reached: Vec<Limit>,
    /// If it failed: the last few connections that the sandbox was refused meanwhile, each with its fix.
    pub network_refusals: Vec<String>,
}

/// What is kept of a command's stdout and stderr.
pub(crate) struct Output {
    pub streams: [Capture; 2],
    is_cap_chosen: bool,
}

impl Output {
    pub fn new(cap: usize, is_cap_chosen: bool) -> Self {
        Self { streams: [Capture::new(cap), Capture::new(cap)], is_cap_chosen }
    }
}

impl ExecResult {
    pub(crate) fn new(exit: Exit, duration: Duration, reached: Reached, output: Output) -> Self {
        let (outcome, exit_code, signal) = match exit {
            Exit::Code(code) => (Outcome::Exited, Some(code.into()), None),
            Exit::Signal(signal) => (Outcome::Signaled, None, Some(signal.into())),
            Exit::OutOfMemory { was_child: true } => (Outcome::OutOfMemory, Some(137), None),
            Exit::OutOfMemory { was_child: false } => (Outcome::OutOfMemory, None, Some(9)),
            Exit::TimedOut => (Outcome::TimedOut, None, None),
            Exit::Cancelled => (Outcome::Cancelled, None, None),
            Exit::OutOfDisk => (Outcome::OutOfDisk, None, None),
        };
        let mut result = Self { exit_code, signal, ..Self::of_outcome(outcome, duration, output) };
        for (limit, is_reached) in
            [(Limit::Pids, reached.pids), (Limit::Shm, reached.shm), (Limit::Disk, reached.disk)]
        {
            if is_reached {
                result.limits_reached.push(limit);
            }
        }
        result
    }

    /// A result with neither an exit code nor a signal.
    pub(crate) fn of_outcome(outcome: Outcome, duration: Duration, output: Output) -> Self {
        let [stdout, stderr] = output.streams.map(Capture::finish);
        let truncated = stdout.is_cut || stderr.is_cut;
        let is_cut_unasked = truncated && !output.is_cap_chosen;
        Self {
            outcome,
            exit_code: None,
            signal: None,
            stdout: stdout.bytes,
            stderr: stderr.bytes,
            stdout_total: stdout.total,
            stderr_total: stderr.total,
            truncated,
            duration,
            limits_reached: if is_cut_unasked { vec![Limit::MaxOutput] } else { Vec::new() },
            network_refusals: Vec::new(),
        }
    }

    /// Whether the command exited with 0.
    pub fn ok(&self) -> bool {
        self.exit_code == Some(0)
    }

    /// Returns the result if it is [`ok`](Self::ok) and its output is whole, or cut to a `max_output`
    /// that the caller chose. Otherwise fails with `command_failed`, quoting the end of the output.
    pub fn check(self) -> Result<Self> {
        if self.ok() && !self.limits_reached.contains(&Limit::MaxOutput) {
            return Ok(self);
        }
        Err(Error::new(ErrorCode::CommandFailed, format!("the command {}", self.failure())))
    }

    /// [`stdout`](Self::stdout) as text: lossy, and with any cut marked.
    pub fn stdout_text(&self) -> String {
        capture::text(&self.stdout, self.stdout_total)
    }

    /// [`stderr`](Self::stderr) as text: lossy, and with any cut marked.
    pub fn stderr_text(&self) -> String {
        capture::text(&self.stderr, self.stderr_total)
    }

    /// How the command failed, worded to follow "the command".
    pub(crate) fn failure(&self) -> String {
        let said = if self.stderr.is_empty() { self.stdout_text() } else { self.stderr_text() };
        let Self { outcome, exit_code, signal, limits_reached, network_refusals, .. } = self;
        failure(*outcome, *exit_code, *signal, limits_reached, network_refusals, &said)
    }
}

/// How a command failed, and the end of what it `said`.
pub fn failure(
    outcome: Outcome,
    exit_code: Option<i32>,
    signal: Option<i32>,
    limits_reached: &[Limit],
    network_refusals: &[String],
    said: &str,
) -> String {
    let mut text: String = match (outcome, exit_code, signal) {
        (Outcome::OutOfMemory, ..) => "ran out of memory".into(),
        (Outcome::TimedOut, ..) => "timed out".into(),
        (Outcome::Expired, ..) => "was cut short by the sandbox's expiry".into(),
        (Outcome::OutOfDisk, ..) => "was killed for writing past limits.min_free_disk".into(),
        (_, Some(code), _) => format!("exited with {code}"),
        (_, _, Some(signal)) => format!("was killed by signal {signal}"),
        _ => "was cancelled".into(),
    };
    for limit in limits_reached {
        text.push_str("; ");
        text.push_str(limit.explanation());
    }
    for refusal in network_refusals {
        text.push_str("; ");
        text.push_str(refusal);
    }
    let last_lines: Vec<_> = said.trim_end().lines().rev().take(QUOTED_LINES).collect();
    for line in last_lines.into_iter().rev() {
        text.push_str("\n  ");
        text.push_str(&printable(line));
    }
    text
}

/// The end of a command that started.
#[derive(Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
struct Json {
    outcome: Outcome,
    exit_code: Option<i32>,
    signal: Option<i32>,
    /// What was kept, as text, with any cut marked.
    stdout: String,
    /// The bytes that were kept, if the text is not exact.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    stderr: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
    stdout_total: u64,
    stderr_total: u64,
    truncated: bool,
    /// In seconds.
    duration: f64,
    /// The limits that the command ran into, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    limits_reached: Option<Vec<Limit>>,
    /// If it failed: what the sandbox was refused of the network meanwhile, each with its fix.
    #[serde(skip_serializing_if = "Option::is_none")]
    network_refusals: Option<Vec<String>>,
}

impl Serialize for ExecResult {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { outcome, exit_code, signal, stdout_total, stderr_total, truncated, .. } = *self;
        let exact = |text: &str, bytes: &[u8]| {
            (text.as_bytes() != bytes).then(|| BASE64_STANDARD.encode(bytes))
        };
        let stdout = self.stdout_text();
        let stderr = self.stderr_text();
        Json {
            outcome,
            exit_code,
            signal,
            stdout_base64: exact(&stdout, &self.stdout),
            stdout,
            stderr_base64: exact(&stderr, &self.stderr),
            stderr,
            stdout_total,
            stderr_total,
            truncated,
            duration: self.duration.as_secs_f64(),
            limits_reached: Some(self.limits_reached.clone()).filter(|limits| !limits.is_empty()),
            network_refusals: Some(self.network_refusals.clone()).filter(|it| !it.is_empty()),
        }
        .serialize(serializer)
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for ExecResult {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "ExecResult".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        Json::json_schema(generator)
    }
}
