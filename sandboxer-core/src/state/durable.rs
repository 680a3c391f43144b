//! Getting files onto the disk, so that they survive a loss of power.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

/// The kernel merges the flushes and the journal commits of calls to `fsync` that wait together.
const SYNC_THREADS: usize = 16;

/// With this many files, an `fsync` for each takes many times as long as one `syncfs` on an idle disk.
const MANY_FILES: usize = 256;

/// About what a disk writes in the time that one `fsync` takes.
const BYTES_PER_FSYNC: u64 = 64 << 10;

/// What a loss of power may leave of a file that has just been replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    /// Anything, including an empty file, until the kernel has written it back.
    Unsynced,
    /// The old contents or the new.
    OldOrNew,
    /// The new contents.
    Synced,
}

/// Replaces a private file by way of `PATH.new`, so that a reader sees the old contents or the new.
pub(crate) fn replace_file(path: &Path, contents: &[u8], durability: Durability) -> io::Result<()> {
    let mut next = path.as_os_str().to_owned();
    next.push(".new");
    let replace = || {
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&next)?;
        file.write_all(contents)?;
        // Otherwise the rename can reach the disk before the contents do.
        if durability != Durability::Unsynced {
            file.sync_data()?;
        }
        fs::rename(&next, path)
    };
    replace().inspect_err(|_| _ = fs::remove_file(&next))?;
    match (durability, path.parent()) {
        (Durability::Synced, Some(folder)) => sync(folder),
        _ => Ok(()),
    }
}

/// Syncs the contents of a file, or the names in a folder.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Syncs `root` and all that is in it, and does not wait long for what other programs have written.
/// It stops early once `unwanted` is raised.
pub(crate) fn sync_tree(root: &Path, unwanted: &AtomicBool) -> io::Result<()> {
    let sync_filesystem = || Ok(rustix::fs::syncfs(File::open(root)?)?);
    let synced = files_and_folders(root).and_then(|paths| {
        if is_syncfs_quicker(paths.len(), unwritten_bytes) {
            sync_filesystem()
        } else {
            sync_each(&paths, unwanted)
        }
    });
    match synced.as_ref().map_err(io::Error::kind) {
        // `fsync` needs an open file, and a path can be too long to open.
        Err(io::ErrorKind::InvalidFilename | io::ErrorKind::PermissionDenied) => sync_filesystem(),
        _ => synced,
    }
}

/// `syncfs` waits for every program's data, so it pays only for many files when little is unwritten.
fn is_syncfs_quicker(files: usize, unwritten_bytes: impl FnOnce() -> Option<u64>) -> bool {
    files >= MANY_FILES
        && unwritten_bytes().is_some_and(|bytes| bytes <= files as u64 * BYTES_PER_FSYNC)
}

/// How much of this machine's page cache is not yet on a disk.
fn unwritten_bytes() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes = |field: &str| -> Option<u64> {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(field))?;
        line.split_whitespace().next()?.parse().ok()
    };
    Some((kibibytes("Dirty:")? + kibibytes("Writeback:")?) << 10)
}

/// A symbolic link cannot be opened, and is synced with its folder.
fn files_and_folders(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let kind = entry.file_type()?;
            if kind.is_dir() {
                folders.push(entry.path());
            } else if kind.is_file() {
                found.push(entry.path());
            }
        }
        found.push(folder);
    }
    Ok(found)
}

fn sync_each(paths: &[PathBuf], unwanted: &AtomicBool) -> io::Result<()> {
    let next = AtomicUsize::new(0);
    let work = || {
        while let Some(path) = paths.get(next.fetch_add(1, Ordering::Relaxed)) {
            if unwanted.load(Ordering::Relaxed) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            sync(path)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        // If a thread cannot be started, the others do its share.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let threads: Vec<_> = (1..SYNC_THREADS.min(paths.len() / 2)).filter_map(spawn).collect();
        work()?;
        threads.into_iter().try_for_each(|thread| thread.join().expect("a sync does not panic"))
    })
}

#[test]
fn a_tree_waits_for_no_large_write_of_another_program() {
    assert!(!is_syncfs_quicker(1, || Some(0)));
    assert!(!is_syncfs_quicker(20_000, || Some(1500 << 20)));
    assert!(!is_syncfs_quicker(20_000, || None));
    assert!(is_syncfs_quicker(20_000, || Some(100 << 20)));
}
