//! Which paths git would ignore. Rules are read only when there is a new path to judge.

use std::collections::{BTreeSet, HashMap, HashSet};

use ignore::gitignore::Gitignore;
use sandboxer_guest::tree::{ancestors, join, split};
use serde::{Deserialize, Serialize};

use super::pattern;
use crate::Result;
use crate::changes::view::View;
use crate::changes::{RelPath, to_path};

pub const FILE: &[u8] = b".gitignore";

/// The size limit for all ignore files together. A pattern can cost a regular expression, on the host.
pub const MAX_RULES: usize = 1 << 20;
const MAX_PATTERNS: usize = 10_000;

/// A file of rules that lies above the workspace. Bases store these by position.
#[derive(Clone, Serialize, Deserialize)]
pub struct OuterRules {
    /// The workspace, relative to the folder that the rules are for.
    pub prefix: RelPath,
    pub text: Vec<u8>,
}

/// Whether the `outer` rules, nearest first, ignore the workspace itself or a folder above it.
pub fn hide_the_workspace(outer: &[OuterRules]) -> bool {
    let mut budget = MAX_PATTERNS;
    let verdict = |OuterRules { prefix, text }: &OuterRules| {
        let rules = parse(text, &mut budget);
        let verdict = rules.matched_path_or_any_parents(to_path(prefix), true);
        (!verdict.is_none()).then(|| verdict.is_ignore())
    };
    outer.iter().filter(|rules| !rules.prefix.is_empty()).find_map(verdict) == Some(true)
}

pub struct Rules<'a> {
    /// The text of `.git/info/exclude`, as the base has it.
    exclude_text: &'a [u8],
    outer: &'a [OuterRules],
    /// `exclude_text` and `outer`, parsed on first use, each with the path from its folder to the workspace.
    fallback: Option<Vec<(Gitignore, &'a [u8])>>,
    /// The folders that have rules: not yet read, and read.
    unread: HashSet<RelPath>,
    read: HashMap<RelPath, Gitignore>,
    budget: usize,
    patterns_left: usize,
    repositories: BTreeSet<RelPath>,
    ignored_folders: HashMap<RelPath, bool>,
}

impl<'a> Rules<'a> {
    pub fn new(exclude_text: &'a [u8], outer: &'a [OuterRules]) -> Self {
        let (unread, read, repositories, ignored_folders) = Default::default();
        Self {
            exclude_text,
            outer,
            fallback: None,
            unread,
            read,
            budget: MAX_RULES,
            patterns_left: MAX_PATTERNS,
            repositories,
            ignored_folders,
        }
    }

    /// Records that `folder` has a `.gitignore`.
    pub fn note(&mut self, folder: &[u8]) {
        self.unread.insert(folder.into());
    }

    /// Reads the rules that bear on these paths.
    pub fn prepare<'p>(
        &mut self,
        view: &mut View,
        paths: impl Iterator<Item = &'p RelPath>,
    ) -> Result<()> {
        let mut folders = BTreeSet::new();
        for path in paths.take_while(|_| !self.unread.is_empty()) {
            folders.extend(above(path).filter(|folder| self.unread.contains(*folder)));
        }
        let files: Vec<_> = folders.iter().map(|folder| join(folder, FILE)).collect();
        for (folder, text) in folders.into_iter().zip(view.read(&files, &mut self.budget)?) {
            self.unread.remove(folder);
            self.read.insert(folder.into(), parse(&text, &mut self.patterns_left));
        }
        Ok(())
    }

    /// Records that `folder` is the top of a repository, such as a submodule.
    pub fn note_repository(&mut self, folder: &[u8]) {
        self.repositories.insert(folder.into());
    }

    /// The top folder of each repository that was found.
    pub fn into_repositories(self) -> BTreeSet<RelPath> {
        self.repositories
    }

    /// The top of the innermost repository that holds `path`.
    pub fn repository_of<'p>(&self, path: &'p [u8]) -> &'p [u8] {
        ancestors(path).find(|folder| self.repositories.contains(*folder)).unwrap_or_default()
    }

    /// As in git, nothing can be taken back out of an ignored folder, and no rule reaches into another
    /// repository.
    pub fn ignores(&mut self, path: &[u8], is_folder: bool) -> bool {
        let folder = split(path).0;
        let top = self.repository_of(path);
        let is_inside_ignored = match self.ignored_folders.get(folder) {
            Some(known) => *known,
            None => {
                let is_ignored = folder != top && self.ignores(folder, true);
                self.ignored_folders.insert(folder.into(), is_ignored);
                is_ignored
            }
        };
        let fallback = self.fallback.get_or_insert_with(|| {
            let mut budget = MAX_PATTERNS;
            let outer = self.outer.iter().map(|rules| (&rules.text[..], &rules.prefix[..]));
            let all = [(self.exclude_text, &[][..])].into_iter().chain(outer);
            all.map(|(text, prefix)| (parse(text, &mut budget), prefix)).collect()
        });
        let nearest_first = above(path).take_while(|folder| folder.len() >= top.len());
        let inner = nearest_first.filter_map(|folder| {
            Some(self.read.get(folder)?.matched(to_path(below(folder, path)), is_folder))
        });
        let outer = fallback.iter().filter(|_| top.is_empty());
        let outer =
            outer.map(|(rules, prefix)| rules.matched(to_path(&join(prefix, path)), is_folder));
        is_inside_ignored
            || inner.chain(outer).find(|it| !it.is_none()).is_some_and(|it| it.is_ignore())
    }
}

fn above(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    ancestors(path).chain([&b""[..]])
}

/// `path`, relative to a folder above it.
pub fn below<'p>(folder: &[u8], path: &'p [u8]) -> &'p [u8] {
    if folder.is_empty() { path } else { &path[folder.len() + 1..] }
}

/// The lines of a file of rules that are neither empty nor comments.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    lines.filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn parse(text: &[u8], budget: &mut usize) -> Gitignore {
    let text = String::from_utf8_lossy(text);
    let patterns: Vec<_> = lines(&text).take(*budget).collect();
    *budget -= patterns.len();
    pattern::compile(patterns)
}
