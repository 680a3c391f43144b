//! Noting what a pulled tree holds, on its way to a folder or a bundle.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use sandboxer_guest::error::{Context, Fault, FaultKind};
use sandboxer_guest::plan::apply::NewFile;
use sandboxer_guest::tree::bundle::{Blob, Writer};
use sandboxer_guest::tree::inventory::Kind;
use sandboxer_guest::tree::{self, Entry, Mtime, Sink};

use super::links;
use super::write::umask;
use crate::changes::{RelPath, Version, Versioner};
use crate::model::format_size;

static ZEROS: [u8; 64 << 10] = [0; _];

/// A file or a link of the tree. Its blob is where a [`Collector`] has put its contents.
pub struct Leaf {
    pub path: RelPath,
    pub new: NewFile,
    pub version: Version,
}

/// A sink that records each entry, narrows its mode by the umask, and marks links as a sandbox's.
pub struct Recorder<'a, S> {
    pub sink: S,
    pub leaves: Vec<Leaf>,
    /// All but the root, outermost first, each with its mode and time.
    pub folders: Vec<(RelPath, u32, Option<Mtime>)>,
    /// The innermost open folder. `None` before the first entry.
    folder: Option<RelPath>,
    /// The place of each leaf in `leaves`.
    places: HashMap<RelPath, usize>,
    /// The file that is being received, its mode and its time.
    file: Option<(RelPath, u32, Mtime)>,
    versioner: Versioner,
    /// Where its contents start, and where they end so far.
    start: u64,
    end: u64,
    /// Holes count too, since they are hashed.
    max_bytes: u64,
    umask: u32,
    unwanted: &'a AtomicBool,
}

impl<'a, S> Recorder<'a, S> {
    pub fn new(sink: S, max_bytes: u64, unwanted: &'a AtomicBool) -> Self {
        Self {
            sink,
            leaves: Vec::new(),
            folders: Vec::new(),
            folder: None,
            places: HashMap::new(),
            file: None,
            versioner: Versioner::default(),
            start: 0,
            end: 0,
            max_bytes,
            umask: umask(),
            unwanted,
        }
    }

    fn take(&mut self, data: &[u8]) {
        self.versioner.update(data);
        self.end += data.len() as u64;
    }

    fn finish(
        &mut self,
        path: RelPath,
        kind: Kind,
        mode: u32,
        modified: Mtime,
    ) -> Result<(), Fault> {
        let blob = Blob { kind, offset: self.start, length: self.end - self.start };
        self.start = self.end;
        let new = NewFile { blob, mode, modified: Some(modified), same_as: None };
        let version = self.versioner.finish(kind);
        self.add(Leaf { path, new, version })
    }

    fn add(&mut self, leaf: Leaf) -> Result<(), Fault> {
        if self.places.insert(leaf.path.clone(), self.leaves.len()).is_some() {
            return Err(malformed());
        }
        self.leaves.push(leaf);
        Ok(())
    }
}

fn malformed() -> Fault {
    Fault::lost("the peer sent a malformed tree")
}

impl<S: Sink> Sink for Recorder<'_, S> {
    fn entry(&mut self, mut entry: Entry) -> Result<(), Fault> {
        let name = entry.name().unwrap_or_default().as_bytes();
        let path = self.folder.as_ref().map(|folder| tree::join(folder, name)).unwrap_or_default();
        match &mut entry {
            Entry::Dir { mode, mtime, .. } => {
                *mode &= !self.umask;
                if self.folder.is_some() {
                    self.folders.push((path.clone(), *mode, Some(*mtime)));
                }
                self.folder = Some(path);
            }
            Entry::Up => self.folder.iter_mut().for_each(|it| it.truncate(tree::split(it).0.len())),
            Entry::File { mode, mtime, .. } => {
                *mode &= !self.umask;
                self.file = Some((path, *mode, *mtime));
            }
            Entry::Link { target, mtime, .. } => {
                *mtime = links::SANDBOX_MTIME;
                self.take(target.as_bytes());
                self.finish(path, Kind::Link, 0o777, links::SANDBOX_MTIME)?;
            }
            Entry::HardLink { first, .. } => {
                let first =
                    &self.leaves[*self.places.get(first.as_bytes()).ok_or_else(malformed)?];
                let new = NewFile { same_as: Some(first.path.clone()), ..first.new.clone() };
                self.add(Leaf { path, new, version: first.version })?;
            }
            Entry::Special { .. } => {}
        }
        self.sink.entry(entry)
    }

    fn write(&mut self, data: Bytes) -> Result<(), Fault> {
        self.take(&data);
        self.sink.write(data)
    }

    fn hole(&mut self, length: u64) -> Result<(), Fault> {
        let end = self.end.saturating_add(length);
        if end > self.max_bytes {
            let limit = format_size(self.max_bytes);
            let message = format!("the download has more than its limit of {limit}");
            return Err(Fault::new(FaultKind::TooLarge, message));
        }
        while self.end < end {
            // One message can stand for gigabytes.
            if self.unwanted.load(Ordering::Relaxed) {
                return Err(Fault::new(FaultKind::Cancelled, "the download was cancelled"));
            }
            self.take(&ZEROS[..(end - self.end).min(ZEROS.len() as u64) as usize]);
        }
        self.sink.hole(length)
    }

    fn end_file(&mut self) -> Result<(), Fault> {
        let (path, mode, modified) = self.file.take().ok_or_else(malformed)?;
        let kind = if mode & 0o100 == 0 { Kind::File } else { Kind::Executable };
        self.finish(path, kind, mode, modified)?;
        self.sink.end_file()
    }
}

/// Puts the contents of each file and the target of each link into a bundle, one after another.
pub struct Collector(pub Writer);

const CANNOT_WRITE: &str = "cannot write the download";

impl Sink for Collector {
    fn entry(&mut self, entry: Entry) -> Result<(), Fault> {
        match entry {
            Entry::Link { target, .. } => self.0.append(target.as_bytes()).context(|| CANNOT_WRITE),
            _ => Ok(()),
        }
    }

    fn write(&mut self, data: Bytes) -> Result<(), Fault> {
        self.0.append(&data).context(|| CANNOT_WRITE)
    }

    fn hole(&mut self, length: u64) -> Result<(), Fault> {
        self.0.skip(length).context(|| CANNOT_WRITE)
    }

    fn end_file(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}
