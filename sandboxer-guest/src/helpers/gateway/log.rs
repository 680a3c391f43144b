//! The gateway's lines in the sandbox's audit log, at a rate that no workload can raise.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use super::policy::Refusal;
use crate::plan::egress::Destination;
use crate::plan::launch::AUDIT_LOG;

/// Within one period, a destination is logged once for each outcome.
const PERIOD: Duration = Duration::from_secs(60);
const MAX_DESTINATIONS: usize = 100;
/// Once a gateway has written this much, it names no more destinations.
const MAX_BYTES: usize = 64 << 20;
/// How many refusals are kept for the results of commands.
const MAX_RECENT: usize = 8;

/// A line of the audit log, as the host reads it. It belongs to no request.
#[derive(Serialize)]
struct Line<'a> {
    version: u8,
    request: &'a str,
    egress: Egress<'a>,
}

#[derive(Serialize)]
struct Egress<'a> {
    unix_millis: u64,
    destination: &'a str,
    outcome: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    hint: Option<&'a str>,
}

pub struct Log {
    file: File,
    written: Cell<usize>,
    seen: RefCell<(Instant, HashMap<&'static str, HashSet<String>>)>,
    recent: RefCell<VecDeque<(Instant, String)>>,
}

impl Log {
    /// Opens the audit log in the working directory.
    pub fn open() -> io::Result<Self> {
        File::options().append(true).create(true).mode(0o600).open(AUDIT_LOG).map(Self::new)
    }

    fn new(file: File) -> Self {
        let seen = RefCell::new((Instant::now(), HashMap::new()));
        Self { file, written: Cell::default(), seen, recent: RefCell::default() }
    }

    pub fn connected(&self, destination: &Destination) {
        self.note(&destination.to_string(), "ok", None);
    }

    pub fn failed(&self, destination: &Destination, why: String) {
        self.note(&destination.to_string(), "io", Some(&why));
    }

    pub fn refused(&self, Refusal { destination, hint }: &Refusal) {
        let mut recent = self.recent.borrow_mut();
        recent.retain(|(_, known)| known != hint);
        recent.truncate(MAX_RECENT - 1);
        recent.push_front((Instant::now(), hint.clone()));
        self.note(destination, "not_granted", Some(hint));
    }

    /// The hints of the latest refusals, oldest first.
    pub fn refusals_within(&self, time: Duration) -> Vec<String> {
        let recent = self.recent.borrow();
        let within = recent.iter().rev().filter(|(at, _)| at.elapsed() <= time);
        within.map(|(_, hint)| hint.clone()).collect()
    }

    fn note(&self, destination: &str, outcome: &'static str, hint: Option<&str>) {
        let (since, seen) = &mut *self.seen.borrow_mut();
        if since.elapsed() > PERIOD {
            (*since, *seen) = (Instant::now(), HashMap::new());
        }
        let seen = seen.entry(outcome).or_default();
        let has_room = seen.len() < MAX_DESTINATIONS && self.written.get() < MAX_BYTES;
        let (destination, hint) = if has_room { (destination, hint) } else { ("(others)", None) };
        if seen.insert(destination.into()) {
            let unix_millis =
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
            let egress = Egress { unix_millis, destination, outcome, hint };
            if let Ok(line) = serde_json::to_string(&Line { version: 1, request: "", egress }) {
                self.written.update(|bytes| bytes + line.len());
                // In one write, so that `O_APPEND` keeps it whole among the host's lines.
                let _ = (&self.file).write_all((line + "\n").as_bytes());
            }
        }
    }
}

#[test]
fn a_log_that_has_had_its_share_names_no_more_destinations() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let log = Log::new(file.reopen().unwrap());
    log.written.set(MAX_BYTES - 1);
    for name in ["a.org", "b.org", "c.org"] {
        log.refused(&Refusal { destination: name.into(), hint: name.into() });
    }
    let text = std::fs::read_to_string(file.path()).unwrap();
    let lines: Vec<_> = text.lines().collect();
    assert!(
        matches!(lines[..], [first, rest] if first.contains("a.org") && rest.contains("(others)"))
    );
    assert_eq!(log.refusals_within(PERIOD).len(), 3);
}
