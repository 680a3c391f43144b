//! The git repositories in and around a folder of the host, and what they track.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::tree::open_regular;

use super::config;
use super::index::{MAX_INDEX, Tracked};

pub const MAX_CONFIG: usize = 1 << 20;

/// Git gives up on includes that nest deeper.
const MAX_INCLUDE_DEPTH: usize = 10;

/// A cache of repositories. Each index is read on first use.
pub struct Repositories {
    /// By folder: the repository that it is the top of, if any.
    tops: HashMap<PathBuf, Option<Repository>>,
    /// How many bytes of paths may still be kept.
    budget: usize,
}

struct Repository {
    git_dir: PathBuf,
    tracked: Tracked,
}

impl Default for Repositories {
    fn default() -> Self {
        Self { tops: HashMap::new(), budget: MAX_INDEX }
    }
}

impl Repositories {
    /// The git directory of the repository that tracks the absolute `path`, or anything below it.
    pub fn tracking(&mut self, path: &Path) -> Option<&Path> {
        let top = path.ancestors().skip(1).find(|folder| self.is_top(folder))?;
        let repository = self.tops.get(top)?.as_ref()?;
        let below = path.strip_prefix(top).ok()?.as_os_str().as_bytes();
        repository.tracked.covers(below).then_some(&repository.git_dir)
    }

    fn is_top(&mut self, folder: &Path) -> bool {
        let open = || {
            let git_dir = git_dir_of(folder)?;
            let index = read_start(&git_dir.join("index"), self.budget);
            Some(Repository { git_dir, tracked: Tracked::parse(&index, &mut self.budget) })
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
