//! Taking a file or a tree from a guest to a path of the host.
//!
//! To a new path or an empty folder it is written as it comes. Otherwise it is first staged in a bundle,
//! and then checked and written as a diff is.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::{Context, Fault};
use sandboxer_guest::tree::bundle::Writer;
use sandboxer_guest::tree::{self, Entry, Mtime, Poured, Sink, Source, Tally, Unpack};
use sandboxer_guest::wire::Stream;

use super::check::{self, Wanted};
use super::journal::{self, EntryFile, FileRecord, Journal, Purpose, Replaced};
use super::recorder::{Collector, Leaf, Recorder};
use super::write::Checked;
use super::{git_dirs, refuse_sandbox_links};
use crate::changes::{Baseline, Known, Origin, RelPath, to_path};
use crate::model::Listener;
use crate::state::StateDir;
use crate::task::Cancel;
use crate::{Error, ErrorCode, Result, workspace};

pub(crate) struct Pull {
    pub state: StateDir,
    pub origin: Origin,
    /// The file of its base, if it has one.
    pub base: Option<PathBuf>,
    /// What is pulled, relative to the workspace, if it lies in that.
    pub inside: Option<RelPath>,
    /// Absolute.
    pub to: PathBuf,
    pub overwrite: bool,
    pub max_bytes: u64,
    pub listener: Listener,
}

/// A download that is checked, and still to be written over what the host has.
struct Staged {
    checked: Checked,
    bundle: File,
    folders: Vec<(RelPath, u32, Option<Mtime>)>,
    entry_file: EntryFile,
}

impl Pull {
    /// Whether a folder is merged into what is at `to`, so that the base will be needed.
    pub fn is_over_a_folder(to: &Path) -> bool {
        // An empty folder in a work tree may stand for a submodule, whose `.git` the host's git would read.
        let is_in_work_tree = || to.ancestors().any(git_dirs::is_work_tree);
        std::fs::read_dir(to).is_ok_and(|mut entries| entries.next().is_some() || is_in_work_tree())
    }

    pub async fn run(self, stream: Stream, cancel: &Cancel) -> Result<Tally> {
        refuse_sandbox_links(self.to.parent().unwrap_or(&self.to))?;
        let state = self.state.clone();
        let received = workspace::relayed(stream, cancel, move |relay, unwanted| {
            let first = Source::entry(relay)?;
            let is_folder = matches!(first, Entry::Dir { .. });
            let source = &mut Peeked(Some(first), relay);
            match self.to.symlink_metadata() {
                _ if is_folder && git_dirs::is_in_git_dir(&self.to) => {
                    let message = format!("cannot write {:?}: it is in a git directory", self.to);
                    Err(Error::invalid(message).with_hint("`apply` brings the commits"))
                }
                Ok(old) if is_folder && old.is_dir() && Self::is_over_a_folder(&self.to) => {
                    self.stage(source, true, unwanted)
                }
                Ok(old) if !is_folder && old.is_file() => self.stage(source, false, unwanted),
                _ => Ok((self.write_new(source, is_folder, unwanted)?, None)),
            }
        });
        let (tally, staged) = received.await?;
        if let Some(Staged { checked, bundle, folders, entry_file }) = staged {
            checked.write(&state, bundle, folders, Some(&entry_file)).await?;
        }
        Ok(tally)
    }

    fn receive(
        &self,
        source: &mut dyn Source,
        sink: &mut Recorder<impl Sink>,
        unwanted: &AtomicBool,
    ) -> Result<Tally> {
        let bound = workspace::bounded("the download", self.max_bytes, &self.listener, unwanted);
        Ok(tree::transfer(source, sink, bound)?)
    }

    fn write_new(
        &self,
        source: &mut dyn Source,
        is_folder: bool,
        unwanted: &AtomicBool,
    ) -> Result<Tally> {
        let mut recorder = Recorder::new(Unpack::new(&self.to)?, self.max_bytes, unwanted);
        let tally = self.receive(source, &mut recorder, unwanted)?;
        // Nothing was replaced, so the pull stands even if the journal has no room for it.
        let noted = self.place(is_folder).and_then(|(folder, name)| {
            let record = |leaf: Leaf| FileRecord {
                inside: self.inside_path(&leaf.path),
                path: name.clone().unwrap_or(leaf.path),
                left: Some(leaf.version),
                replaced: if is_folder { Replaced::Untouched } else { Replaced::Nothing },
                purpose: Purpose::Copy,
            };
            let files = recorder.leaves.into_iter().map(record).collect();
            let folder = folder.as_os_str().as_bytes().into();
            self.new_entry_file()?.write(
                journal::Entry { folder, files, ..Default::default() },
                &self.origin,
                None,
                false,
            )
        });
        if let Err(error) = noted {
            tracing::warn!(%error, "cannot note a pull in the journal");
        }
        Ok(tally)
    }

    fn stage(
        &self,
        source: &mut dyn Source,
        is_folder: bool,
        unwanted: &AtomicBool,
    ) -> Result<(Tally, Option<Staged>)> {
        let (folder, name) = self.place(is_folder)?;
        let action = || format!("cannot write in {folder:?}");
        // Beside its destination: the state directory may be on the very disk that has filled up.
        let file = tempfile::tempfile_in(&folder).context(action)?;
        let mut recorder = Recorder::new(Collector(Writer::new(file)), self.max_bytes, unwanted);
        let mut tally = self.receive(source, &mut recorder, unwanted)?;
        let Recorder { sink: Collector(writer), mut leaves, mut folders, .. } = recorder;
        let bundle = writer.seal(&()).context(action)?;

        // A new `.git` is left out too: in a submodule's folder, git would run what its config names.
        let folder_paths = folders.iter().map(|(path, ..)| path);
        let paths: Vec<_> = leaves.iter().map(|leaf| &leaf.path).chain(folder_paths).collect();
        let skipped = git_dirs::among(&folder, if is_folder { &paths } else { &[] })?;
        folders.retain(|(path, ..)| !git_dirs::covers(&skipped, path));
        leaves.retain(|leaf| !git_dirs::covers(&skipped, &leaf.path));
        tally.files = leaves.len() as u64;
        tally.omitted.extend(skipped.iter().map(|path| to_path(path).into()));

        let wanted = self.wanted(&folder, name, leaves, &folders)?;
        if is_folder {
            check::paths(&folder, wanted.iter().map(|it| &it.path), &self.state.with_neighbours())?;
        }
        // A single file is replaced, as by `cp`.
        let checked = Checked::new(folder, wanted, self.overwrite || !is_folder, unwanted);
        let mut checked = checked.map_err(|error| match error.code() {
            ErrorCode::Conflict => error.with_hint(
                "`apply` brings only what the sandbox has changed; `overwrite` (`--overwrite`) replaces files all the same",
            ),
            _ => error,
        })?;
        checked.keep_modes();
        let entry_file = self.new_entry_file()?;
        let record = || {
            checked.record(
                &entry_file,
                Vec::new(),
                &self.origin,
                None,
                |wanted| wanted.new.is_some(),
                unwanted,
            )
        };
        self.state.folder(self.origin.lineage[0].clone()).with_reserve(record)?;
        Ok((tally, Some(Staged { checked, bundle, folders, entry_file })))
    }

    /// What each path is to hold. `name` is set when a single file is pulled.
    fn wanted(
        &self,
        folder: &Path,
        name: Option<RelPath>,
        leaves: Vec<Leaf>,
        folders: &[(RelPath, u32, Option<Mtime>)],
    ) -> Result<Vec<Wanted>> {
        let files = leaves.into_iter().map(|leaf| (leaf.path, Some((leaf.new, leaf.version))));
        // Whatever else is where a folder is to be has to go.
        let all = files.chain(folders.iter().map(|(path, ..)| (path.clone(), None)));
        let wanted = all.map(|(path, new)| Wanted {
            inside: self.inside_path(&path),
            path: name.clone().unwrap_or(path),
            new,
            accepts: vec![Known::Absent],
            purpose: Purpose::Copy,
        });
        let mut wanted: Vec<_> = wanted.collect();
        if name.is_some() {
            return Ok(wanted);
        }
        let mut left = Journal(self.state.clone())
            .history(&self.origin.lineage, true)?
            .of_this_base(&self.origin)
            .left_in(folder);
        for file in &mut wanted {
            file.accepts.extend(left.remove(to_path(&file.path)).into_iter().flatten());
        }
        if let Some(base) = self.base.as_ref().filter(|_| self.inside.is_some()) {
            let paths = wanted.iter().filter_map(|file| file.inside.as_deref());
            let known = Baseline::open(base)?.known(paths)?;
            wanted.iter_mut().zip(known).for_each(|(file, known)| file.accepts.extend(known));
        }
        Ok(wanted)
    }

    /// The real path of the folder that is written in, and for a single file its name there.
    fn place(&self, is_folder: bool) -> Result<(PathBuf, Option<RelPath>)> {
        let real = self.to.canonicalize().context(|| format!("cannot write {:?}", self.to))?;
        match (real.parent(), real.file_name()) {
            (Some(parent), Some(name)) if !is_folder => {
                Ok((parent.into(), Some(name.as_bytes().into())))
            }
            _ => Ok((real, None)),
        }
    }

    fn inside_path(&self, below: &[u8]) -> Option<RelPath> {
        let top = self.inside.as_ref()?;
        Some(if below.is_empty() { top.clone() } else { tree::join(top, below) })
    }

    fn new_entry_file(&self) -> Result<EntryFile> {
        Journal(self.state.clone()).new_entry_file(&self.origin.lineage[0], "pull")
    }
}

/// A source whose first entry has been looked at.
struct Peeked<'a>(Option<Entry>, &'a mut dyn Source);

impl Source for Peeked<'_> {
    fn entry(&mut self) -> Result<Entry, Fault> {
        self.0.take().map_or_else(|| self.1.entry(), Ok)
    }

    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        self.1.pour(sink)
    }
}
