//! A repo as a sandbox gets it: the selected files, with git directories that work where they arrive.

use std::collections::VecDeque;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use sandboxer_guest::error::Fault;
use sandboxer_guest::tree::{Entry, Pack, Poured, Sink, Source};
use tempfile::TempDir;

use super::Selection;
use super::git::borrowed::{Borrowed, without_work_tree};
use super::git::repositories::is_git_dir;
use super::git::secrets::{self, GitFile};
use super::git::settings::Settings;
use super::git::subfolder;

/// What a copy of a repo gets so that git works in it.
#[derive(Default)]
pub struct ForGit {
    pub settings: Settings,
    /// A folder whose `.git` is added, if the repo is a subfolder.
    pub repository: Option<TempDir>,
}

impl ForGit {
    /// Bytes that differ if a copy would get something else.
    pub fn fingerprint(&self) -> Vec<u8> {
        let mut bytes = format!("{:?}", self.settings).into_bytes();
        if let Some(made) = &self.repository {
            for name in subfolder::DEFINING_FILES {
                bytes.push(0);
                bytes
                    .extend(std::fs::read(made.path().join(".git").join(name)).unwrap_or_default());
            }
        }
        bytes
    }
}

/// A [`Selection`], as a [`Source`].
pub struct Copied<'a> {
    files: &'a Selection,
    main: Pack<'a>,
    /// The innermost open folder of `main`, relative to the root. `None` before the root.
    folder: Option<PathBuf>,
    /// The git directory that is being put in.
    inserted: Option<Inserted<'a>>,
    /// Whether the root's `Up` is all that is left of `main`.
    is_closing: bool,
}

/// A `.git` that holds the entries of several folders.
struct Inserted<'a> {
    /// Relative to the root.
    path: PathBuf,
    packs: VecDeque<Pack<'a>>,
    /// How many folders of the first pack are open.
    depth: usize,
    has_begun: bool,
}

impl<'a> Copied<'a> {
    pub(super) fn new(files: &'a Selection) -> Self {
        let mut main = files.pack();
        if let Some(git) = files.for_git() {
            main = main.rewriting(move |path, file| {
                let scrubbed = files.scrubbed(path, file)?;
                if !path.ends_with("config") || !path.iter().any(|name| name == ".git") {
                    return Ok(scrubbed);
                }
                let git_dir = files.root().join(path).with_file_name("");
                if !is_git_dir(&git_dir) {
                    return Ok(scrubbed);
                }
                Ok(Some(git.settings.added_to(&or_read(scrubbed, file, path)?, &git_dir)))
            });
        }
        Self { files, main, folder: None, inserted: None, is_closing: false }
    }

    /// The next entry of `main`. `None` if a git directory takes its place, or comes before it.
    fn next_of_main(&mut self) -> Result<Option<Entry>, Fault> {
        let entry = self.main.entry()?;
        let Some(folder) = &mut self.folder else {
            self.folder = Some(PathBuf::new());
            return Ok(Some(entry));
        };
        match &entry {
            Entry::Dir { name, .. } => folder.push(name),
            Entry::Up if folder.as_os_str().is_empty() => {
                if let Some(made) = self.files.for_git().and_then(|git| git.repository.as_ref()) {
                    let pack = Pack::new(&made.path().join(".git"));
                    self.inserted = Some(Inserted::new(".git".into(), [pack].into()));
                    self.is_closing = true;
                    return Ok(None);
                }
            }
            Entry::Up => _ = folder.pop(),
            Entry::File { name, .. } | Entry::Link { name, .. } if name == ".git" => {
                let path = folder.join(name);
                if let Some(borrowed) = self.files.borrowed(&path) {
                    // A pattern such as `.git/` has let the file through, and means the directory.
                    if self.files.keeps(&path, true) {
                        let packs = packs_of(self.files, borrowed, &path);
                        self.inserted = Some(Inserted::new(path, packs));
                    }
                    return Ok(None);
                }
            }
            _ => {}
        }
        Ok(Some(entry))
    }
}

impl Source for Copied<'_> {
    fn entry(&mut self) -> Result<Entry, Fault> {
        loop {
            let next = match &mut self.inserted {
                Some(inserted) if inserted.packs.is_empty() => {
                    self.inserted = None;
                    Some(Entry::Up)
                }
                Some(inserted) => inserted.next()?,
                None if self.is_closing => Some(Entry::Up),
                None => self.next_of_main()?,
            };
            if let Some(entry) = next {
                return Ok(entry);
            }
        }
    }

    fn pour(&mut self, sink: &mut dyn Sink) -> Result<Option<Poured>, Fault> {
        let inserted = self.inserted.as_mut().and_then(|inserted| inserted.packs.front_mut());
        inserted.unwrap_or(&mut self.main).pour(sink)
    }
}

impl<'a> Inserted<'a> {
    fn new(path: PathBuf, packs: VecDeque<Pack<'a>>) -> Self {
        Self { path, packs, depth: 0, has_begun: false }
    }

    /// `None` where one folder ends or the next begins.
    fn next(&mut self) -> Result<Option<Entry>, Fault> {
        let Some(pack) = self.packs.front_mut() else { return Ok(None) };
        let entry = pack.entry()?;
        self.depth += usize::from(matches!(entry, Entry::Dir { .. }));
        self.depth -= usize::from(entry == Entry::Up);
        Ok(match (entry, self.depth) {
            (Entry::Dir { mode, mtime, .. }, 1) => {
                let is_first = !std::mem::replace(&mut self.has_begun, true);
                is_first.then(|| Entry::Dir { name: ".git".into(), mode, mtime })
            }
            (_, 0) => {
                self.packs.pop_front();
                None
            }
            (Entry::HardLink { name, first }, _) => {
                Some(Entry::HardLink { name, first: self.path.join(first).into() })
            }
            (entry, _) => Some(entry),
        })
    }
}

/// The parts of the git directory that the copy has at `dot_git`, without their secrets.
fn packs_of<'a>(files: &'a Selection, borrowed: Borrowed, dot_git: &Path) -> VecDeque<Pack<'a>> {
    let borrowed = Rc::new(borrowed);
    let pack_of = |folder: PathBuf| {
        let keep = {
            let (borrowed, folder, dot_git) =
                (Rc::clone(&borrowed), folder.clone(), dot_git.to_owned());
            move |path: &Path, is_folder| {
                borrowed.takes(&folder, path) && files.keeps(&dot_git.join(path), is_folder)
            }
        };
        let pack = Pack::filtered(&folder, keep).linkless(true);
        let (borrowed, dot_git) = (Rc::clone(&borrowed), dot_git.to_owned());
        pack.rewriting(move |path, file| {
            let in_copy = dot_git.join(path);
            if !borrowed.is_config(&folder.join(path)) {
                return files.scrubbed(&in_copy, file);
            }
            let scrubbed = files.scrubbed_unless_included(GitFile::Config, &in_copy, file)?;
            let text = without_work_tree(&or_read(scrubbed, file, &in_copy)?);
            Ok(Some(match files.for_git().filter(|_| path == Path::new("config")) {
                Some(git) => git.settings.added_to(&text, &folder),
                None => text,
            }))
        })
    };
    borrowed.folders().into_iter().map(pack_of).collect()
}

/// The contents that a file is to have so far.
fn or_read(scrubbed: Option<Vec<u8>>, file: &File, path: &Path) -> Result<Vec<u8>, Fault> {
    scrubbed.map_or_else(|| secrets::read(file, path), Ok)
}
