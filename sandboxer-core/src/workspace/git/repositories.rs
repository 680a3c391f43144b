//! The git repositories in and around a folder of the host, and what they track.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::tree::open_regular;
use sha2::{Digest, Sha256};

use super::config;
use super::index::{MAX_INDEX, Tracked};

pub const MAX_CONFIG: usize = 1 << 20;

/// Git gives up on includes that nest deeper.
const MAX_INCLUDE_DEPTH: usize = 10;

/// A larger file is not compared with its blob.
const MAX_COMPARED: usize = 16 << 20;

/// A cache of repositories. Each index is read on first use.
pub struct Repositories {
    /// By folder: the repository that it is the top of, if any.
    tops: HashMap<PathBuf, Option<Repository>>,
    /// How many bytes of indexes and their paths may still be kept.
    budget: usize,
}

struct Repository {
    git_dir: PathBuf,
    tracked: Tracked,
    index: Vec<u8>,
}

impl Repository {
    /// Whether the index names a blob with these contents.
    fn has_blob(&self, contents: &[u8]) -> bool {
        let object = [format!("blob {}\0", contents.len()).as_bytes(), contents].concat();
        let sha1 = sha1_smol::Sha1::from(&object).digest().bytes();
        let ids = [&sha1[..], &Sha256::digest(&object)[..]];
        ids.iter().any(|id| memchr::memmem::find(&self.index, id).is_some())
    }
}

impl Default for Repositories {
    fn default() -> Self {
        Self { tops: HashMap::new(), budget: MAX_INDEX }
    }
}

impl Repositories {
    /// The git directory of the repository that tracks the absolute `path`, or anything below it.
    pub fn tracking(&mut self, path: &Path) -> Option<&Path> {
        Some(&self.tracker(path)?.git_dir)
    }

    /// Whether git tracks the absolute `path` and, if that is a file, has the contents that it has now. A
    /// tracked name proves nothing: `git reset` to a sandbox's commit puts the workload's names in the index.
    pub fn holds(&mut self, path: &Path) -> bool {
        let Some(repository) = self.tracker(path) else { return false };
        if !path.symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
            return true;
        }
        let contents = read_start(path, MAX_COMPARED);
        // Git may have converted the line ends as it checked the file out.
        repository.has_blob(&contents)
            || str::from_utf8(&contents)
                .is_ok_and(|text| repository.has_blob(text.replace("\r\n", "\n").as_bytes()))
    }

    fn tracker(&mut self, path: &Path) -> Option<&Repository> {
        let top = path.ancestors().skip(1).find(|folder| self.is_top(folder))?;
        let repository = self.tops.get(top)?.as_ref()?;
        let below = path.strip_prefix(top).ok()?.as_os_str().as_bytes();
        repository.tracked.covers(below).then_some(repository)
    }

    fn is_top(&mut self, folder: &Path) -> bool {
        let open = || {
            let git_dir = git_dir_of(folder)?;
            let index = read_start(&git_dir.join("index"), self.budget);
            let tracked = Tracked::parse(&index, &mut self.budget);
            self.budget = self.budget.saturating_sub(index.len());
            Some(Repository { git_dir, tracked, index })
        };
        self.tops.entry(folder.into()).or_insert_with(open).is_some()
    }
}

/// The real path of the git directory that `folder/.git` is, or leads to.
pub fn git_dir_of(folder: &Path) -> Option<PathBuf> {
    let dot_git = folder.join(".git");
    if dot_git.metadata().ok()?.is_dir() {
        return dot_git.canonicalize().ok();
    }
    let pointer = read_start(&dot_git, 4096);
    let path = OsStr::from_bytes(pointer.strip_prefix(b"gitdir:")?.trim_ascii());
    folder.join(path).canonicalize().ok()
}

/// The git directory that has the objects and the refs of `git_dir`. Only a linked worktree's is another.
pub fn common_dir(git_dir: &Path) -> PathBuf {
    let pointer = read_start(&git_dir.join("commondir"), 4096);
    let common = git_dir.join(OsStr::from_bytes(pointer.trim_ascii()));
    common.canonicalize().unwrap_or(common)
}

/// Whether `folder` is the git directory of a repository, a submodule or a linked worktree.
pub fn is_git_dir(folder: &Path) -> bool {
    let has = |name| folder.join(name).symlink_metadata().is_ok();
    has("HEAD") && (has("objects") || has("commondir"))
}

/// The values that a git directory's own configuration gives to a variable.
pub fn settings(git_dir: &Path, section: &str, key: &str) -> Vec<PathBuf> {
    config_files(git_dir).iter().flat_map(|file| paths_in(file, section, key)).collect()
}

/// The real paths of a git directory's configuration, and of the files that it includes.
pub fn config_files(git_dir: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let mut next = vec![git_dir.join("config"), git_dir.join("config.worktree")];
    for _ in 0..=MAX_INCLUDE_DEPTH {
        for file in std::mem::take(&mut next) {
            let Ok(real) = file.canonicalize() else { continue };
            if !found.contains(&real) {
                let included = paths_in(&real, "include", "path");
                next.extend(included.iter().map(|path| file.with_file_name("").join(path)));
                found.push(real);
            }
        }
    }
    found
}

fn paths_in(config: &Path, section: &str, key: &str) -> Vec<PathBuf> {
    let expand = |value: Vec<u8>| {
        let path = Path::new(OsStr::from_bytes(&value));
        match (path.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.into(),
        }
    };
    config::values(&read_start(config, MAX_CONFIG), section, key).into_iter().map(expand).collect()
}

/// The start of a regular file, and nothing of anything else: the repo is not trusted.
pub fn read_start(path: &Path, limit: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Ok((file, _)) = open_regular(path) {
        let _ = file.take(limit as u64).read_to_end(&mut bytes);
    }
    bytes
}
