//! The audit log: one JSON line before each request is looked at, and one when it has ended.
//!
//! Each line is a single `write` in append mode, so lines of several processes do not mix.
//!
//! A full disk must not keep out the request that would free it. Such a request is counted instead,
//! and the log tells of the count once it can.

mod missed;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use missed::Missed;
use sandboxer_guest::plan::launch::AUDIT_LOG as FILE;
use serde::{Deserialize, Serialize};

use super::Folder;
use crate::model::{NetworkMode, units};
use crate::{Error, ErrorCode, ExecResult, Identity, Result};

const VERSION: u32 = 1;

/// What a line may need beyond its length, as a filesystem gives room in blocks.
const BLOCK: u64 = 16 << 10;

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
    /// What was asked: the name of the method, `setup`, `egress` for a connection of the workload's,
    /// or `missed` for requests that a full disk kept out of the log.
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
    /// The host and port that the workload asked for, or the name that it looked up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// Why that failed, or was refused and how to allow it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// The mode that `set_network` asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkMode>,
    /// The entries of `network.allow` that it gave or added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<String>>,
    /// The entries that it removed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<String>,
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
    /// How many requests were served, up to this time, with no room to log them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missed: Option<u64>,
}

impl From<Missed> for AuditEntry {
    fn from(Missed { count, time }: Missed) -> Self {
        let outcome = ErrorCode::NoSpace.as_str().into();
        Self { time, outcome, missed: Some(count), ..Self::new("missed", None) }
    }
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
    Missed(Missed),
    /// The gateway writes these.
    Egress {
        unix_millis: i64,
        destination: String,
        outcome: String,
        hint: Option<String>,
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
    folder: Folder,
    /// The request's first line, if there was no room for that.
    unwritten: Option<Vec<u8>>,
    op: String,
    request: String,
    began: Instant,
    process_id: Option<String>,
    outcome: &'static str,
    exit_code: Option<i32>,
    signal: Option<i32>,
}

impl Pending {
    pub fn end<T>(mut self, result: Result<T>) -> Result<T> {
        self.outcome = result.as_ref().map_or_else(|error| error.code().as_str(), |_| "ok");
        result
    }

    pub fn end_exec(mut self, result: Result<ExecResult>) -> Result<ExecResult> {
        let Ok(ran) = &result else { return self.end(result) };
        self.outcome = ran.outcome.as_str();
        self.exit_code = ran.exit_code;
        self.signal = ran.signal;
        result
    }

    /// Names the process that the request has started.
    pub fn set_process(&mut self, id: &str) {
        self.process_id = Some(id.into());
    }

    /// The request has happened, so its caller gets the result even if the log cannot.
    fn finish(&mut self) -> io::Result<()> {
        let Self { outcome, exit_code, signal, .. } = *self;
        tracing::debug!(sandbox = %self.folder.id(), op = %self.op, %outcome, exit_code, signal, "request ended");
        if let Some(begin) = self.unwritten.take() {
            // The request itself may have made room.
            if self.folder.append(&self.file, &begin).is_err() {
                return Ok(());
            }
            Missed::add(&self.folder, -1)?;
        }
        let end = End {
            process_id: self.process_id.take(),
            outcome: outcome.into(),
            exit_code,
            signal,
            duration: Some(self.began.elapsed()),
        };
        self.folder.append(&self.file, &line(&self.request, Event::End(end))?)
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Err(error) = self.finish() {
            tracing::warn!(sandbox = %self.folder.id(), %error, "cannot finish an entry of the audit log");
        }
    }
}

fn line(request: &str, event: Event) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Line { version: VERSION, request: request.into(), event })?;
    line.push(b'\n');
    Ok(line)
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Folder {
    /// Logs a request, or counts it if the disk is full. One that can be neither must not be served.
    pub fn begin(&self, entry: AuditEntry) -> Result<Pending> {
        let file =
            File::options().append(true).create(true).mode(0o600).open(self.path().join(FILE));
        let file = file.map_err(|error| self.failed("write", error))?;
        let failed =
            |error| Error::os(format_args!("cannot write the audit log of {}", self.id()), error);
        let request = format!("{:016x}", crate::model::random()?);
        let op = entry.op.clone();
        let begin = line(&request, Event::Begin(Box::new(entry))).map_err(failed)?;
        let _ = self.refill_reserve();

        let logged =
            Missed::flush(self, |missed| self.append(&file, &line("", Event::Missed(missed))?))
                .and_then(|()| self.append(&file, &begin));
        let unwritten = match logged {
            Ok(()) => None,
            Err(error) if is_full(&error) => {
                Missed::add(self, 1).map_err(failed)?;
                Some(begin)
            }
            Err(error) => return Err(failed(error)),
        };
        Ok(Pending {
            file,
            folder: self.clone(),
            unwritten,
            op,
            request,
            began: Instant::now(),
            process_id: None,
            outcome: ErrorCode::Cancelled.as_str(),
            exit_code: None,
            signal: None,
        })
    }

    fn append(&self, mut log: &File, line: &[u8]) -> io::Result<()> {
        match log.write_all(line) {
            Err(error)
                if is_full(&error) && self.borrow_from_reserve(line.len() as u64 + BLOCK) =>
            {
                log.write_all(line)
            }
            written => written,
        }
    }

    /// Logs a change that may be made even if its end is never seen. If dropped, it is `unfinished`.
    pub fn begin_change(&self, entry: AuditEntry) -> Result<Pending> {
        let mut pending = self.begin(entry)?;
        pending.outcome = "unfinished";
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
                    let Some(index) = unfinished.remove(&request) else { continue };
                    let entry = &mut entries[index];
                    entry.outcome = end.outcome;
                    entry.duration = end.duration;
                    entry.exit_code = end.exit_code;
                    entry.signal = end.signal.or(entry.signal);
                    entry.process_id = end.process_id.or(entry.process_id.take());
                }
                Some(Line { event: Event::Missed(missed), .. }) => entries.push(missed.into()),
                Some(Line {
                    event: Event::Egress { unix_millis, destination, outcome, hint },
                    ..
                }) => {
                    entries.push(AuditEntry {
                        time: Timestamp::from_millisecond(unix_millis).unwrap_or_default(),
                        destination: Some(destination),
                        hint,
                        outcome,
                        ..AuditEntry::new("egress", None)
                    });
                }
                None => {
                    tracing::warn!(sandbox = %self.id(), "skipped a damaged line of the audit log")
                }
            }
        }
        entries.extend(Missed::read(self).map(AuditEntry::from));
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
    let folder = Folder::new(dir.path().into(), crate::SandboxId::random().unwrap());
    let first = folder.begin(AuditEntry::new("first", None)).unwrap();
    (&first.file).write_all(br#"{"version":1,"request":"ab"#).unwrap();
    first.end(Ok(())).unwrap();
    let _second = folder.begin(AuditEntry::new("second", None)).unwrap();
    let entries = folder.audit().unwrap();
    let seen: Vec<_> = entries.iter().map(|entry| (&*entry.op, &*entry.outcome)).collect();
    assert_eq!(seen, [("first", "ok"), ("second", "unfinished")]);
}
