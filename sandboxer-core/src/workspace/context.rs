//! Which files of a build's context its Dockerfile can copy.

use std::fs::File;
use std::path::{Path, PathBuf};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use ignore::gitignore::Gitignore;
use sandboxer_guest::error::Fault;
use sandboxer_guest::layer::{Filter, Verdict};

use super::git::repositories::Repositories;
use super::screen::Screen;

/// Leaves out what `.dockerignore` lists, and credentials.
pub struct ContextFilter {
    patterns: GlobSet,
    /// For each pattern: whether it starts with `!`.
    is_exception: Vec<bool>,
    screen: Option<(Screen, Repositories)>,
    /// The credentials that were met, and left out.
    pub withheld: std::collections::BTreeSet<PathBuf>,
}

impl ContextFilter {
    /// `includes` has the credentials that are copied all the same. With none given, all are.
    pub fn new(
        root: &Path,
        dockerignore: &str,
        includes: Option<Gitignore>,
    ) -> Result<Self, globset::Error> {
        let mut patterns = GlobSetBuilder::new();
        let mut is_exception = Vec::new();
        for line in dockerignore.lines().filter(|line| !line.starts_with('#')).map(str::trim) {
            let pattern = as_glob(line.strip_prefix('!').unwrap_or(line).trim());
            if !pattern.is_empty() {
                patterns.add(GlobBuilder::new(&pattern).literal_separator(true).build()?);
                is_exception.push(line.starts_with('!'));
            }
        }
        let screen = includes.map(|includes| {
            let mut repositories = Repositories::default();
            (Screen::new(root, includes, &mut repositories), repositories)
        });
        Ok(Self { patterns: patterns.build()?, is_exception, screen, withheld: Default::default() })
    }

    /// The last pattern that matches the path, or a folder above it, decides.
    fn is_ignored(&self, path: &Path) -> bool {
        let paths = path.ancestors().filter(|path| !path.as_os_str().is_empty());
        let last = paths.flat_map(|path| self.patterns.matches(path)).max();
        last.is_some_and(|index| !self.is_exception[index])
    }
}

/// A pattern of Docker's always starts at the top, has no alternatives, and may have `**` within a name.
fn as_glob(pattern: &str) -> String {
    let mut names = Vec::new();
    for name in pattern.split('/').filter(|name| !matches!(*name, "" | ".")) {
        match name.strip_prefix("**") {
            _ if name == ".." => drop(names.pop()),
            Some(rest) if !rest.is_empty() => names.push(format!("**/*{rest}")),
            _ => names.push(name.to_owned()),
        }
    }
    names.join("/").replace('{', "[{]").replace('}', "[}]")
}

impl Filter for ContextFilter {
    fn judge(&mut self, path: &Path, is_folder: bool) -> Verdict {
        let verdict = match self.is_ignored(path) {
            false => Verdict::Keep,
            true if is_folder && self.is_exception.contains(&true) => Verdict::LookInside,
            true => return Verdict::Skip,
        };
        let Some((screen, repositories)) = &mut self.screen else { return verdict };
        let Some(name) = screen.withholds(path, is_folder, repositories) else { return verdict };
        self.withheld.extend((verdict == Verdict::Keep).then(|| name.into()));
        Verdict::Skip
    }

    fn replacement(&mut self, path: &Path, mut file: &File) -> Result<Option<Vec<u8>>, Fault> {
        let kind = self.screen.as_ref().and_then(|(screen, _)| screen.git_files.get(path));
        let Some(kind) = kind else { return Ok(None) };
        let scrubbed = kind.scrub(file, path)?;
        let _ = std::io::Seek::rewind(&mut file);
        self.withheld.extend(scrubbed.as_ref().map(|_| path.into()));
        Ok(scrubbed)
    }
}

#[test]
fn dockerignore_is_read_as_docker_reads_it() {
    let text =
        "# a comment\n*.md\n!README.md\n/build/\n**/*.pyc\n**.log\n a{b} \ndocs\n!docs/keep\n";
    let mut filter = ContextFilter::new("/".as_ref(), text, None).unwrap();
    for path in ["a.md", "build/x", "x.pyc", "a/b/x.pyc", "a/x.log", "a{b}", "docs/other"] {
        assert!(filter.judge(path.as_ref(), false) == Verdict::Skip, "{path}");
    }
    for path in ["README.md", "a/a.md", "a/build", "ab", "docs/keep/x", "# a comment"] {
        assert!(filter.judge(path.as_ref(), false) == Verdict::Keep, "{path}");
    }
    assert!(filter.judge("docs".as_ref(), true) == Verdict::LookInside);
}
