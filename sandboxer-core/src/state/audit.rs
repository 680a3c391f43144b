//! The audit log: one JSON line before each request is looked at, and one when it has ended.
//!
//! Each line is a single `write` in append mode, so lines of several processes do not mix.
//!
//! A full disk must not keep out the request that would free it. Such a request is counted instead,
//! and the log tells of the count once it can.

mod entry;
mod missed;
mod read;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

pub use entry::AuditEntry;
use missed::Missed;
pub use read::AuditEntries;
use sandboxer_guest::plan::launch::AUDIT_LOG as FILE;
use serde::{Deserialize, Serialize};

use super::Folder;
use crate::model::units;
use crate::{Error, ErrorCode, ExecResult, Result};

const VERSION: u32 = 1;

/// What a line may need beyond its length, as a filesystem gives room in blocks.
const BLOCK: u64 = 16 << 10;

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
    pub fn begin(&self, mut entry: AuditEntry) -> Result<Pending> {
        entry.shorten();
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
}

#[test]
fn half_a_line_costs_no_other() {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::new(dir.path().into(), crate::SandboxId::random().unwrap());
    let first = folder.begin(AuditEntry::new("first", None)).unwrap();
    (&first.file).write_all(br#"{"version":1,"request":"ab"#).unwrap();
    first.end(Ok(())).unwrap();
    let _second = folder.begin(AuditEntry::new("second", None)).unwrap();
    let entries: Vec<_> = folder.audit(&Default::default()).unwrap().flatten().collect();
    let seen: Vec<_> = entries.iter().map(|entry| (&*entry.op, &*entry.outcome)).collect();
    assert_eq!(seen, [("first", "ok"), ("second", "unfinished")]);
}
