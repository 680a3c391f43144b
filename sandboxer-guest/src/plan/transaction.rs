//! Making checked changes. All new contents are written first, so a full disk stops it before any
//! file is touched. Then come renames alone, each of which can be taken back.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{AtFlags, FlockOperation, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::Errno;

use crate::error::{Context, Fault, FaultKind};
use crate::plan::apply::{Apply, Identity, NewFile, Step};
use crate::tree::bundle::APPLY_STAGE;
use crate::tree::inventory::Kind;
use crate::tree::{self, Cursor, Force};

/// Up to this many files are synced one by one. For more, syncing the filesystem is quicker.
const MAX_SINGLE_SYNCS: usize = 100;

impl Apply {
    /// Makes all of the changes, or none. `bundle` holds the new contents.
    pub(crate) fn run(&self, bundle: &File) -> Result<(), Fault> {
        let action = || format!("cannot write in {:?}", self.folder);
        let mut cursor = Cursor::new(self.folder.as_ref()).context(action)?;
        // Not every filesystem has locks.
        let _ =
            rustix::fs::flock(cursor.folder(b"").context(action)?, FlockOperation::LockExclusive);
        Transaction::begin(cursor, self).context(action)?.run(bundle)
    }
}

struct Transaction<'a> {
    plan: &'a Apply,
    cursor: Cursor,
    stage: OwnedFd,
    /// The owner of the folder, who gets what root makes in it.
    owner: Option<(Uid, Gid)>,
    undo: Vec<Undo<'a>>,
}

enum Undo<'a> {
    /// What was at this path is in the stage, under the number of its step.
    PutBack(&'a [u8], usize),
    Unlink(&'a [u8]),
    RemoveFolder(&'a [u8]),
}

fn new_name(index: usize) -> String {
    format!("new-{index}")
}

fn old_name(index: usize) -> String {
    format!("old-{index}")
}

impl<'a> Transaction<'a> {
    fn begin(mut cursor: Cursor, plan: &'a Apply) -> io::Result<Self> {
        let root = cursor.folder(b"")?;
        // An apply that was killed has left its stage. The host has a copy of the old files in it.
        match tree::remove(root, APPLY_STAGE.as_ref(), Force::Yes) {
            Ok(()) | Err(Errno::NOENT) => {}
            Err(errno) => return Err(errno.into()),
        }
        rustix::fs::mkdirat(root, APPLY_STAGE, Mode::RWXU)?;
        let stage = tree::open_folder(root, APPLY_STAGE)?;
        let stat = rustix::fs::fstat(root)?;
        let owner = rustix::process::geteuid().is_root().then(|| owner_of(&stat));
        Ok(Self { plan, cursor, stage, owner, undo: Vec::new() })
    }

    fn run(mut self, bundle: &File) -> Result<(), Fault> {
        let result = self.stage_all(bundle).and_then(|()| self.commit());
        match &result {
            Ok(()) => {
                self.prune();
                self.finish_folders();
            }
            Err(fault) => self.roll_back().context(|| {
                format!("{fault}; and not all could be taken back, so the old files are in {APPLY_STAGE}")
            })?,
        }
        if let Ok(root) = self.cursor.folder(b"") {
            let _ = tree::remove(root, APPLY_STAGE.as_ref(), Force::Yes);
        }
        result
    }

    fn stage_all(&mut self, bundle: &File) -> Result<(), Fault> {
        let steps = &self.plan.steps;
        for (index, step) in steps.iter().enumerate() {
            if let Some(new) = &step.new {
                self.stage(bundle, &step.path, new, index).context(|| cannot_write(&step.path))?;
            }
        }
        // Without a sync, a loss of power could leave a file with its new name and no contents.
        if steps.len() > MAX_SINGLE_SYNCS {
            rustix::fs::syncfs(&self.stage).context(|| "cannot write the new files")?;
        }
        // Staging may have taken long, so each path is checked again.
        for step in steps {
            let now = self.cursor.look(&step.path).context(|| cannot_write(&step.path))?;
            if now.as_ref().map(Identity::from) != step.found {
                let path = OsStr::from_bytes(&step.path);
                let message = format!("nothing was written: {path:?} has just been changed");
                return Err(Fault::new(FaultKind::Conflict, message));
            }
        }
        Ok(())
    }

    fn stage(&mut self, bundle: &File, path: &[u8], new: &NewFile, index: usize) -> io::Result<()> {
        let name = &new_name(index);
        // Where a hard link cannot be made, a copy has to do.
        if new.same_as.as_ref().is_some_and(|first| self.link(first, name).is_ok()) {
            return Ok(());
        }
        if new.blob.kind == Kind::Link {
            rustix::fs::symlinkat(OsStr::from_bytes(&new.blob.read(bundle)?), &self.stage, name)?;
        } else {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::openat(&self.stage, name, flags, Mode::RUSR)?);
            new.blob.write_to(bundle, &file)?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(new.mode & 0o777))?;
            if self.plan.steps.len() <= MAX_SINGLE_SYNCS {
                file.sync_data()?;
            }
        }
        let no_follow = AtFlags::SYMLINK_NOFOLLOW;
        if let Some(modified) = new.modified {
            rustix::fs::utimensat(&self.stage, name, &modified.timestamps(), no_follow)?;
        }
        if let Some(folders) = self.owner {
            let (uid, gid) = self.cursor.look(path)?.as_ref().map_or(folders, owner_of);
            rustix::fs::chownat(&self.stage, name, Some(uid), Some(gid), no_follow)?;
        }
        Ok(())
    }

    /// Stages another name for the file that is, or is to be, at `first`.
    fn link(&mut self, first: &[u8], name: &str) -> rustix::io::Result<()> {
        let flags = AtFlags::empty();
        match self.plan.steps.binary_search_by(|step| step.path[..].cmp(first)) {
            Ok(index) => rustix::fs::linkat(&self.stage, new_name(index), &self.stage, name, flags),
            Err(_) => {
                let (folder, first) = self.cursor.parent(first)?;
                rustix::fs::linkat(folder, first, &self.stage, name, flags)
            }
        }
    }

    /// Deletions come first: they make way for a folder that was a file, and the reverse.
    fn commit(&mut self) -> Result<(), Fault> {
        let Apply { steps, folders, .. } = self.plan;
        for (index, step) in steps.iter().enumerate().filter(|(_, step)| step.new.is_none()) {
            self.move_aside(&step.path, index).context(|| cannot_write(&step.path))?;
        }
        for (path, ..) in folders {
            self.make_folder(path).context(|| cannot_write(path))?;
        }
        for (index, step) in steps.iter().enumerate().filter(|(_, step)| step.new.is_some()) {
            self.place(index, step).context(|| cannot_write(&step.path))?;
        }
        Ok(())
    }

    fn move_aside(&mut self, path: &'a [u8], index: usize) -> rustix::io::Result<()> {
        let (folder, name) = self.cursor.parent(path)?;
        rustix::fs::renameat(folder, name, &self.stage, old_name(index))?;
        self.undo.push(Undo::PutBack(path, index));
        self.cursor.forget();
        Ok(())
    }

    fn place(&mut self, index: usize, step: &'a Step) -> rustix::io::Result<()> {
        let path = &step.path[..];
        self.make_folder(tree::split(path).0)?;
        let (folder, name) = self.cursor.parent(path)?;
        // With a second link as the way back, the path is never empty.
        let is_linked = step.found.is_some()
            && rustix::fs::linkat(folder, name, &self.stage, old_name(index), AtFlags::empty())
                .is_ok();
        if is_linked {
            self.undo.push(Undo::PutBack(path, index));
        } else if step.found.is_some() {
            self.move_aside(path, index)?;
        }
        let (folder, name) = self.cursor.parent(path)?;
        rustix::fs::renameat(&self.stage, new_name(index), folder, name)?;
        if !is_linked {
            self.undo.push(Undo::Unlink(path));
        }
        Ok(())
    }

    /// A new folder is private until [`finish_folders`](Self::finish_folders).
    fn make_folder(&mut self, path: &'a [u8]) -> rustix::io::Result<()> {
        if self.cursor.folder(path).err() != Some(Errno::NOENT) {
            return Ok(());
        }
        self.make_folder(tree::split(path).0)?;
        let (parent, name) = self.cursor.parent(path)?;
        rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
        self.undo.push(Undo::RemoveFolder(path));
        let Some((uid, gid)) = self.owner else { return Ok(()) };
        rustix::fs::chownat(parent, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
    }

    /// Gives each new folder its mode and time, innermost first.
    fn finish_folders(&mut self) {
        let folders = self.plan.folders.iter();
        let listed: HashMap<_, _> =
            folders.map(|(path, mode, time)| (&path[..], (*mode, *time))).collect();
        for undo in self.undo.iter().rev() {
            let Undo::RemoveFolder(path) = undo else { continue };
            let Ok(folder) = self.cursor.folder(path) else { continue };
            let (mode, modified) =
                listed.get(path).copied().unwrap_or((self.plan.folder_mode, None));
            // A folder inherits set-group-id from its parent, and that has to stay.
            let inherited = rustix::fs::fstat(folder).map_or(0, |stat| stat.st_mode & 0o2000);
            let _ = rustix::fs::fchmod(folder, Mode::from_raw_mode(mode & 0o1777 | inherited));
            if let Some(modified) = modified {
                let _ = rustix::fs::futimens(folder, &modified.timestamps());
            }
        }
    }

    fn roll_back(&mut self) -> rustix::io::Result<()> {
        let mut outcome = Ok(());
        while let Some(undo) = self.undo.pop() {
            self.cursor.forget();
            let (Undo::PutBack(path, _) | Undo::Unlink(path) | Undo::RemoveFolder(path)) = undo;
            let undone = self.cursor.parent(path).and_then(|(folder, name)| match undo {
                Undo::PutBack(_, index) => {
                    rustix::fs::renameat(self.stage.as_fd(), old_name(index), folder, name)
                }
                Undo::Unlink(_) => rustix::fs::unlinkat(folder, name, AtFlags::empty()),
                Undo::RemoveFolder(_) => rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR),
            });
            outcome = outcome.and(undone);
        }
        outcome
    }

    /// As git does, removes the folders that deletions have emptied.
    fn prune(&mut self) {
        for step in self.plan.steps.iter().filter(|step| step.new.is_none()) {
            let _ = tree::ancestors(&step.path).try_for_each(|path| {
                let (folder, name) = self.cursor.parent(path)?;
                rustix::fs::unlinkat(folder, name, AtFlags::REMOVEDIR)
            });
        }
    }
}

fn owner_of(stat: &Stat) -> (Uid, Gid) {
    (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid))
}

fn cannot_write(path: &[u8]) -> String {
    format!("cannot write {:?}", OsStr::from_bytes(path))
}
