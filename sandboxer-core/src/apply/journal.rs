//! The record of every write to the host.
//!
//! ```text
//! journal/TIME-SANDBOX_ID.apply    what an apply left at each path; `.pull` for a pull
//! journal/TIME-SANDBOX_ID.old      the contents that it replaced, kept for a week
//! journal/TIME-SANDBOX_ID.doing    empty; there while its files are being written or undone
//! journal/TIME.undone/             what an undo replaced, as plain files, kept for a week
//! ```
//!
//! The first two are bundles. An entry is written before the files are touched, and is removed if they
//! were not, or when it is undone. So the entries that are there tell what the host may hold, and the
//! finished ones what it has been given.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};
use sandboxer_guest::error::Context;
use sandboxer_guest::tree::Mtime;
use sandboxer_guest::tree::bundle::{self, Blob, Writer};
use serde::{Deserialize, Serialize};

use super::merge::Text;
use crate::changes::{Known, Origin, RelPath, SyncTimes, Version, to_mtime, to_path};
use crate::state::{Ancestor, JOURNAL, StateDir, remove_tree};
use crate::{Diff, Error, ErrorCode, Result, SandboxId};

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(7 * 24);
const UNFINISHED: &str = "doing";

/// One apply or pull. This and its parts are stored by position.
#[derive(Default, Serialize, Deserialize)]
pub struct Entry {
    /// Absolute, and with no links.
    pub folder: Vec<u8>,
    pub files: Vec<FileRecord>,
    /// The ids of the commits that it brought.
    pub commits: Vec<String>,
    /// It follows the rest in the index, unless the entry is older than merging.
    #[serde(skip)]
    pub merges: Merges,
    /// Whether its writer is still at work or was killed, so that any of the files may be as they were.
    #[serde(skip)]
    pub is_unfinished: bool,
}

impl Entry {
    /// Whether the host is known to have been given `file`.
    fn has_delivered(&self, file: &FileRecord) -> bool {
        !self.is_unfinished || matches!(file.replaced, Replaced::Untouched)
    }
}

/// What an entry keeps for the sake of merges and syncs.
#[derive(Default, Serialize, Deserialize)]
pub struct Merges {
    /// What was really written at each path where that was a merge, and so is not [`FileRecord::left`].
    pub merged: BTreeMap<RelPath, Version>,
    /// The text files that it brought, by their digests. The next merge of each starts from that.
    pub texts: Vec<([u8; 32], Blob)>,
    /// Where syncs had moved the base at its paths in the workspace.
    pub synced: SyncTimes,
}

#[derive(Serialize, Deserialize)]
pub struct FileRecord {
    /// Relative to the folder.
    pub path: RelPath,
    /// Relative to the workspace, if it came from there.
    pub inside: Option<RelPath>,
    pub left: Option<Version>,
    pub replaced: Replaced,
    pub purpose: Purpose,
}

/// Why a path was written.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Purpose {
    /// For a pull or an undo.
    Copy,
    /// The sandbox has changed it.
    Change {
        /// When it did, unless that was a deletion.
        written: Option<Mtime>,
        /// Whether it replaces what an ancestor applied, and this sandbox never had.
        displaces: bool,
    },
    /// To take an earlier apply back, so that the path is as in the base again.
    TakeBack,
}

impl Purpose {
    pub fn is_take_back(self) -> bool {
        matches!(self, Self::TakeBack)
    }
}

impl FileRecord {
    /// Whether the work that `entry_file` applied here is that of a sandbox with these ancestors. It is not if
    /// an ancestor did it after they had parted.
    fn is_inherited(&self, entry_file: &EntryFile, ancestors: &[Ancestor]) -> bool {
        let Some(Ancestor { until, .. }) = ancestors.iter().find(|it| it.id == entry_file.sandbox)
        else {
            return true;
        };
        let parted = to_mtime(*until);
        entry_file.time <= *until
            || matches!(self.purpose, Purpose::Change { written: Some(at), .. } if at <= parted)
    }
}

/// What was at a path before.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Replaced {
    /// There is nothing to undo.
    Untouched,
    Nothing,
    File {
        blob: Blob,
        mode: u32,
        modified: Mtime,
    },
}

/// The file that holds one [`Entry`].
#[derive(Clone)]
pub struct EntryFile {
    path: PathBuf,
    time: Timestamp,
    sandbox: SandboxId,
}

impl EntryFile {
    fn parse(path: PathBuf) -> Option<Self> {
        path.extension().filter(|kind| ["apply", "pull"].iter().any(|known| kind == known))?;
        let sandbox = path.file_stem()?.to_str()?.split_once('-')?.1.parse().ok()?;
        Some(Self { time: time_of(&path)?, sandbox, path })
    }

    pub fn is_apply(&self) -> bool {
        self.path.extension().is_some_and(|kind| kind == "apply")
    }

    pub fn can_be_undone(&self) -> bool {
        !is_old(self.time)
    }

    /// The bundle of the contents that it replaced.
    pub fn backup(&self) -> PathBuf {
        self.path.with_extension("old")
    }

    /// The file that is there for as long as the entry [is unfinished](Entry::is_unfinished).
    pub fn unfinished(&self) -> PathBuf {
        self.path.with_extension(UNFINISHED)
    }

    /// Makes that file, and says whether it is new.
    pub fn mark_unfinished(&self) -> Result<bool> {
        let path = self.unfinished();
        let is_new = !path.exists();
        let marked = File::create(&path).and_then(|_| File::open(path.with_file_name("")));
        marked.and_then(|folder| folder.sync_all()).context(|| format!("cannot write {path:?}"))?;
        Ok(is_new)
    }

    /// Reads the entry. `None` if it has just been removed.
    pub fn read(&self) -> Result<Option<Entry>> {
        let path = &self.path;
        let read = || -> io::Result<Entry> {
            let index = bundle::index_bytes(&File::open(path)?)?;
            let (mut entry, rest): (Entry, _) = bundle::decode(&index)?;
            if !rest.is_empty() {
                entry.merges = bundle::decode(rest)?.0;
            }
            entry.is_unfinished = self.unfinished().try_exists()?;
            Ok(entry)
        };
        match read() {
            Ok(entry) => Ok(Some(entry)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            // Only an entry that replaced nothing is not synced, and so can be torn.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                let message = format!("cannot read {path:?}: {error}");
                Err(Error::new(ErrorCode::StateTooNew, message).with_hint("upgrade sandboxer"))
            }
            Err(error) => Err(Error::os(format_args!("cannot read {path:?}"), error)),
        }
    }

    /// With `is_durable`, it returns once the entry would survive a loss of power.
    /// The texts are taken from `diff`.
    pub fn write(
        &self,
        mut entry: Entry,
        origin: &Origin,
        diff: Option<&Diff>,
        is_durable: bool,
    ) -> Result<()> {
        let folder = self.path.with_file_name("");
        let mut write = || -> io::Result<()> {
            let (file, name) = tempfile::NamedTempFile::new_in(&folder)?.into_parts();
            let mut writer = Writer::new(file);
            for file in &entry.files {
                let synced =
                    file.inside.as_ref().and_then(|path| origin.synced.get_key_value(path));
                entry.merges.synced.extend(synced.map(|(path, at)| (path.clone(), *at)));
                let new =
                    diff.and_then(|diff| Some((diff.delta(&file.path)?.new?, &diff.held.bundle)));
                if let (Some((blob, bundle)), Some(left)) = (new, file.left)
                    && let Ok(text) = Text::read(blob, bundle)?
                {
                    entry.merges.texts.push((left.digest, Blob { offset: writer.end(), ..blob }));
                    writer.append(&text.bytes)?;
                }
            }
            let file = writer.seal(&(&entry, &entry.merges))?;
            if is_durable {
                file.sync_data()?;
            }
            if entry.is_unfinished {
                File::create(self.unfinished())?;
            }
            name.persist(&self.path)?;
            if is_durable { File::open(&folder)?.sync_all() } else { Ok(()) }
        };
        Ok(write().context(|| format!("cannot write {:?}", self.path))?)
    }

    /// Replaces the entry with one that was read from it and then changed.
    fn rewrite(&self, mut entry: Entry) -> Result<()> {
        let mut write = || -> io::Result<()> {
            let folder = self.path.with_file_name("");
            let (file, name) = tempfile::NamedTempFile::new_in(&folder)?.into_parts();
            let (mut writer, old) = (Writer::new(file), File::open(&self.path)?);
            for (_, blob) in &mut entry.merges.texts {
                *blob = writer.copy(*blob, &old)?;
            }
            writer.seal(&(&entry, &entry.merges))?.sync_data()?;
            Ok(name.persist(&self.path)?)
        };
        Ok(write().context(|| format!("cannot write {:?}", self.path))?)
    }

    pub fn remove(&self) -> Result<()> {
        remove_tree(&self.path)?;
        remove_tree(&self.unfinished())?;
        remove_tree(&self.backup())
    }
}

fn time_of(path: &Path) -> Option<Timestamp> {
    let digits = path.file_name()?.to_str()?.split(['-', '.']).next()?;
    Timestamp::from_nanosecond(digits.parse().ok()?).ok()
}

fn is_old(time: Timestamp) -> bool {
    Timestamp::now().duration_since(time) > KEPT_FOR
}

#[derive(Clone)]
pub(crate) struct Journal(pub StateDir);

impl Journal {
    fn paths(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.0.path().join(JOURNAL)).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).collect()
    }

    /// Every entry's file, oldest first.
    pub(super) fn entry_files(&self) -> Vec<EntryFile> {
        let mut entry_files: Vec<_> =
            self.paths().into_iter().filter_map(EntryFile::parse).collect();
        entry_files.sort_by_key(|entry_file| entry_file.time);
        entry_files
    }

    /// `kind` is `apply` or `pull`.
    pub(super) fn new_entry_file(&self, sandbox: &SandboxId, kind: &str) -> Result<EntryFile> {
        let time = Timestamp::now();
        let folder = self.0.folder(sandbox.clone()).with_reserve(|| self.0.make(JOURNAL))?;
        let path = folder.join(format!("{}-{sandbox}.{kind}", time.as_nanosecond()));
        Ok(EntryFile { path, time, sandbox: sandbox.clone() })
    }

    /// A place for what an undo replaces.
    pub(super) fn new_undone(&self) -> Result<PathBuf> {
        Ok(self.0.make(JOURNAL)?.join(format!("{}.undone", Timestamp::now().as_nanosecond())))
    }

    /// Makes the entries after `undone` forget that they found the host's `paths` already right.
    pub(super) fn forget_found_after(
        &self,
        undone: &EntryFile,
        paths: &HashSet<PathBuf>,
    ) -> Result<()> {
        for entry_file in self.entry_files().into_iter().filter(|it| it.time > undone.time) {
            let Some(mut entry) = entry_file.read()? else { continue };
            let count = entry.files.len();
            entry.files.retain(|file| {
                !matches!(file.replaced, Replaced::Untouched)
                    || !paths.contains(&to_path(&entry.folder).join(to_path(&file.path)))
            });
            if entry.files.len() < count {
                entry_file.rewrite(entry)?;
            }
        }
        Ok(())
    }

    /// What these sandboxes have written, oldest first.
    pub fn history(&self, lineage: &[SandboxId], with_pulls: bool) -> Result<History> {
        let mut entries = Vec::new();
        for entry_file in self.entry_files() {
            if lineage.contains(&entry_file.sandbox) && (with_pulls || entry_file.is_apply()) {
                entries.extend(entry_file.read()?.map(|entry| (entry_file, entry)));
            }
        }
        Ok(History(entries))
    }

    /// Each version of a file of the workspace that these sandboxes have brought to the host, by its path
    /// and digest, unless an apply of any sandbox has since taken it back or displaced it.
    pub fn delivered(&self, lineage: &[SandboxId]) -> Result<HashSet<(RelPath, [u8; 32])>> {
        let mut at_places = HashMap::<PathBuf, Vec<_>>::new();
        let entry_files = self.entry_files().into_iter();
        for entry_file in
            entry_files.skip_while(|entry_file| !lineage.contains(&entry_file.sandbox))
        {
            let Some(entry) = entry_file.read()? else { continue };
            for file in &entry.files {
                let place = to_path(&entry.folder).join(to_path(&file.path));
                if let Purpose::TakeBack | Purpose::Change { displaces: true, .. } = file.purpose {
                    at_places.remove(&place);
                }
                if lineage.contains(&entry_file.sandbox) && entry.has_delivered(file) {
                    let version = file.inside.clone().zip(file.left.map(|left| left.digest));
                    at_places.entry(place).or_default().extend(version);
                }
            }
        }
        Ok(at_places.into_values().flatten().collect())
    }

    /// Removes the contents that have been kept for a week.
    pub fn expire(&self) {
        for path in self.paths() {
            let is_of_an_entry = EntryFile::parse(path.clone()).is_some()
                || path.extension().is_some_and(|kind| kind == UNFINISHED);
            if time_of(&path).is_some_and(is_old) && !is_of_an_entry {
                let _ = remove_tree(&path);
            }
        }
    }

    /// Removes the entries that can no longer be undone, but for those of the sandboxes in `remembered`.
    pub fn forget_all_but(&self, remembered: &HashSet<SandboxId>) {
        for entry_file in self.entry_files() {
            if !entry_file.can_be_undone() && !remembered.contains(&entry_file.sandbox) {
                let _ = entry_file.remove();
            }
        }
    }
}

/// What the last apply left at each path of a folder.
#[derive(Default)]
pub(super) struct Applied<'a> {
    /// The sandbox has done this work, or inherited it.
    pub own: HashMap<&'a [u8], Option<Version>>,
    /// An ancestor did this after they had parted. It is not the sandbox's to take back.
    pub not_inherited: HashMap<&'a [u8], Option<Version>>,
}

/// The entries of a sandbox and its ancestors.
#[derive(Default)]
pub(crate) struct History(Vec<(EntryFile, Entry)>);

impl History {
    /// Forgets what was written to the source repo while the base was elsewhere at that path. A sync has since
    /// made it part of the base; or it holds edits of the host's that were synced, and that the sandbox of
    /// `origin` does not have, as after a rollback. Either way it is the host's own now.
    pub fn of_this_base(mut self, origin: &Origin) -> Self {
        for (_, Entry { folder, files, merges, .. }) in &mut self.0 {
            if origin.source.as_ref().is_some_and(|source| to_path(folder).starts_with(source)) {
                files.retain(|file| {
                    file.inside
                        .as_ref()
                        .is_none_or(|path| merges.synced.get(path) == origin.synced.get(path))
                });
            }
        }
        self
    }

    /// The contents of a text file that an apply has brought.
    pub(super) fn text_of(&self, version: &Version) -> Result<Option<Vec<u8>>> {
        for (EntryFile { path, .. }, entry) in &self.0 {
            if let Some((_, blob)) =
                entry.merges.texts.iter().find(|(digest, _)| *digest == version.digest)
            {
                let text = File::open(path).and_then(|file| blob.read(&file));
                return Ok(Some(text.context(|| format!("cannot read {path:?}"))?));
            }
        }
        Ok(None)
    }

    /// The latest record of each path that was applied to each folder, unless that took it back.
    fn standing(&self) -> impl Iterator<Item = (&Path, &EntryFile, &FileRecord)> {
        let mut latest = HashMap::new();
        for (entry_file, entry) in self.0.iter().filter(|(entry_file, _)| entry_file.is_apply()) {
            for file in entry.files.iter().filter(|file| entry.has_delivered(file)) {
                latest.insert(
                    (&entry.folder, &file.path),
                    (to_path(&entry.folder), entry_file, file),
                );
            }
        }
        latest.into_values().filter(|(.., file)| !file.purpose.is_take_back())
    }

    /// The paths at which work that the sandbox has done or inherited stands in any folder.
    pub fn applied_anywhere(&self, ancestors: &[Ancestor]) -> BTreeSet<RelPath> {
        let own = self
            .standing()
            .filter(|(_, entry_file, file)| file.is_inherited(entry_file, ancestors));
        own.map(|(.., file)| file.path.clone()).collect()
    }

    /// The same, in one folder.
    pub fn applied_in(
        &self,
        folder: &Path,
        ancestors: &[Ancestor],
    ) -> impl Iterator<Item = RelPath> {
        self.applied_to(folder, ancestors).own.into_keys().map(Vec::from)
    }

    /// What applies have left standing in one folder.
    pub(super) fn applied_to(&self, folder: &Path, ancestors: &[Ancestor]) -> Applied<'_> {
        let mut applied = Applied::default();
        for (_, entry_file, file) in self.standing().filter(|(to, ..)| *to == folder) {
            let is_own = file.is_inherited(entry_file, ancestors);
            let paths = if is_own { &mut applied.own } else { &mut applied.not_inherited };
            paths.insert(&file.path[..], file.left);
        }
        applied
    }

    /// All that was ever left at each path below `folder`.
    pub(super) fn left_in(&self, folder: &Path) -> HashMap<PathBuf, Vec<Known>> {
        let mut left = HashMap::<_, Vec<_>>::new();
        for (_, entry) in &self.0 {
            for file in &entry.files {
                let whole = to_path(&entry.folder).join(to_path(&file.path));
                if let Ok(path) = whole.strip_prefix(folder) {
                    left.entry(path.to_owned()).or_default().push(file.left.into());
                }
            }
        }
        left
    }

    /// When `sandbox` itself was last applied.
    pub fn last_apply_of(&self, sandbox: &SandboxId) -> Option<Timestamp> {
        let own = self.0.iter().filter(|(entry_file, entry)| {
            entry_file.is_apply() && entry_file.sandbox == *sandbox && !entry.is_unfinished
        });
        own.map(|(entry_file, _)| entry_file.time).max()
    }

    pub fn has_commit(&self, id: &str) -> bool {
        self.0.iter().any(|(_, entry)| entry.commits.iter().any(|commit| commit == id))
    }
}
