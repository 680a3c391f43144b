//! What in a checkout will not work inside, because it points at something out of sight.

use std::fs;
use std::path::{Path, PathBuf};

use super::Selection;
use super::git::repositories::{common_dir, read_start};
use crate::host::SYSTEM_PATHS;

/// What a sandbox sees of the host.
pub enum View<'a> {
    /// The whole host, writable.
    Everything,
    /// The system, these paths, and the workspace at the source's own path.
    Paths(&'a [PathBuf]),
    Nothing,
}

impl View<'_> {
    fn shows(&self, path: &Path, source: &Path) -> bool {
        match self {
            Self::Everything => true,
            Self::Paths(paths) => {
                let mut roots = paths
                    .iter()
                    .map(PathBuf::as_path)
                    .chain(SYSTEM_PATHS.map(Path::new))
                    .chain([source]);
                roots.any(|root| path.starts_with(root))
            }
            Self::Nothing => false,
        }
    }

    fn or_show(&self, path: &Path) -> String {
        match self {
            Self::Paths(_) => format!(", or add {path:?} to read_only"),
            _ => String::new(),
        }
    }
}

/// Warnings, each with its fix. It also withholds from a `copy` what would lead back to the source.
pub fn advise(source: &mut Selection, view: &View, is_copy: bool) -> Vec<String> {
    let root = source.root().to_owned();
    let mut warnings = Vec::new();
    let is_out_of_reach = |_: &_| !source.gets_git_dir() && source.keeps(".git".as_ref(), false);
    if let Some(git_dir) = foreign_git_dir(&root).filter(is_out_of_reach) {
        let (cause, fix) = if is_copy {
            let cause = format!(
                "the repo's git directory {git_dir:?} lies outside it, and has a reftable or does not name it as its work tree"
            );
            (cause, "run `git worktree repair` in it, or create the sandbox on a full clone")
        } else {
            let cause = format!(
                "the repo is a linked worktree or a submodule, whose git directory {git_dir:?} lies outside it"
            );
            (cause, "copy the repo and do not bind it, or bind a full clone")
        };
        match view {
            View::Everything if is_copy => {
                source.leave_out(".git");
                warnings.push(format!("git will not work inside: {cause}, where a commit would change the source; {fix}"));
            }
            View::Everything => {}
            _ if view.shows(&git_dir, &root) => {
                warnings.push(format!("git cannot commit inside: {cause} and is read-only; {fix}"));
            }
            _ => warnings.push(format!("git will not work inside: {cause}; {fix}")),
        }
    }
    let alternates = read(&common_dir(&git_dir(&root)).join("objects/info/alternates"));
    for objects in
        alternates.lines().map(Path::new).filter(|it| it.is_absolute() && !view.shows(it, &root))
    {
        warnings.push(format!(
            "git will miss objects inside: the repo borrows them from {objects:?}; run `git repack -a` in it{}",
            view.or_show(objects)
        ));
    }
    for folder in fs::read_dir(&root).into_iter().flatten().flatten() {
        if folder.file_type().is_ok_and(|kind| kind.is_dir())
            && source.keeps(folder.file_name().as_ref(), true)
        {
            warnings.extend(advise_on_virtualenv(&folder.path(), &root, view, is_copy));
        }
    }
    warnings
}

/// The git directory of the repository whose top is `root`.
pub fn git_dir(root: &Path) -> PathBuf {
    let dot_git = root.join(".git");
    read(&dot_git).strip_prefix("gitdir:").map_or(dot_git, |path| root.join(path.trim()))
}

/// Where `.git` leads, if it is a file or a link that leads out of `root`.
pub fn foreign_git_dir(root: &Path) -> Option<PathBuf> {
    let dot_git = root.join(".git");
    let git_dir = match read(&dot_git).strip_prefix("gitdir:") {
        Some(path) => root.join(path.trim()),
        None if dot_git.is_symlink() => dot_git,
        None => return None,
    };
    Some(git_dir.canonicalize().unwrap_or(git_dir)).filter(|git_dir| !git_dir.starts_with(root))
}

fn advise_on_virtualenv(folder: &Path, root: &Path, view: &View, is_copy: bool) -> Option<String> {
    let config = read(&folder.join("pyvenv.cfg"));
    let home = config
        .lines()
        .find_map(|line| Some(line.split_once('=').filter(|(key, _)| key.trim() == "home")?.1));
    let home = Path::new(home?.trim());
    let name = folder.file_name()?;
    match view {
        View::Everything if is_copy => Some(format!(
            "the scripts of the virtualenv {name:?} still point at the source; run them as `python -m`, or make a new one inside"
        )),
        _ if view.shows(home, root) => None,
        _ => Some(format!(
            "the virtualenv {name:?} will not work inside: its interpreter in {home:?} is out of sight; {}make a new one inside{}",
            if matches!(view, View::Paths(_)) { "use `--toolchain python`, " } else { "" },
            view.or_show(home.parent().unwrap_or(home))
        )),
    }
}

fn read(path: &Path) -> String {
    String::from_utf8_lossy(&read_start(path, 4096)).into()
}
