//! Copying a tree on two threads: one reads it while the other writes.

use std::fs::File;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use bytes::Bytes;
use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::tree::{Entry, Sink};

/// A batch is handed over once it has this many steps or bytes. To wake the writer for each would cost what is gained.
const MAX_STEPS: usize = 512;
const MAX_BYTES: usize = 512 << 10;

/// From this size on the writer copies a file itself, which shares its blocks where the filesystem can.
const LARGE: u64 = 128 << 10;

/// One call of a [`Sink`].
enum Step {
    Entry(Entry),
    Write(Bytes),
    Hole(u64),
    Splice(File, u64, SyncSender<Option<u64>>),
    EndFile,
}

/// Runs `read` on a sink that stands for the one which `make_sink` gives on another thread.
pub fn run<S: Sink, T>(
    make_sink: impl FnOnce() -> Result<S, Fault> + Send,
    read: impl FnOnce(&mut dyn Sink) -> Result<T, Fault>,
) -> Result<T, Fault> {
    let (batches, received) = mpsc::sync_channel(2);
    thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, || write(received, make_sink()?));
        let writer = writer.context(|| "cannot start a thread")?;
        let mut handover = Handover { batches, steps: Vec::new(), bytes: 0 };
        let read = read(&mut handover).and_then(|done| handover.flush().map(|()| done));
        drop(handover);
        // Its failure is the cause of the reader's.
        writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(read)
    })
}

fn write(batches: Receiver<Vec<Step>>, mut sink: impl Sink) -> Result<(), Fault> {
    for step in batches.into_iter().flatten() {
        match step {
            Step::Entry(entry) => sink.entry(entry)?,
            Step::Write(data) => sink.write(data)?,
            Step::Hole(length) => sink.hole(length)?,
            Step::Splice(file, limit, moved) => _ = moved.send(sink.splice(&file, limit)),
            Step::EndFile => sink.end_file()?,
        }
    }
    Ok(())
}

struct Handover {
    batches: SyncSender<Vec<Step>>,
    steps: Vec<Step>,
    bytes: usize,
}

impl Handover {
    fn push(&mut self, step: Step) -> Result<(), Fault> {
        self.steps.push(step);
        if self.steps.len() < MAX_STEPS && self.bytes < MAX_BYTES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> Result<(), Fault> {
        self.bytes = 0;
        self.batches.send(std::mem::take(&mut self.steps)).map_err(|_| Fault::cancelled())
    }
}

impl Sink for Handover {
    fn entry(&mut self, entry: Entry) -> Result<(), Fault> {
        self.push(Step::Entry(entry))
    }

    fn write(&mut self, data: Bytes) -> Result<(), Fault> {
        self.bytes += data.len();
        self.push(Step::Write(data))
    }

    fn hole(&mut self, length: u64) -> Result<(), Fault> {
        self.push(Step::Hole(length))
    }

    fn splice(&mut self, file: &File, limit: u64) -> Option<u64> {
        if limit < LARGE {
            return None;
        }
        let (moved, answer) = mpsc::sync_channel(1);
        // The copy of a descriptor shares its position.
        self.steps.push(Step::Splice(file.try_clone().ok()?, limit, moved));
        self.flush().ok()?;
        answer.recv().ok()?
    }

    fn end_file(&mut self) -> Result<(), Fault> {
        self.push(Step::EndFile)
    }
}
