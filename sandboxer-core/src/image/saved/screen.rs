//! Taking credentials out of a saved image, by the rules that hold for a tree of files.
//!
//! Every layer that a sandbox committed is searched: a lower one still has what a later one deleted.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::plan::WORKDIR;

use super::layers::{Edits, Image, Index, Kind};
use crate::model::printable;
use crate::workspace::git_index::{MAX_INDEX, Tracked};
use crate::workspace::{GitFile, LeftOut, git_config_values, is_credential};
use crate::{Error, ErrorCode, Result};

/// A file of git's is searched in memory.
const MAX_FILE: u64 = MAX_INDEX as u64;

/// The archive that an engine has saved of a snapshot.
pub struct ImageScreen {
    archive: PathBuf,
    image: Image,
    workspace: PathBuf,
    homes: BTreeSet<PathBuf>,
    /// The folders that are searched. A system's own files are no credentials, whatever their names.
    folders: BTreeSet<PathBuf>,
    /// What the repository tracks whose top each folder is. Each index is read when it is first needed.
    tops: RefCell<HashMap<PathBuf, Option<Tracked>>>,
    /// How many bytes of tracked paths may still be kept.
    room: Cell<usize>,
}

impl ImageScreen {
    /// `home` is the `HOME` of the profile's `env`, if that has one.
    pub fn open(archive: &Path, workdir: &Path, home: Option<&str>) -> Result<Self> {
        let image = Image::open(archive).map_err(failed)?;
        let passwd = text_at(&image, "/etc/passwd".as_ref());
        let passwd = String::from_utf8_lossy(&passwd);
        let of_accounts = passwd.lines().filter_map(|line| line.split(':').nth(5));
        let variables = image.config["config"]["Env"].as_array().into_iter().flatten();
        let of_image = variables.filter_map(|entry| entry.as_str()?.strip_prefix("HOME="));
        let homes = of_accounts.chain(of_image).chain(home).chain(["/root"]);
        let homes: BTreeSet<_> = homes.map(|home| image.resolve(home.as_ref())).collect();

        let others = [WORKDIR, "/home", "/tmp", "/var/tmp"].map(|it| image.resolve(it.as_ref()));
        let others = others.into_iter().chain([image.resolve(workdir)]);
        let folders = homes.iter().filter(|home| home.parent().is_some()).cloned().chain(others);
        Ok(Self {
            archive: archive.into(),
            workspace: image.resolve(workdir),
            folders: folders.collect(),
            homes,
            image,
            tops: RefCell::default(),
            room: MAX_INDEX.into(),
        })
    }

    /// Replaces the archive with one that has no credentials, and names them.
    pub fn rewrite(&self, unwanted: &AtomicBool) -> Result<Vec<String>> {
        let mut withheld = BTreeSet::new();
        let mut rewrite = || -> io::Result<()> {
            let git_files = self.git_files()?;
            let mut edits = BTreeMap::new();
            for layer in self.image.first_committed()..self.image.layers.len() {
                edits.insert(layer, self.edits(layer, &git_files, &mut withheld)?);
            }
            edits.retain(|_, edits| !edits.is_empty());
            // An image with nothing to withhold keeps its id.
            if edits.is_empty() {
                return Ok(());
            }
            let file = tempfile::NamedTempFile::new_in(self.archive.with_file_name(""))?;
            self.image.write(file.as_file(), &edits, unwanted)?;
            Ok(file.persist(&self.archive).map(drop)?)
        };
        rewrite().map_err(failed)?;
        let shown = withheld.iter().map(|path| path.strip_prefix(&self.workspace).unwrap_or(path));
        Ok(shown.map(|path| path.to_string_lossy().into_owned()).collect())
    }

    /// Whether a path of the diff's base may be exported. One that may not is added to `left_out`.
    pub fn keeps_in_workspace(&self, relative: &Path, left_out: &LeftOut) -> bool {
        let path = self.workspace.join(relative);
        let found = self.image.find(&path).map(|index| &self.image.entry(index).kind);
        let withheld = self.withholds(&path, found == Some(&Kind::Folder));
        if let Some(name) = withheld {
            left_out.add_credential(name.strip_prefix(&self.workspace).unwrap_or(name));
        }
        withheld.is_none()
    }

    fn edits(
        &self,
        layer: usize,
        git_files: &HashMap<&Path, GitFile>,
        withheld: &mut BTreeSet<PathBuf>,
    ) -> io::Result<Edits> {
        let mut edits = Edits::new();
        let mut dropped = HashSet::new();
        for (position, entry) in self.image.layers[layer].entries.iter().enumerate() {
            let (index, path) = ((layer, position), entry.path.as_path());
            let is_visible = self.image.find(path) == Some(index);
            let name = match &entry.kind {
                Kind::Whiteout(_) => path.parent().and_then(|folder| self.withholds(folder, true)),
                // It has the same contents, and could not be made without the entry that holds them.
                Kind::HardLink(target) if dropped.contains(target) => {
                    self.withholds(path, false).or(Some(path))
                }
                kind => self.withholds(path, *kind == Kind::Folder),
            };
            // Git tracks the file that is there now, which says nothing of the one that it replaced.
            let is_replaced =
                entry.kind == Kind::File && !is_visible && self.is_named_so(path, false);
            if name.is_some() || is_replaced {
                withheld.extend(name.map(Path::to_owned));
                dropped.insert(&entry.path);
                edits.insert(position, None);
            } else if let Some(kind) = git_files.get(path)
                && !(is_visible && self.is_tracked(path))
                && let Some(scrubbed) = kind.scrub_text(&self.image.read(index, MAX_FILE)?)
            {
                withheld.insert(path.into());
                edits.entry(self.image.holder(index).1).or_insert(Some(scrubbed));
            }
        }
        Ok(edits)
    }

    /// The name to report, if `path` stays behind: its own, or that of the folder which it goes with.
    fn withholds<'p>(&self, path: &'p Path, is_folder: bool) -> Option<&'p Path> {
        let named =
            path.ancestors().take_while(|it| self.is_named_so(it, is_folder || *it != path));
        named.filter(|it| !self.is_tracked(it)).last()
    }

    /// Whether `path` has the name of a credential, in a place that is searched.
    fn is_named_so(&self, path: &Path, is_folder: bool) -> bool {
        is_credential(path, is_folder) && self.is_searched(path)
    }

    fn is_searched(&self, path: &Path) -> bool {
        // An account may have `/` for a home.
        path.as_os_str().as_bytes().starts_with(b"/.")
            || path.ancestors().any(|folder| self.folders.contains(folder))
    }

    /// Whether the nearest repository around `path` tracks it, or anything below it.
    fn is_tracked(&self, path: &Path) -> bool {
        let mut tops = self.tops.borrow_mut();
        for top in path.ancestors().skip(1) {
            if let Some(tracked) = tops.entry(top.into()).or_insert_with(|| self.index_of(top)) {
                let below = path.strip_prefix(top).unwrap_or(path);
                return tracked.covers(below.as_os_str().as_bytes());
            }
        }
        false
    }

    /// `None` unless `top` is the top of a repository.
    fn index_of(&self, top: &Path) -> Option<Tracked> {
        let mut git_dir = self.image.resolve(&top.join(".git"));
        if self.image.entry(self.image.find(&git_dir)?).kind != Kind::Folder {
            let pointer = text_at(&self.image, &git_dir);
            git_dir = top.join(OsStr::from_bytes(pointer.strip_prefix(b"gitdir:")?.trim_ascii()));
        }
        let mut room = self.room.get();
        let tracked = Tracked::parse(&text_at(&self.image, &git_dir.join("index")), &mut room);
        self.room.set(room);
        Some(tracked)
    }

    /// The paths that may hold secrets of git's in any layer.
    fn git_files(&self) -> io::Result<HashMap<&Path, GitFile>> {
        let mut versions = HashMap::<&Path, Vec<Index>>::new();
        for (number, layer) in self.image.layers.iter().enumerate() {
            for (position, entry) in layer.entries.iter().enumerate() {
                versions.entry(&entry.path).or_default().push((number, position));
            }
        }
        let is_git_dir = |folder: &Path| {
            let has = |name| versions.contains_key(folder.join(name).as_path());
            has("HEAD") && (has("objects") || has("commondir"))
        };
        let by_name =
            versions.keys().filter_map(|path| Some((*path, GitFile::of(path, is_git_dir)?)));
        let mut found: HashMap<_, _> = by_name.filter(|(path, _)| self.is_searched(path)).collect();

        let configs = found.iter().filter(|(_, kind)| **kind == GitFile::Config);
        let mut pending: Vec<_> = configs.map(|(path, _)| *path).collect();
        while let Some(config) = pending.pop() {
            for index in &versions[config] {
                for included in self.included_by(config, &self.image.read(*index, MAX_FILE)?) {
                    if let Some((path, _)) = versions.get_key_value(included.as_path())
                        && found.insert(path, GitFile::Config).is_none()
                    {
                        pending.push(path);
                    }
                }
            }
        }
        Ok(found)
    }

    /// The files that a configuration of git's includes, whichever account reads it.
    fn included_by(&self, config: &Path, text: &[u8]) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for value in git_config_values(text, "include", "path") {
            let path = Path::new(OsStr::from_bytes(&value));
            match path.strip_prefix("~") {
                Ok(rest) => paths.extend(self.homes.iter().map(|home| home.join(rest))),
                Err(_) => paths.push(config.with_file_name("").join(path)),
            }
        }
        paths.iter().map(|path| self.image.resolve(path)).collect()
    }
}

/// The contents of the file that a container would find at `path`, or nothing.
fn text_at(image: &Image, path: &Path) -> Vec<u8> {
    let found = image.find(&image.resolve(path));
    found.and_then(|index| image.read(index, MAX_FILE).ok()).unwrap_or_default()
}

fn failed(error: io::Error) -> Error {
    let action = "cannot take the credentials out of the image";
    if error.raw_os_error().is_some() {
        return Error::os(action, error);
    }
    let code = match error.kind() {
        io::ErrorKind::FileTooLarge => ErrorCode::TooLarge,
        _ => ErrorCode::BackendFailed,
    };
    Error::new(code, format!("{action}: {}", printable(&error.to_string())))
        .with_hint("export it with its secrets, or take a snapshot of the kind `filesystem`")
}
