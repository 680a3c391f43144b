//! The git directory of a linked worktree or a submodule, where it lies outside the tree that is copied.
//! The copy gets a git directory of its own, made from that.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::config;
use super::repositories::{common_dir, config_files, git_dir_of, read_start, settings};

/// What all work trees of a repository share (`gitrepository-layout`).
const SHARED: [&str; 13] = [
    "branches",
    "config",
    "description",
    "hooks",
    "info",
    "lfs",
    "logs",
    "objects",
    "packed-refs",
    "refs",
    "remotes",
    "rr-cache",
    "shallow",
];

/// What belongs to other work trees, or ties this one to its place on the host.
const LEFT_BEHIND: [&str; 5] = ["commondir", "gitdir", "locked", "modules", "worktrees"];

/// A git directory that a work tree has elsewhere.
pub struct Borrowed {
    /// It has `HEAD` and the index.
    own: PathBuf,
    /// It has the objects and the refs. For a submodule it is `own`.
    common: PathBuf,
    /// The config files, and those that they include.
    configs: Vec<PathBuf>,
}

impl Borrowed {
    /// The git directory of the work tree `top`, if it lies outside `root`. Both are real paths.
    ///
    /// The directory must name `top` as its work tree. Otherwise any `.git` file could have another
    /// repository of the host copied into a sandbox.
    pub fn of(top: &Path, root: &Path) -> Option<Self> {
        let own = git_dir_of(top).filter(|dir| !dir.starts_with(root))?;
        let common = common_dir(&own);
        let work_tree = if common == own {
            own.join(settings(&own, "core", "worktree").pop()?)
        } else {
            // Such a work tree has `HEAD` in a reftable of its own, and two do not make one.
            if common.join("reftable").exists() {
                return None;
            }
            let dot_git = read_start(&own.join("gitdir"), 4096);
            own.join(OsStr::from_bytes(dot_git.trim_ascii())).parent()?.into()
        };
        if work_tree.canonicalize().ok()? != top {
            return None;
        }
        let configs = [config_files(&own), config_files(&common)].concat();
        Some(Self { own, common, configs })
    }

    /// The folders whose entries make up the copy's git directory.
    pub fn folders(&self) -> Vec<PathBuf> {
        let mut folders = vec![self.own.clone(), self.common.clone()];
        folders.dedup();
        folders
    }

    /// Whether the copy takes `path` from `folder`, given that it takes the folder above `path`.
    pub fn takes(&self, folder: &Path, path: &Path) -> bool {
        let Some(first) = path.iter().next() else { return false };
        if LEFT_BEHIND.iter().any(|name| first == *name) {
            return false;
        }
        if self.own == self.common {
            return true;
        }
        let is_included = |config: &PathBuf| {
            first != "config.worktree" && config.starts_with(self.common.join(first))
        };
        let is_shared =
            SHARED.iter().any(|name| first == *name) || self.configs.iter().any(is_included);
        let of_the_main_work_tree = ["logs/HEAD", "info/sparse-checkout", "refs/bisect"];
        is_shared == (folder == self.common)
            && !of_the_main_work_tree.iter().any(|name| path == Path::new(name))
    }

    /// Whether git reads the file at this real path as config.
    pub fn is_config(&self, path: &Path) -> bool {
        self.configs.iter().any(|config| config == path)
    }
}

/// A config without the settings that say where the work tree is, or that there is none.
pub fn without_work_tree(text: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for item in config::items(text) {
        if item.section == "core" && matches!(&*item.key, "worktree" | "bare") {
            // It may have shared a line with its section's header.
            kept.extend(kept.ends_with(b"]").then_some(b'\n'));
        } else {
            kept.extend(item.text);
        }
    }
    kept
}
