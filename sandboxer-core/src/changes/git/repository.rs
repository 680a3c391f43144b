//! The git repositories in a tree, and the one around it: where their files are, and what they track.

use std::collections::HashMap;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::tree::{ancestors, is_one_name, join, split};

use super::encoding::ATTRIBUTES;
use crate::changes::left_out::gitignore::{self, MAX_RULES, OuterRules, below};
use crate::changes::left_out::pattern;
use crate::changes::view::View;
use crate::changes::{RelPath, to_path};
use crate::workspace::git::repositories::common_dir;
use crate::workspace::git::subfolder::{Inherited, top_of};
use crate::workspace::git_index::{MAX_INDEX, Tracked};
use crate::workspace::read_start;
use crate::{Result, workspace};

/// The repository of this host that a workspace's source belongs to, and whose git directory lies
/// outside it: the source is a subfolder of it, a linked worktree or a submodule.
#[derive(Clone)]
pub(crate) struct Outer {
    top: PathBuf,
    git_dir: PathBuf,
    /// The source, relative to `top`.
    prefix: RelPath,
}

impl Outer {
    pub fn of(source: &Path) -> Option<Self> {
        let top = top_of(source)?;
        let foreign = workspace::foreign_git_dir(top);
        let git_dir = if top == source { foreign? } else { foreign.unwrap_or(top.join(".git")) };
        let prefix = source.strip_prefix(top).ok()?.as_os_str().as_bytes().into();
        Some(Self { top: top.into(), git_dir, prefix })
    }

    /// This repository's ignore rules that apply to the source.
    pub fn rules(&self) -> Vec<OuterRules> {
        // A linked worktree shares `info` with the main one.
        let exclude = common_dir(&self.git_dir).join("info/exclude");
        let mut all = self.files_above(gitignore::FILE);
        all.push(OuterRules { prefix: self.prefix.clone(), text: read_start(&exclude, MAX_RULES) });
        // A folder that the repository ignores as a whole is a project of its own.
        if gitignore::hide_the_workspace(&all) {
            all.clear();
        }
        all
    }

    /// The rules that a repository of the subfolder alone needs. `None` if it is a project of its own.
    pub fn inherited(&self) -> Option<Inherited> {
        let rules = Some(self.rules()).filter(|rules| !rules.is_empty())?;
        Some(Inherited {
            excludes: from_subfolder(&rules, |line| (line.trim_end_matches(' '), "")),
            attributes: from_subfolder(&self.files_above(ATTRIBUTES), |line| {
                let line = line.trim_start();
                line.split_at(line.find([' ', '\t']).unwrap_or(line.len()))
            }),
        })
    }

    /// The file `name` of each folder above the source, nearest first.
    fn files_above(&self, name: &[u8]) -> Vec<OuterRules> {
        let above = ancestors(&self.prefix).chain((!self.prefix.is_empty()).then_some(&b""[..]));
        let in_folder = |folder: &[u8]| OuterRules {
            prefix: below(folder, &self.prefix).into(),
            text: read_start(&self.top.join(to_path(&join(folder, name))), MAX_RULES),
        };
        above.map(in_folder).collect()
    }
}

/// One file for the subfolder with the lines of `files` that bear on it. `split` parts a line after its pattern.
fn from_subfolder(files: &[OuterRules], split: fn(&str) -> (&str, &str)) -> String {
    let mut joined = String::new();
    // In one file, the last line that matches decides.
    for OuterRules { prefix, text } in files.iter().rev() {
        let prefix = String::from_utf8_lossy(prefix);
        for (pattern, rest) in gitignore::lines(&String::from_utf8_lossy(text)).map(split) {
            for pattern in pattern::from_subfolder(pattern, &prefix) {
                joined += &format!("{pattern}{rest}\n");
            }
        }
    }
    joined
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
    of_outer: Option<Tracked>,
    read: HashMap<RelPath, Tracked>,
    budget: usize,
}

impl<'a> Indexes<'a> {
    pub fn new(outer: Option<&'a Outer>) -> Self {
        Self { outer, of_outer: None, read: HashMap::new(), budget: MAX_INDEX }
    }

    /// Whether the repository at `top` tracks `path`, or anything below it.
    pub fn cover(&mut self, view: &mut View, top: &[u8], path: &[u8]) -> Result<bool> {
        if !self.read.contains_key(top) {
            let index = git_file(view, top, "index", self.budget)?;
            self.read.insert(top.to_vec(), Tracked::parse(&index, &mut self.budget));
        }
        if self.read[top].covers(below(top, path)) {
            return Ok(true);
        }
        let Some(outer) = self.outer.filter(|_| top.is_empty()) else { return Ok(false) };
        let tracked = self.of_outer.get_or_insert_with(|| {
            let index = read_start(&outer.git_dir.join("index"), self.budget);
            Tracked::parse(&index, &mut self.budget)
        });
        Ok(tracked.covers(&join(&outer.prefix, path)))
    }
}
