//! What a copy gets of the caller's global git settings: the author, and the filter of git LFS.

use std::env::var_os;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::config;
use super::repositories::{MAX_CONFIG, common_dir, git_dir_of, read_start};
use crate::Result;
use crate::host::{Tool, find_program};
use crate::state::StateDir;

/// A config can include a pipe, on which git would wait for ever.
const LIMIT: Duration = Duration::from_secs(5);

/// The variables that are read, each as its section and its key.
const WANTED: [(&str, &str); 6] = [
    ("user", "name"),
    ("user", "email"),
    ("author", "name"),
    ("author", "email"),
    ("filter", "clean"),
    ("filter", "process"),
];

/// What `git lfs install` writes. With `required`, git fails if LFS is not installed inside, and does not
/// commit the contents themselves.
const LFS_FILTER: &str = "[filter \"lfs\"]\n\tclean = git-lfs clean -- %f\n\
    \tsmudge = git-lfs smudge -- %f\n\tprocess = git-lfs filter-process\n\trequired = true\n";

/// The settings that git has in a repository of the host, and would lack in a copy.
#[derive(Debug, Default)]
pub struct Settings {
    name: Option<String>,
    email: Option<String>,
    has_lfs: bool,
}

/// A variable's section, its key and its value.
type Variable = (&'static str, &'static str, String);

impl Settings {
    /// Those of the repository whose top is `top`.
    pub async fn of(state: &StateDir, top: &Path) -> Result<Self> {
        let texts: Vec<_> = files(top).iter().map(|file| read_start(file, MAX_CONFIG)).collect();
        // Only git knows which includes hold. Without any, a create is spared that process.
        let has_includes = texts.iter().any(|it| !config::values(it, "include", "path").is_empty());
        let asked = if has_includes { ask_git(state, top).await? } else { None };
        let variables = asked.unwrap_or_else(|| texts.iter().flat_map(|it| parse(it)).collect());

        let last = |section: &str, key: &str| {
            let found = variables.iter().rfind(|it| (it.0, it.1) == (section, key));
            found.map(|it| it.2.clone())
        };
        let from_env = |name| std::env::var(name).ok();
        let author = |name, key| from_env(name).or(last("author", key)).or(last("user", key));
        Ok(Self {
            name: author("GIT_AUTHOR_NAME", "name"),
            email: author("GIT_AUTHOR_EMAIL", "email").or(from_env("EMAIL")),
            has_lfs: variables.iter().any(|it| it.0 == "filter" && it.2.contains("git-lfs")),
        })
    }

    /// The config of `git_dir` with these settings first, so that its own have the last word.
    pub fn added_to(&self, text: &[u8], git_dir: &Path) -> Vec<u8> {
        let mut added = String::new();
        for (key, value) in [("name", &self.name), ("email", &self.email)] {
            let Some(value) = value.as_ref().filter(|it| !it.is_empty()) else { continue };
            if config::values(text, "user", key).is_empty() {
                let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', " ");
                added += &format!("\t{key} = \"{value}\"\n");
            }
        }
        if !added.is_empty() {
            added.insert_str(0, "[user]\n");
        }
        if self.has_lfs && git_dir.join("lfs").is_dir() {
            added += LFS_FILTER;
        }
        // Git takes a byte order mark only at the start of the file.
        [added.as_bytes(), text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)].concat()
    }
}

/// The config files that git reads in `top`, in its order.
fn files(top: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let is_on = |value: &OsStr| !["", "0", "false", "no", "off"].iter().any(|off| value == *off);
    if !var_os("GIT_CONFIG_NOSYSTEM").is_some_and(|value| is_on(&value)) {
        files.extend(var_os("GIT_CONFIG_SYSTEM").map(PathBuf::from).or_else(system_file));
    }
    if let Some(global) = var_os("GIT_CONFIG_GLOBAL") {
        files.push(global.into());
    } else {
        let home = var_os("HOME").map(PathBuf::from);
        let xdg = var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty()).map(PathBuf::from);
        let xdg = xdg.or(home.as_ref().map(|home| home.join(".config")));
        files.extend(xdg.map(|folder| folder.join("git/config")));
        files.extend(home.map(|home| home.join(".gitconfig")));
    }
    if let Some(git_dir) = git_dir_of(top) {
        files.extend([common_dir(&git_dir).join("config"), git_dir.join("config.worktree")]);
    }
    files
}

/// A git that was built for another prefix than `/usr` has its system config below that prefix.
fn system_file() -> Option<PathBuf> {
    let program = find_program("git")?.canonicalize().ok()?;
    let below_prefix = program.parent()?.parent()?.join("etc/gitconfig");
    Some(if below_prefix.exists() { below_prefix } else { "/etc/gitconfig".into() })
}

fn parse(text: &[u8]) -> Vec<Variable> {
    let of = |(section, key)| {
        let values = config::values(text, section, key).into_iter();
        values.map(move |value| (section, key, String::from_utf8_lossy(&value).into()))
    };
    WANTED.into_iter().flat_map(of).collect()
}

/// `None` if there is no git, or it fails.
async fn ask_git(state: &StateDir, top: &Path) -> Result<Option<Vec<Variable>>> {
    let Some(program) = find_program("git") else { return Ok(None) };
    let mut git = Tool::with_our_environment(state, program)?;
    // In a hook, the caller's `GIT_DIR` and its kin would name another repository.
    git.env.retain(|(name, _)| !name.starts_with("GIT_") || name.starts_with("GIT_CONFIG_"));
    // Listing runs nothing that a config names, so the repository may be anyone's.
    let args = ["-c", "safe.directory=*", "config", "--list", "-z"].map(OsStr::new);
    let args = [OsStr::new("-C"), top.as_ref()].into_iter().chain(args);
    let Ok(listed) = git.subprocess(args).limit(LIMIT).run().await else { return Ok(None) };
    let variable = |entry: &str| {
        let (name, value) = entry.split_once('\n')?;
        let name = (name.split('.').next()?, name.rsplit('.').next()?);
        let (section, key) = WANTED.into_iter().find(|wanted| *wanted == name)?;
        Some((section, key, value.into()))
    };
    Ok(Some(listed.split('\0').filter_map(variable).collect()))
}
