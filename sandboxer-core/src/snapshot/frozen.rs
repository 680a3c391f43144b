//! Trees that are written once, and then only read.
//!
//! Every file and folder in one can be read by its owner, or it could not be restored. The true modes of
//! those that could not are in a list beside the tree.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::tree::bundle::{self, Writer};
use sandboxer_guest::tree::{Entry, Poured, Sink, Source, Tally, Unpack, join, split, transfer};

use crate::Result;
use crate::changes::RelPath;
use crate::host::unprivileged_id;
use crate::model::Listener;
use crate::workspace::bounded;

/// The paths whose mode keeps their owner out, each with that mode, and each after all that is in it.
pub(crate) type Locked = Vec<(RelPath, u32)>;

/// Writes a tree at `to`, for the user that a workload is on this host, so that an overlay can show it.
pub(crate) fn freeze(
    source: &mut dyn Source,
    to: &Path,
    max_bytes: u64,
    listener: &Listener,
    unwanted: &AtomicBool,
) -> Result<Tally, Fault> {
    let mut unpack = Unpack::new(to)?;
    if let Ok(Some(id)) = unprivileged_id() {
        unpack = unpack.owned_by(id, id);
    }
    let mut sink = Unlocking { unpack, tracker: PathTracker::default(), locked: Locked::new() };
    let tally =
        transfer(source, &mut sink, bounded("the snapshot", max_bytes, listener, unwanted))?;
    write_locked(to, sink.locked).context(|| format!("cannot write {to:?}"))?;
    Ok(tally)
}

/// Makes a frozen tree of one that was moved to `tree`, and gives the bytes in its files.
pub(crate) fn freeze_in_place(tree: &Path) -> Result<u64> {
    let owner = unprivileged_id().ok().flatten();
    let (mut locked, mut bytes) = (Locked::new(), 0);
    // The true mode of each file that has been unlocked, for its other names.
    let mut modes = HashMap::new();
    let mut pending = vec![PathBuf::new()];
    while let Some(relative) = pending.pop() {
        let path = tree.join(&relative);
        // A path may be too long to name. It is then kept as it is.
        let Ok(found) = path.symlink_metadata() else { continue };
        let needed = if found.is_dir() { 0o500 } else { 0o400 };
        if !found.is_symlink() && found.mode() & needed != needed {
            let _ = fs::set_permissions(&path, Permissions::from_mode(found.mode() | needed));
            modes.insert(found.ino(), found.mode() & 0o1777);
        }
        if let Some(mode) = modes.get(&found.ino()) {
            locked.push((relative.as_os_str().as_bytes().into(), *mode));
        }
        if owner.is_some_and(|id| id != found.uid()) {
            let _ = lchown(&path, owner, owner);
        }
        if found.is_file() {
            bytes += found.len().min(found.blocks() * 512) / found.nlink();
        } else if found.is_dir() {
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            pending.extend(entries.map(|entry| relative.join(entry.file_name())));
        }
    }
    write_locked(tree, locked).context(|| format!("cannot write {tree:?}"))?;
    Ok(bytes)
}

/// Writes the list of true modes beside `tree`. `locked` has each folder before what is in it.
fn write_locked(tree: &Path, mut locked: Locked) -> io::Result<()> {
    // The root gets no such mode back: commands could not start in it.
    locked.retain(|(path, _)| !path.is_empty());
    locked.reverse();
    if locked.is_empty() {
        return Ok(());
    }
    Writer::new(File::create(tree.with_extension("modes"))?).seal(&locked).map(drop)
}

/// The modes that a copy of the frozen tree at `tree` has to be given.
pub(crate) fn locked(tree: &Path) -> Result<Locked> {
    let path = tree.with_extension("modes");
    match File::open(&path).and_then(|file| bundle::index(&file)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Locked::new()),
        locked => Ok(locked.context(|| format!("cannot read {path:?}"))?),
    }
}

/// Tracks the path of each entry of a tree, as the entries go by.
#[derive(Default)]
struct PathTracker {
    /// The innermost open folder. `None` before the first entry.
    folder: Option<RelPath>,
}

impl PathTracker {
    /// The path of `entry` and its mode, if it has one.
    fn step<'e>(&mut self, entry: &'e mut Entry) -> Option<(RelPath, &'e mut u32)> {
        let is_folder = matches!(entry, Entry::Dir { .. });
        match entry {
            Entry::Dir { name, mode, .. } | Entry::File { name, mode, .. } => {
                let path = self.folder.as_ref().map(|folder| join(folder, name.as_bytes()));
                let path = path.unwrap_or_default();
                if is_folder {
                    self.folder = Some(path.clone());
                }
                Some((path, mode))
            }
            Entry::Up => {
                if let Some(folder) = &mut self.folder {
                    folder.truncate(split(folder).0.len());
                }
                None
            }
            _ => None,
        }
    }
}

/// A sink that makes each entry readable by its owner, and notes the true mode.
struct Unlocking {
    unpack: Unpack,
    tracker: PathTracker,
    locked: Locked,
}

impl Sink for Unlocking {
    fn entry(&mut self, mut entry: Entry) -> Result<(), Fault> {
        let needed = if matches!(entry, Entry::Dir { .. }) { 0o500 } else { 0o400 };
        if let Some((path, mode)) = self.tracker.step(&mut entry)
            && *mode & needed != needed
        {
            self.locked.push((path, *mode & 0o1777));
            *mode |= needed;
        }
        self.unpack.entry(entry)
    }

    fn write(&mut self, data: Bytes) -> Result<(), Fault> {
        self.unpack.write(data)
    }

    fn hole(&mut self, length: u64) -> Result<(), Fault> {
        self.unpack.hole(length)
    }

    fn splice(&mut self, file: &File, limit: u64) -> Option<u64> {
        self.unpack.splice(file, limit)
    }

    fn end_file(&mut self) -> Result<(), Fault> {
        self.unpack.end_file()
    }
}

/// A source that reads a frozen tree, with the true modes.
pub(crate) struct Thawed<S> {
    source: S,
    tracker: PathTracker,
    locked: HashMap<RelPath, u32>,
}

impl<S> Thawed<S> {
    pub fn new(tree: &Path, source: S) -> Result<Self> {
        Ok(Self {
            source,
            tracker: PathTracker::default(),
            locked: locked(tree)?.into_iter().collect(),
        })
    }
}

impl<S: Source> Source for Thawed<S> {
    fn entry(&mut self) -> Result<Entry, Fault> {
        let mut entry = self.source.entry()?;
        if let Some((path, mode)) = self.tracker.step(&mut entry) {
            *mode = self.locked.get(&path).copied().unwrap_or(*mode);
        }
        Ok(entry)
    }

    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        self.source.pour(sink)
    }
}
