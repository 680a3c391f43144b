//! A repository for the copy of a subfolder, which tells nothing of the rest of the enclosing repository.
//!
//! Its first commit is a *stand-in*: it has the subfolder's tree, and its message names the commit that
//! it stands for. Each sync may add another. A fetch puts the commits that follow a stand-in back onto
//! the commit that it names.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use tempfile::TempDir;

use super::config;
use super::object::{Format, Object, is_id};
use super::program::Git;
use super::repositories::{MAX_CONFIG, read_start};
use super::settings::Settings;
use crate::Result;
use crate::state::StateDir;

/// In the copy's git directory: the commit that its first one stands for.
pub const SOURCE_FILE: &str = "sandboxer-source";

/// In the copy's git directory: the attributes that are set above the subfolder.
const ATTRIBUTES_FILE: &str = "sandboxer-attributes";

/// The files of a new git directory from which all the others follow.
pub const DEFINING_FILES: [&str; 5] =
    ["HEAD", "config", "info/exclude", ATTRIBUTES_FILE, SOURCE_FILE];

/// The message of a stand-in, up to the id.
const MESSAGE: &str = "The folder as of commit ";

/// The settings of `core` that decide whether git sees a file as changed.
const KEPT_SETTINGS: [&str; 4] = ["autocrlf", "eol", "filemode", "symlinks"];

/// A folder below the top of a repository.
pub struct Subfolder {
    /// Git, in the enclosing repository.
    pub git: Git,
    /// The folder, relative to the top.
    pub prefix: Vec<u8>,
}

/// The rules from above a subfolder, with patterns that start at the subfolder.
pub struct Inherited {
    pub excludes: String,
    pub attributes: String,
}

/// The top of the innermost repository that `folder` is in, which may be `folder` itself.
pub fn top_of(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|it| it.join(".git").symlink_metadata().is_ok())
}

impl Subfolder {
    /// `None` if `folder` is a repository's top or is in none, or if there is no git.
    pub fn of(state: &StateDir, folder: &Path) -> Result<Option<Self>> {
        let Some(top) = top_of(folder).filter(|top| *top != folder) else { return Ok(None) };
        let prefix = folder.strip_prefix(top).unwrap_or(folder).as_os_str().as_bytes().to_vec();
        // Git is asked for objects by lines.
        let git = Git::at(state, top)?.filter(|_| !prefix.contains(&b'\n'));
        Ok(git.map(|git| Self { git, prefix }))
    }

    /// The id of the subfolder's tree in `commit`, if that has one.
    pub async fn tree_in(&self, commit: &str) -> Result<Option<String>> {
        let tree = self.git.object([commit.as_bytes(), b":", &self.prefix].concat()).await?;
        Ok(tree.filter(|tree| tree.kind == "tree").map(|tree| tree.id))
    }

    /// Makes a folder whose `.git` is the copy's. `None` if `HEAD` does not have the subfolder.
    pub async fn make_repository(
        &self,
        state: &StateDir,
        inherited: &Inherited,
        settings: &Settings,
    ) -> Result<Option<TempDir>> {
        let Some(commit) = self.git.object("HEAD^{commit}").await? else { return Ok(None) };
        let Some(tree) = self.tree_in(&commit.id).await? else { return Ok(None) };
        let head = self.git.run(&["symbolic-ref", "-q", "HEAD"], None).await.unwrap_or_default();
        let branch = head.trim_end().strip_prefix("refs/heads/").unwrap_or("main");

        let common = self.git.common_dir().await?;
        let format = Format::of(&commit.id);
        let config = settings.added_to(config_for(format, &common).as_bytes(), &common);
        let fill = |folder: &Path| -> io::Result<TempDir> {
            let made = tempfile::Builder::new().prefix(".subfolder-").tempdir_in(folder)?;
            let git_dir = made.path().join(".git");
            let id = Object::store(&git_dir, format, "commit", &stand_in(&commit, &tree, &[]))?;
            for (name, text) in [
                ("HEAD", format!("ref: refs/heads/{branch}\n").as_bytes()),
                (&format!("refs/heads/{branch}"), format!("{id}\n").as_bytes()),
                ("config", &config),
                ("info/exclude", inherited.excludes.as_bytes()),
                (ATTRIBUTES_FILE, inherited.attributes.as_bytes()),
                (SOURCE_FILE, commit.id.as_bytes()),
            ] {
                let path: PathBuf = git_dir.join(name);
                fs::create_dir_all(path.with_file_name(""))?;
                fs::write(path, text)?;
            }
            Ok(made)
        };
        let action = || "cannot make a repository for the subfolder";
        let made = state.in_scratch(|folder| Ok(fill(folder).context(action)?))?;

        let git = self.git.in_scratch(&made.path().join(".git"));
        git.run(&["index-pack", "--stdin"], Some(self.git.pack([&tree], []).await?)).await?;
        git.run(&["read-tree", &tree], None).await?;
        Ok(Some(made))
    }
}

fn config_for(format: Format, enclosing: &Path) -> String {
    let theirs = read_start(&enclosing.join("config"), MAX_CONFIG);
    let mut config =
        format!("{}[core]\n\tattributesFile = .git/{ATTRIBUTES_FILE}\n", format.config());
    for key in KEPT_SETTINGS {
        let value = config::values(&theirs, "core", key).pop();
        if let Some(value) = value.filter(|it| it.iter().all(u8::is_ascii_alphanumeric)) {
            config += &format!("\t{key} = {}\n", value.escape_ascii());
        }
    }
    config
}

/// The text of the stand-in for `commit`. It has that commit's time, so it is the same whenever it is made.
pub fn stand_in(commit: &Object, tree: &str, parents: &[String]) -> Vec<u8> {
    let committer = commit.headers("committer").pop().unwrap_or_default();
    let time = committer.rsplit_once("> ").map_or("0 +0000", |(_, time)| time);
    let person = format!("sandboxer <sandbox@sandbox.invalid> {time}");
    let parents: String = parents.iter().map(|id| format!("parent {id}\n")).collect();
    let id = &commit.id;
    format!("tree {tree}\n{parents}author {person}\ncommitter {person}\n\n{MESSAGE}{id}\n").into()
}

/// The commit that `commit` says it stands for.
pub fn stands_for(commit: &Object) -> Option<&str> {
    let message = str::from_utf8(commit.split().1).ok()?;
    message.trim().strip_prefix(MESSAGE).filter(|id| is_id(id))
}
