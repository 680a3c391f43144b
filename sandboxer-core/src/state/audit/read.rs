//! Reading the audit log. A first pass notes where each request's two lines are, so no entry is held.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use jiff::Timestamp;
use serde::Deserialize;

use super::missed::Missed;
use super::{AuditEntry, Event, FILE, Line, VERSION};
use crate::model::options::AuditOptions;
use crate::state::Folder;
use crate::{Error, ErrorCode, Result};

/// How every line starts. Inside a JSON string its quotes would be escaped.
const LINE_START: &[u8] = br#"{"version":"#;

/// The entries of an audit log, from [`Audit::entries`](crate::Audit::entries). Each is read from the file when it is
/// asked for.
pub struct AuditEntries {
    folder: Folder,
    file: Option<File>,
    places: VecDeque<Place>,
    /// The requests that are counted and not yet in the log.
    missed: Option<AuditEntry>,
}

/// The bytes of the log that hold an entry's first line, and the line that ends it.
struct Place {
    first: Range<u64>,
    end: Option<Range<u64>>,
}

impl Folder {
    /// The requests that `options` choose, oldest first.
    pub fn audit(&self, options: &AuditOptions) -> Result<AuditEntries> {
        let is_wanted = |entry: &AuditEntry| options.since.is_none_or(|since| entry.time >= since);
        let file = match File::open(self.path().join(FILE)) {
            Err(_) if !self.path().join(FILE).exists() && self.path().is_dir() => None,
            file => Some(file.map_err(|error| self.failed("read", error))?),
        };
        let mut places = match &file {
            Some(file) => self.index(file, is_wanted)?,
            None => VecDeque::new(),
        };
        let mut missed = Missed::read(self).map(AuditEntry::from).filter(is_wanted);
        if let Some(tail) = options.tail {
            missed.take_if(|_| tail == 0);
            let kept = tail - usize::from(missed.is_some());
            places.drain(..places.len().saturating_sub(kept));
        }
        Ok(AuditEntries { folder: self.clone(), file, places, missed })
    }

    fn index(
        &self,
        log: &File,
        is_wanted: impl Fn(&AuditEntry) -> bool,
    ) -> Result<VecDeque<Place>> {
        let (mut places, mut unfinished) = (VecDeque::<Place>::new(), HashMap::<_, usize>::new());
        let mut start = 0;
        for line in BufReader::new(log).split(b'\n') {
            let line = line.map_err(|error| self.failed("read", error))?;
            let bytes = start..start + line.len() as u64;
            start = bytes.end + 1;
            let Some(Line { request, event, .. }) = self.parse_line(&line)? else {
                tracing::warn!(sandbox = %self.id(), "skipped a damaged line of the audit log");
                continue;
            };
            if matches!(event, Event::End(_)) {
                if let Some(index) = unfinished.remove(&request) {
                    places[index].end = Some(bytes);
                }
                continue;
            }
            let has_end = matches!(event, Event::Begin(_));
            if entry_of(event).is_some_and(|entry| is_wanted(&entry)) {
                unfinished.extend(has_end.then_some((request, places.len())));
                places.push_back(Place { first: bytes, end: None });
            }
        }
        Ok(places)
    }

    fn parse_line(&self, line: &[u8]) -> Result<Option<Line>> {
        // A full disk can leave half a line, to which the next one is then joined.
        let start = memchr::memmem::rfind(line, LINE_START);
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

/// The entry that a line starts.
fn entry_of(event: Event) -> Option<AuditEntry> {
    match event {
        Event::Begin(entry) => Some(AuditEntry { outcome: "unfinished".into(), ..*entry }),
        Event::End(_) => None,
        Event::Missed(missed) => Some(missed.into()),
        Event::Egress { unix_millis, destination, outcome, hint } => Some(AuditEntry {
            time: Timestamp::from_millisecond(unix_millis).unwrap_or_default(),
            destination: Some(destination),
            hint,
            outcome,
            ..AuditEntry::new("egress", None)
        }),
    }
}

impl AuditEntries {
    fn event_at(&self, bytes: Range<u64>) -> Result<Option<Event>> {
        let Some(file) = &self.file else { return Ok(None) };
        let mut line = vec![0; (bytes.end - bytes.start) as usize];
        file.read_exact_at(&mut line, bytes.start)
            .map_err(|error| self.folder.failed("read", error))?;
        Ok(self.folder.parse_line(&line)?.map(|line| line.event))
    }

    fn entry_at(&self, Place { first, end }: Place) -> Result<AuditEntry> {
        let mut entry = self.event_at(first)?.and_then(entry_of).ok_or_else(|| {
            let message = format!("the audit log of {} was rewritten", self.folder.id());
            Error::new(ErrorCode::StateCorrupt, message)
        })?;
        if let Some(bytes) = end
            && let Some(Event::End(end)) = self.event_at(bytes)?
        {
            entry.outcome = end.outcome;
            entry.duration = end.duration;
            entry.exit_code = end.exit_code;
            entry.signal = end.signal.or(entry.signal);
            entry.process_id = end.process_id.or(entry.process_id);
        }
        Ok(entry)
    }
}

impl Iterator for AuditEntries {
    type Item = Result<AuditEntry>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.places.pop_front() {
            Some(place) => Some(self.entry_at(place)),
            None => self.missed.take().map(Ok),
        }
    }
}
