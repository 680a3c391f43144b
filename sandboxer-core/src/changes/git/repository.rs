//! The git repositories in a tree, and the one around it: where their files are, and what they track.

use std::collections::HashMap;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::tree::{ancestors, is_one_name, join, split};

use crate::changes::left_out::gitignore::{self, MAX_RULES, OuterRules, below};
use crate::changes::view::View;
use crate::changes::{RelPath, to_path};
use crate::workspace::git_index::{MAX_INDEX, Tracked};
use crate::workspace::read_start;
use crate::{Result, workspace};

/// The repository of this host that a workspace's source belongs to, and whose git directory was not
/// copied: the source is a subfolder of it, a linked worktree or a submodule.
#[derive(Clone)]
pub(crate) struct Outer {
    top: PathBuf,
    git_dir: PathBuf,
    /// The source, relative to `top`.
    prefix: RelPath,
}

impl Outer {
    pub fn of(source: &Path) -> Option<Self> {
        let top = source.ancestors().find(|it| it.join(".git").symlink_metadata().is_ok())?;
        let foreign = workspace::foreign_git_dir(top);
        let git_dir = if top == source { foreign? } else { foreign.unwrap_or(top.join(".git")) };
        let prefix = source.strip_prefix(top).ok()?.as_os_str().as_bytes().into();
        Some(Self { top: top.into(), git_dir, prefix })
    }

    /// This repository's ignore rules that apply to the source.
    pub fn rules(&self) -> Vec<OuterRules> {
        // A linked worktree shares `info` with the main one.
        let common = read_start(&self.git_dir.join("commondir"), 4096);
        let exclude = self.git_dir.join(to_path(common.trim_ascii())).join("info/exclude");
        let above = ancestors(&self.prefix).chain((!self.prefix.is_empty()).then_some(&b""[..]));
        let in_folder = |folder: &[u8]| OuterRules {
            prefix: below(folder, &self.prefix).into(),
            text: read_start(&self.top.join(to_path(&join(folder, gitignore::FILE))), MAX_RULES),
        };
        let mut all: Vec<_> = above.map(in_folder).collect();
        all.push(OuterRules { prefix: self.prefix.clone(), text: read_start(&exclude, MAX_RULES) });
        // A folder that the repository ignores as a whole is a project of its own.
        if gitignore::hide_the_workspace(&all) {
            all.clear();
        }
        all
    }
}

/// The git directory of the repository at `top`.
pub fn git_dir(view: &mut View, top: &[u8]) -> Result<RelPath> {
    let dot_git = join(top, b".git");
    let pointer = view.read(std::slice::from_ref(&dot_git), &mut 4096)?.concat();
    // That of a submodule is a file such as `gitdir: ../.git/modules/NAME`.
    let follow = |relative: &[u8]| {
        relative.trim_ascii().split(|byte| *byte == b'/').try_fold(top.to_vec(), |folder, name| {
            match name {
                b".." if !folder.is_empty() => Some(split(&folder).0.to_vec()),
                _ => is_one_name(to_path(name).as_os_str()).then(|| join(&folder, name)),
            }
        })
    };
    let folder = pointer.strip_prefix(b"gitdir:").and_then(follow);
    Ok(folder.filter(|it| ancestors(it).count() < 200).unwrap_or(dot_git))
}

/// A file of that git directory. Empty if there is none that fits in `budget`.
pub fn git_file(view: &mut View, top: &[u8], name: &str, mut budget: usize) -> Result<Vec<u8>> {
    let path = join(&git_dir(view, top)?, name.as_bytes());
    Ok(view.read(&[path], &mut budget)?.concat())
}

/// What each repository tracks. An index is read when it is first needed.
pub struct Indexes<'a> {
    outer: Option<&'a Outer>,
    read: HashMap<RelPath, Tracked>,
    budget: usize,
}

impl<'a> Indexes<'a> {
    pub fn new(outer: Option<&'a Outer>) -> Self {
        Self { outer, read: HashMap::new(), budget: MAX_INDEX }
    }

    /// Whether the repository at `top` tracks `path`, or anything below it.
    pub fn cover(&mut self, view: &mut View, top: &[u8], path: &[u8]) -> Result<bool> {
        let outer = self.outer.filter(|_| top.is_empty());
        if !self.read.contains_key(top) {
            let index = match outer {
                Some(outer) => read_start(&outer.git_dir.join("index"), self.budget),
                None => git_file(view, top, "index", self.budget)?,
            };
            self.read.insert(top.to_vec(), Tracked::parse(&index, &mut self.budget));
        }
        let prefix = outer.map_or(&[][..], |outer| &outer.prefix);
        Ok(self.read[top].covers(&join(prefix, below(top, path))))
    }
}
