//! The steps that each language takes to show its programs and its caches.

use std::path::{Path, PathBuf};

use sandboxer_guest::plan::launch::USUAL_PATH;

use crate::host::{SYSTEM_PATHS, find_program};
use crate::state::{HostTools, Shown, What};

/// More links in a row than any installation has.
const MAX_LINKS: usize = 8;

pub struct Finder {
    pub home: PathBuf,
    pub tools: HostTools,
}

/// Whether a folder is clear of those that have every program's data. `~/.local` looks like an installation.
pub fn is_narrow(folder: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
    let (Some(home), folder) = (std::env::home_dir().as_deref().map(real), real(folder)) else {
        return true;
    };
    [".local/share", ".config"].iter().all(|shared| !home.join(shared).starts_with(&folder))
}

fn is_the_systems(path: &Path) -> bool {
    SYSTEM_PATHS
        .iter()
        .chain(&["/etc/alternatives", "/nix/store"])
        .any(|system| path.starts_with(system))
}

impl Finder {
    pub fn finish(mut self) -> HostTools {
        let is_link = |shown: &Shown| matches!(shown.what, What::Link(_));
        let trees: Vec<_> =
            self.tools.shown.iter().filter(|it| !is_link(it)).map(|it| it.target.clone()).collect();
        self.tools
            .shown
            .retain(|it| !is_link(it) || trees.iter().all(|tree| !it.target.starts_with(tree)));
        self.tools
    }

    /// The folder that a variable names, or else `default` in the home folder, if it exists and is no wider than a
    /// program's own.
    pub fn folder(&self, variable: &str, default: Option<&str>) -> Option<PathBuf> {
        let named = std::env::var_os(variable).filter(|it| !it.is_empty()).map(PathBuf::from);
        let folder = named.or(default.map(|below| self.home.join(below)))?;
        (folder.is_absolute() && folder.is_dir() && is_narrow(&folder))
            .then(|| folder.components().collect())
    }

    pub fn xdg(&self, variable: &str, default: &str, name: &str) -> PathBuf {
        let base = std::env::var_os(variable).map(PathBuf::from).filter(|it| it.is_absolute());
        base.unwrap_or(self.home.join(default)).join(name)
    }

    /// Shows the installation that a program on `PATH` belongs to. That is the folder above its own, if it has `mark`.
    pub fn program(&mut self, name: &str, mark: &str, parts: &[&str]) -> Option<PathBuf> {
        let found = find_program(name)?;
        let real = found.canonicalize().ok()?;
        let top = real.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent);
        let Some(top) = top.filter(|top| top.join(mark).exists() && is_narrow(top)) else {
            if !is_the_systems(&real)
                && !self.tools.path.iter().any(|folder| found.starts_with(folder))
            {
                self.tools.warnings.push(format!(
                    "{found:?} is not shown, since it is a shim or has no folder of its own; put the real \
                     program first in PATH, as `mise exec`, `asdf exec` and `volta run` do"
                ));
            }
            return None;
        };
        self.installation(top, parts);
        // A virtualenv leads there by these.
        let next = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
        for link in std::iter::successors(next(&found), next).take(MAX_LINKS) {
            if link.is_symlink() && !is_the_systems(&link) && link.iter().all(|name| name != "..") {
                self.add(&link, What::Link(real.clone()));
            }
        }
        Some(top.into())
    }

    pub fn installation(&mut self, top: &Path, parts: &[&str]) {
        self.add_to_path(&top.join("bin"));
        if is_the_systems(top) {
            return ["etc/npmrc", "pip.conf"].iter().for_each(|file| self.hide(&top.join(file)));
        }
        self.show_parts(top, parts, What::ReadOnly);
    }

    pub fn show_parts(&mut self, top: &Path, parts: &[&str], how: fn(PathBuf) -> What) {
        for part in parts.iter().map(|part| top.join(part)).filter(|part| part.exists()) {
            self.show(&part, how);
        }
    }

    pub fn cache(&mut self, variable: &str, default: &Path) -> Option<PathBuf> {
        let folder = self.folder(variable, default.to_str())?;
        self.show(&folder, What::Layered);
        self.set(variable, &folder);
        Some(folder)
    }

    /// Puts a folder of the sandbox's own in the place of a program's, and layers some of its parts in that.
    pub fn own_folder(&mut self, variable: &str, default: &str, parts: &[&str]) -> Option<PathBuf> {
        let folder = self.folder(variable, Some(default))?;
        self.add(&folder, What::Scratch);
        self.show_parts(&folder, parts, What::Layered);
        Some(folder)
    }

    pub fn show(&mut self, path: &Path, how: fn(PathBuf) -> What) {
        self.add(path, how(path.components().collect()));
    }

    pub fn add(&mut self, target: &Path, what: What) {
        if self.tools.shown.iter().all(|shown| shown.target != target) {
            self.tools.shown.push(Shown { target: target.components().collect(), what });
        }
    }

    /// It need not exist yet: each start looks again.
    pub fn hide(&mut self, path: &Path) {
        self.add(path, What::Hidden);
    }

    pub fn add_to_path(&mut self, folder: &Path) {
        if USUAL_PATH.split(':').all(|usual| folder != Path::new(usual))
            && self.tools.path.iter().all(|it| it != folder)
        {
            self.tools.path.push(folder.components().collect());
        }
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) {
        self.tools.env.push((name.into(), value.as_ref().to_string_lossy().into()));
    }

    pub fn pass_on(&mut self, name: &str) {
        std::env::var_os(name).inspect(|value| self.set(name, value));
    }
}
