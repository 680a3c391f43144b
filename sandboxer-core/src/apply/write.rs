//! Journals the checked changes, and writes them to the host.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::{Context, Fault, FaultKind};
use sandboxer_guest::plan::apply::{self, Identity, NewFile, Step};
use sandboxer_guest::tree::bundle::{Blob, Writer};
use sandboxer_guest::tree::inventory::{Info, Kind};
use sandboxer_guest::tree::{Force, Mtime};

use super::check::{self, Found, Wanted};
use super::journal::{Entry, EntryFile, FileRecord, Merges, Replaced};
use super::run_role;
use crate::changes::{Fetched, Origin, Place, RelPath, Version, View, to_path};
use crate::state::StateDir;
use crate::{Change, ChangeKind, Diff, Result};

/// Files that may be written into a folder.
pub struct Checked {
    /// Absolute, and with no links.
    pub folder: PathBuf,
    pub(super) files: Vec<(Wanted, Found)>,
    /// What was wanted at each path before it was merged.
    pub(super) unmerged: BTreeMap<RelPath, Version>,
}

/// The bits that this process withholds from new files.
pub fn umask() -> u32 {
    // The system call can only be asked by setting it, which other threads would feel.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    mask.and_then(|mask| u32::from_str_radix(mask.trim(), 8).ok()).unwrap_or(0o077)
}

impl Checked {
    /// Checks a folder of the host. It fails with `conflict` if any path may not be replaced.
    pub fn new(
        folder: PathBuf,
        wanted: Vec<Wanted>,
        overwrite: bool,
        unwanted: &AtomicBool,
    ) -> Result<Self> {
        let place = Place::Folder(folder.clone(), Force::Yes);
        let checked = Self::look(&mut View::new(&place, unwanted), folder, wanted, overwrite)?;
        checked.refuse_conflicts(&format!("{:?}", checked.folder))?;
        Ok(checked)
    }

    /// Checks the tree that `view` shows. Conflicts must be merged or refused before anything is written.
    pub fn look(
        view: &mut View,
        folder: PathBuf,
        mut wanted: Vec<Wanted>,
        overwrite: bool,
    ) -> Result<Self> {
        wanted.sort_by(|a, b| a.path.cmp(&b.path));
        let found = check::contents(view, &wanted, overwrite)?;
        Ok(Self {
            folder,
            files: wanted.into_iter().zip(found).collect(),
            unmerged: BTreeMap::new(),
        })
    }

    /// `owner` is what a message calls the tree.
    pub fn refuse_conflicts(&self, owner: &str) -> Result<()> {
        let conflicts = self.files.iter().filter(|(_, found)| found.is_conflict);
        let paths: Vec<_> = conflicts.map(|(wanted, _)| to_path(&wanted.path)).collect();
        if paths.is_empty() { Ok(()) } else { Err(check::conflict(owner, &paths)) }
    }

    /// The paths at which both sides' changes are merged.
    pub fn merged(&self) -> Vec<PathBuf> {
        self.unmerged.keys().map(|path| to_path(path).into()).collect()
    }

    /// What the side that sends the changes has at the path of `wanted`, before any merge.
    pub fn sent(&self, wanted: &Wanted) -> Option<Version> {
        self.unmerged.get(&wanted.path).copied().or(wanted.version())
    }

    /// The changes to make, if there are any. Those of `folders` that are missing are made too.
    pub fn plan(
        &self,
        folders: Vec<(RelPath, u32, Option<Mtime>)>,
        folder_mode: u32,
    ) -> Option<apply::Apply> {
        let steps: Vec<_> =
            self.differing().map(|(wanted, found)| self.step(wanted, found)).collect();
        let is_needed = !steps.is_empty() || !folders.is_empty();
        is_needed.then(|| apply::Apply {
            folder: self.folder.clone().into(),
            steps,
            folders,
            folder_mode,
        })
    }

    fn differing(&self) -> impl Iterator<Item = &(Wanted, Found)> {
        self.files.iter().filter(|(_, found)| found.differs)
    }

    /// What writing them does to the folder.
    pub fn changes(&self) -> Vec<Change> {
        let change = |(wanted, found): &(Wanted, Found)| Change {
            path: to_path(&wanted.path).into(),
            kind: match (found.leaf(), &wanted.new) {
                (None, _) => ChangeKind::Added,
                (_, None) => ChangeKind::Deleted,
                _ => ChangeKind::Modified,
            },
        };
        self.differing().map(change).collect()
    }

    /// The files and links that will be replaced or deleted.
    pub fn replaced(&self) -> Vec<RelPath> {
        let replaced = self.differing().filter(|(_, found)| found.leaf().is_some());
        replaced.map(|(wanted, _)| wanted.path.clone()).collect()
    }

    /// Gives a file that replaces another the mode of that one, as far as it can.
    pub fn keep_modes(&mut self) {
        for (wanted, found) in &mut self.files {
            let has_changed_kind = wanted.has_changed_kind();
            let old = found.leaf().filter(|info| info.kind != Kind::Link);
            if let (Some((new, _)), Some(old)) = (&mut wanted.new, old) {
                new.mode = replacing_mode(old.mode & 0o777, new, has_changed_kind);
            }
        }
    }

    /// Writes the journal's entry, with the files that `is_unrecorded` picks and all that will be written.
    pub fn record(
        &self,
        entry_file: &EntryFile,
        commits: Vec<String>,
        origin: &Origin,
        diff: Option<&Diff>,
        is_unrecorded: impl Fn(&Wanted) -> bool,
        unwanted: &AtomicBool,
    ) -> Result<()> {
        let backups =
            self.back_up(entry_file, unwanted).inspect_err(|_| _ = entry_file.remove())?;
        let is_durable = !backups.is_empty();
        let mut backups = backups.into_iter();
        let mut files = Vec::new();
        for (wanted, found) in &self.files {
            let replaced = match (found.differs, found.leaf()) {
                (false, _) if !is_unrecorded(wanted) => continue,
                (false, _) => Replaced::Untouched,
                (true, None) => Replaced::Nothing,
                (true, Some(_)) => backups.next().unwrap_or(Replaced::Nothing),
            };
            files.push(FileRecord {
                path: wanted.path.clone(),
                inside: wanted.inside.clone(),
                // What a merge leaves holds the host's work too, so no later apply may take it for its own.
                left: self.sent(wanted),
                replaced,
                purpose: wanted.purpose,
            });
        }
        if files.is_empty() && commits.is_empty() {
            return Ok(());
        }
        let folder = self.folder.as_os_str().as_encoded_bytes().into();
        let merged =
            self.files.iter().filter(|(wanted, _)| self.unmerged.contains_key(&wanted.path));
        let merged = merged
            .filter_map(|(wanted, _)| Some((wanted.path.clone(), wanted.version()?)))
            .collect();
        let merges = Merges { merged, ..Merges::default() };
        let is_unfinished = self.differing().next().is_some();
        let entry = Entry { folder, files, commits, merges, is_unfinished };
        entry_file.write(entry, origin, diff, is_durable).inspect_err(|_| _ = entry_file.remove())
    }

    /// Copies each of [`replaced`](Self::replaced) into the journal.
    fn back_up(&self, entry_file: &EntryFile, unwanted: &AtomicBool) -> Result<Vec<Replaced>> {
        let paths = self.replaced();
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let action =
            || format!("cannot keep the files that would be replaced in {:?}", entry_file.backup());
        let mut writer = Writer::new(File::create_new(entry_file.backup()).context(action)?);
        let mut backups = Vec::new();
        let mut offset = 0;
        let place = Place::Folder(self.folder.clone(), Force::Yes);
        View::new(&place, unwanted).fetch(&paths, |index, fetched| match fetched {
            Fetched::Data(data) => writer.append(data).context(action),
            Fetched::Whole(info) => {
                let blob = Blob { kind: info.kind, offset, length: writer.end() - offset };
                backups.push(Replaced::File { blob, mode: info.mode, modified: info.modified });
                offset = writer.end();
                Ok(())
            }
            Fetched::Missing | Fetched::Denied => {
                let path = to_path(&paths[index]);
                let message = format!("nothing was written: {path:?} has just been changed");
                Err(Fault::new(FaultKind::Conflict, message))
            }
        })?;
        writer.seal(&()).and_then(|file| file.sync_data()).context(action)?;
        Ok(backups)
    }

    /// Makes the changes, with the contents in `bundle`, and makes any of `folders` that is missing. If
    /// nothing was changed after all, `entry_file` is removed.
    pub async fn write(
        &self,
        state: &StateDir,
        bundle: File,
        folders: Vec<(RelPath, u32, Option<Mtime>)>,
        entry_file: Option<&EntryFile>,
    ) -> Result<()> {
        let Some(apply) = self.plan(folders, 0o777 & !umask()) else { return Ok(()) };
        let unfinished = entry_file.map(|entry_file| entry_file.unfinished().into());
        let plan = apply::JournalledApply { apply, unfinished };
        let answer = run_role(state, "apply", &plan, Some(bundle)).await;
        let answer = answer.map_err(|error| error.with_hint("do the same again to finish it"))?;
        answer.inspect_err(|_| _ = entry_file.map(EntryFile::remove))
    }

    fn step(&self, wanted: &Wanted, found: &Found) -> Step {
        let mut new = wanted.new.as_ref().map(|(new, _)| new.clone());
        if let Some(new) = &mut new {
            // Only a path that is known to have the same contents can be the same file.
            let has_same = |first: &[u8]| {
                let index = self.files.binary_search_by(|(other, _)| other.path[..].cmp(first));
                index.is_ok_and(|index| self.files[index].0.version() == wanted.version())
            };
            new.same_as.take_if(|first| *first >= wanted.path || !has_same(first));
        }
        Step { path: wanted.path.clone(), found: found.info.as_ref().map(Identity::from), new }
    }
}

impl Found {
    /// The status of the file or link that was found. `None` for a folder.
    fn leaf(&self) -> Option<&Info> {
        self.info.as_ref().filter(|info| info.kind != Kind::Folder)
    }
}

fn replacing_mode(old: u32, new: &NewFile, has_changed_kind: bool) -> u32 {
    let mut mode = match new.blob.kind {
        _ if !has_changed_kind => old,
        Kind::Executable => old | (old & 0o444) >> 2,
        _ => old & !0o111,
    };
    // Whoever could not read the new contents inside does not get to read them here.
    for (read, all) in [(0o040, 0o070), (0o004, 0o007)] {
        if new.mode & read == 0 {
            mode &= !all;
        }
    }
    mode
}
