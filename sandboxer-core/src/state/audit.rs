//! The audit log: one JSON line before each request is looked at, and one when it has ended.
//!
//! Each line is a single `write` in append mode, so lines of several processes do not mix.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use sandboxer_guest::launch::AUDIT_LOG as FILE;
use serde::{Deserialize, Serialize};

use super::Folder;
use crate::{Error, ErrorCode, ExecResult, Identity, Process, Result, SandboxId, units};

const VERSION: u32 = 1;

/// How every line starts. Inside a JSON string its quotes would be escaped.
const LINE_START: &[u8] = br#"{"version":"#;

/// A request and how it ended. It never holds a variable's value, stdin, output or file contents.
///
/// Bytes of an argument or a path that are not UTF-8 appear as `\xNN`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AuditEntry {
    /// When the request came.
    pub time: Timestamp,
    /// What was asked: the name of the method, `setup`, or `egress` for a connection through the proxy.
    pub op: String,
    /// The identity that the request gave. An operator's request has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<Identity>,
    /// The member who made it, unless the owner did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<String>,
    /// The command.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub argv: Vec<String>,
    /// The folder that the command was to start in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// The names of the variables that the request set.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env_names: Vec<String>,
    /// The routes that it named.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub credential_routes: Vec<String>,
    /// The account that it named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The path inside.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The path on the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_path: Option<String>,
    /// The snapshot that it named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// The background process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_id: Option<String>,
    /// The member who was granted or revoked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grantee: Option<String>,
    /// Whether the grant was with sudo.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sudo: Option<bool>,
    /// The port inside that was forwarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The host and port that the workload asked the proxy for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// The time to live that it asked for.
    #[serde(with = "units::seconds", skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Duration>,
    /// `ok`, a command's outcome, an error's code, or `unfinished`: still going, or its caller died.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub outcome: String,
    /// The command's exit code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The signal that ended the command, or that a `kill` sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// How long the request took.
    #[serde(with = "units::seconds", skip_serializing_if = "Option::is_none")]
    pub duration: Option<Duration>,
}

impl AuditEntry {
    pub(crate) fn new(op: &str, identity: Option<&Identity>) -> Self {
        Self {
            time: Timestamp::now(),
            op: op.into(),
            identity: identity.cloned(),
            ..Self::default()
        }
    }

    /// An argument or a path, as the log holds it.
    pub(crate) fn text(text: impl AsRef<std::ffi::OsStr>) -> String {
        let chunks = text.as_ref().as_encoded_bytes().utf8_chunks();
        chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
    }
}

#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    /// Pairs the two lines of a request.
    request: String,
    #[serde(flatten)]
    event: Event,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Event {
    Begin(Box<AuditEntry>),
    End(End),
    /// The gateway writes these.
    Egress {
        unix_millis: i64,
        destination: String,
        outcome: String,
    },
}

#[derive(Serialize, Deserialize)]
struct End {
    #[serde(skip_serializing_if = "Option::is_none")]
    process_id: Option<String>,
    outcome: String,
    exit_code: Option<i32>,
    signal: Option<i32>,
    #[serde(with = "units::seconds")]
    duration: Option<Duration>,
}

/// A request that is in the log without an end. If it is dropped, it was cancelled.
pub(crate) struct Pending {
    file: File,
    sandbox: SandboxId,
    op: String,
    request: String,
    began: Instant,
    process_id: Option<String>,
    outcome: (&'static str, Option<i32>, Option<i32>),
}

impl Pending {
    pub fn end<T>(mut self, result: Result<T>) -> Result<T> {
        self.outcome.0 = result.as_ref().map_or_else(|error| error.code().as_str(), |_| "ok");
        result
    }

    pub fn end_exec(mut self, result: Result<ExecResult>) -> Result<ExecResult> {
        let Ok(ran) = &result else { return self.end(result) };
        self.outcome = (ran.outcome.as_str(), ran.exit_code, ran.signal);
        result
    }

    pub fn end_spawn(mut self, result: Result<Process>) -> Result<Process> {
        self.process_id = result.as_ref().ok().map(|process| process.id().into());
        self.end(result)
    }

    fn append(&self, event: Event) -> io::Result<()> {
        let line = Line { version: VERSION, request: self.request.clone(), event };
        let mut line = serde_json::to_vec(&line)?;
        line.push(b'\n');
        (&self.file).write_all(&line)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let ((outcome, exit_code, signal), duration) = (self.outcome, Some(self.began.elapsed()));
        let (sandbox, op) = (&self.sandbox, &self.op);
        tracing::debug!(%sandbox, %op, %outcome, exit_code, signal, "request ended");
        // The request has happened, so its caller gets the result even if the log cannot.
        if let Err(error) = self.append(Event::End(End {
            process_id: self.process_id.clone(),
            outcome: outcome.into(),
            exit_code,
            signal,
            duration,
        })) {
            tracing::warn!(%sandbox, %error, "cannot finish an entry of the audit log");
        }
    }
}

impl Folder {
    /// Logs a request. One that cannot be logged must not be served.
    pub fn begin(&self, entry: AuditEntry) -> Result<Pending> {
        let file =
            File::options().append(true).create(true).mode(0o600).open(self.path().join(FILE));
        let mut pending = Pending {
            file: file.map_err(|error| self.failed("write", error))?,
            sandbox: self.id().clone(),
            op: entry.op.clone(),
            request: format!("{:016x}", crate::id::random()?),
            began: Instant::now(),
            process_id: None,
            outcome: (ErrorCode::Cancelled.as_str(), None, None),
        };
        match pending.append(Event::Begin(Box::new(entry))) {
            Ok(()) => Ok(pending),
            Err(error) => {
                pending.outcome.0 = ErrorCode::Io.as_str();
                Err(Error::os(format_args!("cannot write the audit log of {}", self.id()), error))
            }
        }
    }

    /// The same for a change that may be made even if its end is never seen.
    pub fn begin_change(&self, entry: AuditEntry) -> Result<Pending> {
        let mut pending = self.begin(entry)?;
        pending.outcome.0 = "unfinished";
        Ok(pending)
    }

    /// Every request, oldest first.
    pub fn audit(&self) -> Result<Vec<AuditEntry>> {
        let file = match File::open(self.path().join(FILE)) {
            Err(_) if !self.path().join(FILE).exists() && self.path().is_dir() => {
                return Ok(Vec::new());
            }
            file => file.map_err(|error| self.failed("read", error))?,
        };
        let (mut entries, mut unfinished) = (Vec::new(), HashMap::new());
        for line in BufReader::new(file).split(b'\n') {
            let line = line.map_err(|error| self.failed("read", error))?;
            match self.parse_line(&line)? {
                Some(Line { request, event: Event::Begin(entry), .. }) => {
                    unfinished.insert(request, entries.len());
                    entries.push(AuditEntry { outcome: "unfinished".into(), ..*entry });
                }
                Some(Line { request, event: Event::End(end), .. }) => {
                    if let Some(entry) =
                        unfinished.remove(&request).map(|index| &mut entries[index])
                    {
                        (entry.outcome, entry.duration) = (end.outcome, end.duration);
                        (entry.exit_code, entry.signal) =
                            (end.exit_code, end.signal.or(entry.signal));
                        entry.process_id = end.process_id.or(entry.process_id.take());
                    }
                }
                Some(Line {
                    event: Event::Egress { unix_millis, destination, outcome }, ..
                }) => {
                    let (time, destination) = (
                        Timestamp::from_millisecond(unix_millis).unwrap_or_default(),
                        Some(destination),
                    );
                    entries.push(AuditEntry {
                        time,
                        destination,
                        outcome,
                        ..AuditEntry::new("egress", None)
                    });
                }
                None => {
                    tracing::warn!(sandbox = %self.id(), "skipped a damaged line of the audit log")
                }
            }
        }
        Ok(entries)
    }

    fn parse_line(&self, line: &[u8]) -> Result<Option<Line>> {
        // A full disk can leave half a line, to which the next one is then joined.
        let start = line.windows(LINE_START.len()).rposition(|window| window == LINE_START);
        let Some(line) = start.map(|start| &line[start..]) else { return Ok(None) };
        let mut version = serde_json::Deserializer::from_slice(&line[LINE_START.len()..]);
        match u32::deserialize(&mut version) {
            Ok(version) if version > VERSION => {
                let message = format!("the audit log of {} has version {version}", self.id());
                Err(Error::new(ErrorCode::StateTooNew, message).with_hint("upgrade sandboxer"))
            }
            _ => Ok(serde_json::from_slice(line).ok()),
        }
    }
}

#[test]
fn half_a_line_costs_no_other() {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::new(dir.path().into(), SandboxId::random().unwrap());
    let first = folder.begin(AuditEntry::new("first", None)).unwrap();
    (&first.file).write_all(br#"{"version":1,"request":"ab"#).unwrap();
    first.end(Ok(())).unwrap();
    let _second = folder.begin(AuditEntry::new("second", None)).unwrap();
    let entries = folder.audit().unwrap();
    let seen: Vec<_> = entries.iter().map(|entry| (&*entry.op, &*entry.outcome)).collect();
    assert_eq!(seen, [("first", "ok"), ("second", "unfinished")]);
}
