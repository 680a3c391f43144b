//! The model of the host's checkout, and what an apply, a pull and an undo may do to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use anyhow::ensure;

use crate::harness::*;

/// The first four are in the repo at the start.
pub const PATHS: [&str; 8] = ["a", "b", "d/c", "d/e/f", "g", "h", "d/i", "j/k"];

pub type Files = BTreeMap<&'static str, String>;

pub fn base() -> Files {
    PATHS[..4].iter().map(|path| (*path, format!("base-{path}"))).collect()
}

/// Who last changed a path. A sandbox is known by its number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writer {
    User,
    /// A fork with a higher number than `at` was made after it.
    Apply {
        by: usize,
        at: usize,
    },
    Pull(usize),
}

/// One path that an apply or a pull has changed.
struct Replaced {
    path: &'static str,
    before: Option<String>,
    after: Option<String>,
    writer: Option<Writer>,
}

pub struct Host {
    pub folder: PathBuf,
    files: Files,
    writers: BTreeMap<&'static str, Writer>,
    undo_stack: Vec<Vec<Replaced>>,
    /// All contents that the checkout has ever had.
    pub has_seen: BTreeSet<String>,
}

impl Host {
    pub fn new(folder: PathBuf) -> Result<Self> {
        let (files, writers, undo_stack, has_seen) = Default::default();
        let mut host = Self { folder, files, writers, undo_stack, has_seen };
        for (path, text) in base() {
            host.edit(path, Some(text))?;
        }
        host.writers.clear();
        Ok(host)
    }

    fn read(&self) -> Files {
        let read = |path| Some((path, fs::read_to_string(self.folder.join(path)).ok()?));
        PATHS.into_iter().filter_map(read).collect()
    }

    pub fn must_be_as_modelled(&self) -> Result<()> {
        let found = self.read();
        ensure!(found == self.files, "the host has {found:?}, not {:?}", self.files);
        Ok(())
    }

    /// `None` deletes the file.
    pub fn edit(&mut self, path: &'static str, text: Option<String>) -> Result<()> {
        let whole = self.folder.join(path);
        fs::create_dir_all(whole.with_file_name(""))?;
        match &text {
            Some(text) => fs::write(whole, text)?,
            None if self.files.contains_key(path) => fs::remove_file(whole)?,
            None => return Ok(()),
        }
        self.set(path, text);
        self.writers.insert(path, Writer::User);
        Ok(())
    }

    fn set(&mut self, path: &'static str, text: Option<String>) {
        self.has_seen.extend(text.clone());
        match text {
            Some(text) => self.files.insert(path, text),
            None => self.files.remove(path),
        };
    }

    /// Whether a sandbox of `lineage` would find at `path` what neither it nor the base accounts for.
    fn is_foreign(&self, path: &str, inside: &Files, lineage: &[usize]) -> bool {
        let is_ours = matches!(
            self.writers.get(path),
            Some(Writer::Apply { by, .. } | Writer::Pull(by)) if lineage.contains(by)
        );
        let found = self.files.get(path);
        !is_ours && found != inside.get(path) && found != base().get(path)
    }

    /// A conflict must have a cause, and must have changed nothing.
    pub fn after_a_conflict(&self, inside: &Files, lineage: &[usize]) -> Result<()> {
        let has_cause = PATHS.iter().any(|path| self.is_foreign(path, inside, lineage));
        ensure!(has_cause, "a conflict for no reason: {:?} {:?}", self.files, self.writers);
        self.must_be_as_modelled()
    }

    /// `has_had` is all contents that the sandbox has had or inherited. Tells whether it took any back.
    pub fn after_an_apply(
        &mut self,
        inside: &Files,
        lineage: &[usize],
        has_had: &BTreeSet<String>,
        at: usize,
    ) -> Result<bool> {
        let (found, base, mut took_back) = (self.read(), base(), false);
        let is_own = |writer: &Writer| {
            let Writer::Apply { by, at } = *writer else { return false };
            by == lineage[0] || lineage.windows(2).any(|pair| pair[1] == by && at < pair[0])
        };
        for path in PATHS {
            let is_changed = inside.get(path) != base.get(path);
            let must_match = is_changed || self.writers.get(path).is_some_and(is_own);
            let matches = found.get(path) == inside.get(path);
            let is_untouched = found.get(path) == self.files.get(path);
            ensure!(matches || is_untouched && !must_match, "{path} does not match: {found:?}");
            if !is_changed && !is_untouched {
                let had_it = self.files.get(path).is_none_or(|text| has_had.contains(text));
                ensure!(had_it, "it took back {path}, which it never had");
                took_back = true;
            }
        }
        self.take(found, Writer::Apply { by: lineage[0], at }).map(|()| took_back)
    }

    pub fn after_a_pull(&mut self, inside: &Files, sandbox: usize) -> Result<()> {
        let mut expected = self.files.clone();
        expected.extend(inside.clone());
        let found = self.read();
        ensure!(found == expected, "the host has {found:?}, not {expected:?}");
        self.take(found, Writer::Pull(sandbox))
    }

    /// Takes `found` for the checkout's files from now on, unless an edit of the user's is gone from it.
    fn take(&mut self, found: Files, writer: Writer) -> Result<()> {
        let mut replaced = Vec::new();
        for path in PATHS {
            let (before, after) = (self.files.get(path).cloned(), found.get(path).cloned());
            if before != after {
                let earlier = self.writers.insert(path, writer);
                let is_users = before.is_some() && earlier == Some(Writer::User);
                ensure!(!is_users, "the user's edit of {path} is lost");
                self.set(path, after.clone());
                replaced.push(Replaced { path, before, after, writer: earlier });
            }
        }
        if !replaced.is_empty() {
            self.undo_stack.push(replaced);
        }
        Ok(())
    }

    /// `refusal` is the code of its error, if it failed.
    pub fn after_an_undo(&mut self, refusal: Option<ErrorCode>) -> Result<()> {
        let has_moved_on = |file: &Replaced| {
            let found = self.files.get(file.path);
            found != file.before.as_ref() && found != file.after.as_ref()
        };
        let expected = match self.undo_stack.last() {
            None => Some(ErrorCode::FileNotFound),
            Some(files) => files.iter().any(has_moved_on).then_some(ErrorCode::Conflict),
        };
        ensure!(refusal == expected, "the undo gave {refusal:?}, not {expected:?}");
        let undone = self.undo_stack.pop_if(|_| refusal.is_none());
        for Replaced { path, before, writer, .. } in undone.into_iter().flatten() {
            self.set(path, before);
            match writer {
                Some(writer) => self.writers.insert(path, writer),
                None => self.writers.remove(path),
            };
        }
        self.must_be_as_modelled()
    }
}
