//! The gateway's lines in the sandbox's audit log, at a rate that no workload can raise.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;

use crate::plan::egress::Destination;
use crate::plan::launch::AUDIT_LOG;

/// Within one period, a destination is logged once for each outcome.
const PERIOD: Duration = Duration::from_secs(60);
const MAX_DESTINATIONS: usize = 100;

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
}

pub struct Log {
    file: File,
    seen: RefCell<(Instant, HashMap<&'static str, HashSet<String>>)>,
}

impl Log {
    /// Opens the audit log in the working directory.
    pub fn open() -> io::Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(AUDIT_LOG)?;
        Ok(Self { file, seen: RefCell::new((Instant::now(), HashMap::new())) })
    }

    pub fn note(&self, destination: &Destination, outcome: &'static str) {
        let (since, seen) = &mut *self.seen.borrow_mut();
        if since.elapsed() > PERIOD {
            (*since, *seen) = (Instant::now(), HashMap::new());
        }
        let seen = seen.entry(outcome).or_default();
        let destination =
            if seen.len() < MAX_DESTINATIONS { destination.to_string() } else { "(others)".into() };
        if seen.insert(destination.clone()) {
            let unix_millis =
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
            let egress = Egress { unix_millis, destination: &destination, outcome };
            if let Ok(line) = serde_json::to_string(&Line { version: 1, request: "", egress }) {
                // In one write, so that `O_APPEND` keeps it whole among the host's lines.
                let _ = (&self.file).write_all((line + "\n").as_bytes());
            }
        }
    }
}
