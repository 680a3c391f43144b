//! Bringing the commits that were made inside to a repository of the host.
//!
//! The host's git never opens the sandbox's repository, whose config and hooks the workload wrote. The
//! object files are put into an empty repository of our own and packed there, and the host's repository
//! takes that pack only after checking every object in it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::Cursor;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::graft::Grafter;
use super::lfs;
use crate::changes::{Commits, Refs, git_dir_in, is_nested, to_path};
use crate::state::StateDir;
use crate::task::blocking;
use crate::workspace::git::borrowed::Borrowed;
use crate::workspace::git::object::Format;
use crate::workspace::git::program::{Git, has_objects, input};

use crate::workspace::git::subfolder::Subfolder;
use crate::{Diff, ErrorCode, Result, workspace};

const SHORT_ID: usize = 12;

/// How many refs are tried one by one when they cannot all be brought at once.
const MAX_RETRIED: usize = 64;

/// A repository of the host.
pub struct Repository {
    /// The folder that the sandbox's repository is the copy of.
    folder: PathBuf,
    git: Git,
    /// That folder relative to the top, unless it is the top.
    subfolder: Option<Vec<u8>>,
    /// The repository of our own, once it has been needed.
    scratch: OnceCell<TempDir>,
}

impl Repository {
    /// Opens the repository whose top is `below` in `folder`. `None` if there is none, or no git.
    pub fn open(state: &StateDir, folder: &Path, below: &[u8]) -> Result<Option<Self>> {
        let top = folder.join(to_path(below));
        let is_reached = Cursor::new(folder).is_ok_and(|mut cursor| cursor.folder(below).is_ok());
        // A `.git` file that came from a sandbox must not lead to some other repository.
        let real = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let homes = [folder.into(), real(workspace::git_dir(folder))];
        let is_its_own = homes.iter().any(|home| real(workspace::git_dir(&top)).starts_with(home))
            || Borrowed::of(&top, folder).is_some();
        if !is_reached || !is_its_own {
            return Ok(None);
        }
        let git = Git::at(state, &top)?;
        Ok(git.map(|git| Self { folder: top, git, subfolder: None, scratch: OnceCell::new() }))
    }

    /// Opens the repository that takes `moved` for `folder`. For a subfolder, that is the enclosing one.
    pub fn taking(state: &StateDir, folder: &Path, moved: &Commits) -> Result<Option<Self>> {
        let subfolder = if moved.is_of_subfolder { Subfolder::of(state, folder)? } else { None };
        let Some(Subfolder { git, prefix }) = subfolder else {
            return Self::open(state, folder, &moved.top);
        };
        let scratch = OnceCell::new();
        Ok(Some(Self { folder: folder.into(), git, subfolder: Some(prefix), scratch }))
    }

    /// Whether it has the object `id`.
    pub async fn has(&self, id: &str) -> bool {
        self.git.run(&["cat-file", "-e", "--end-of-options", id], None).await.is_ok()
    }

    /// Brings the commits. Gives the full name of each ref, with the id that its commit has inside. A ref that
    /// git refuses, such as the end of a shallow fetch, is left out, so that it holds up neither the others nor
    /// the files.
    pub async fn bring(&self, diff: &Diff, moved: &Commits, dry_run: bool) -> Result<Refs> {
        let origin = &diff.held.contents.origin;
        // Git refuses these three in the name of a ref.
        let is_fit =
            |name: &&str| !name.contains("..") && !name.ends_with('.') && !name.ends_with(".lock");
        let name = origin.name.as_deref().filter(is_fit).unwrap_or(origin.lineage[0].as_str());
        let prefix = format!("refs/remotes/sandboxer/{name}/");
        let wanted: Refs =
            moved.refs.iter().map(|(name, id)| (format!("{prefix}{name}"), id.clone())).collect();
        if dry_run {
            return Ok(wanted);
        }
        // Before the refs, so that no commit arrives without its contents.
        self.add_lfs_objects(diff, moved).await?;
        if self.try_to_bring(diff, moved, &prefix, &wanted).await? {
            return Ok(wanted);
        }
        let mut brought = Refs::new();
        for one in wanted.into_iter().take(MAX_RETRIED).filter(|_| moved.refs.len() > 1) {
            let mut one = Refs::from([one]);
            if self.try_to_bring(diff, moved, &prefix, &one).await? {
                brought.append(&mut one);
            }
        }
        Ok(brought)
    }

    /// `false` if git has refused.
    async fn try_to_bring(
        &self,
        diff: &Diff,
        moved: &Commits,
        prefix: &str,
        inside: &Refs,
    ) -> Result<bool> {
        let brought = async {
            let wanted = match &self.subfolder {
                Some(subfolder) => {
                    let scratch = self.scratch(diff, moved).await?;
                    Grafter::new(self.git.in_scratch(scratch), scratch, subfolder)
                        .graft(inside)
                        .await?
                }
                None => inside.clone(),
            };
            if wanted.len() < inside.len() {
                return Ok(false);
            }
            let listed = ["for-each-ref", "--format=%(refname) %(objectname)"];
            let listed = self.git.run(&listed, None).await?;
            let existing = listed.lines().filter_map(|line| line.split_once(' '));
            let existing: Refs = existing.map(|(name, id)| (name.into(), id.into())).collect();
            if wanted.iter().any(|(name, id)| existing.get(name) != Some(id)) {
                let scratch = self.git.in_scratch(self.scratch(diff, moved).await?);
                let pack = scratch.pack(wanted.values(), existing.values()).await?;
                if has_objects(&pack)? {
                    self.git.run(&["index-pack", "--stdin", "--strict"], Some(pack)).await?;
                }
                self.move_refs(prefix, &wanted, &existing).await?;
            }
            Result::<bool>::Ok(true)
        };
        let folder = &self.folder;
        match brought.await {
            Err(error) if error.code() == ErrorCode::BackendFailed => {
                tracing::warn!("cannot bring commits to {folder:?}: {}", error.message());
                Ok(false)
            }
            Err(error) => {
                Err(error
                    .because(&format!("nothing was written: cannot bring commits to {folder:?}")))
            }
            brought => brought,
        }
    }

    async fn scratch(&self, diff: &Diff, moved: &Commits) -> Result<&Path> {
        let made = self.scratch.get_or_try_init(async || {
            let common = self.git.common_dir().await?;
            let diff = diff.clone();
            let top = moved.top.clone();
            blocking(move |_| scratch_repository(&diff, &top, &common)).await
        });
        Ok(made.await?.path())
    }

    async fn add_lfs_objects(&self, diff: &Diff, moved: &Commits) -> Result<()> {
        if moved.lfs_objects.is_empty() {
            return Ok(());
        }
        // If git refuses the repository, it refuses the refs too, and that is reported.
        let Ok(common) = self.git.common_dir().await else { return Ok(()) };
        let objects = moved.lfs_objects.clone();
        let owner = self.git.owner();
        let diff = diff.clone();
        let stored = blocking(move |_| {
            let action = || format!("nothing was written: cannot bring LFS objects to {common:?}");
            for (id, blob) in objects {
                if !lfs::store(&common, &id, blob, &diff.held.bundle, owner).context(action)? {
                    tracing::warn!("the LFS object {id} is damaged, and stays inside");
                }
            }
            Ok(())
        });
        stored.await
    }

    async fn move_refs(&self, prefix: &str, wanted: &Refs, existing: &Refs) -> Result<()> {
        // A commit that an earlier apply brought keeps a ref when its branch is rewritten.
        let mut set_aside = String::new();
        for (name, old) in existing.iter().filter(|(name, _)| name.starts_with(prefix)) {
            let is_in_the_way = wanted.keys().any(|new| is_nested(name, new));
            let is_rewritten = match wanted.get(name) {
                Some(new) if new != old => !self.is_ancestor(old, new).await?,
                _ => false,
            };
            if is_in_the_way || is_rewritten {
                let flat = name[prefix.len()..].replace('/', "-");
                let short = &old[..SHORT_ID];
                set_aside +=
                    &format!("update {prefix}{flat}@{short}\0{old}\0\0delete {name}\0{old}\0");
            }
        }
        let updates = wanted.iter().map(|(name, id)| format!("update {name}\0{id}\0\0")).collect();
        for commands in [set_aside, updates].iter().filter(|commands| !commands.is_empty()) {
            let commands = input(commands.as_bytes())?;
            self.git.run(&["update-ref", "--no-deref", "--stdin", "-z"], Some(commands)).await?;
        }
        Ok(())
    }

    async fn is_ancestor(&self, old: &str, new: &str) -> Result<bool> {
        Ok(self.git.run(&["rev-list", "-n1", old, &format!("^{new}")], None).await?.is_empty())
    }
}

/// A bare repository with the new objects of the repository at `top`. It borrows the rest from the git
/// directory `common`, and from the source's.
fn scratch_repository(diff: &Diff, top: &[u8], common: &Path) -> Result<TempDir> {
    let contents = &diff.held.contents;
    let moved = contents.commits.iter().filter(|commits| commits.top == top);
    let any_id = moved.clone().find_map(|commits| commits.refs.values().next());
    let format = any_id.map(|id| Format::of(id)).unwrap_or_default();
    let source = contents.origin.source.as_ref().map(|source| git_dir_in(source, top));
    let alternates = [common.to_owned()].into_iter().chain(source).map(|dir| dir.join("objects"));
    let alternates: Vec<_> = alternates.filter(|dir| dir.is_dir()).map(OsString::from).collect();
    let fill = |folder: &Path| -> io::Result<TempDir> {
        let scratch = tempfile::Builder::new().prefix(".commits-").tempdir_in(folder)?;
        let at = |name: &str| scratch.path().join(name);
        fs::create_dir_all(at("refs"))?;
        fs::create_dir_all(at("objects/info"))?;
        fs::write(at("HEAD"), "ref: refs/heads/main\n")?;
        fs::write(at("config"), format.config())?;
        fs::write(
            at("objects/info/alternates"),
            alternates.join("\n".as_ref()).as_encoded_bytes(),
        )?;
        if common.join("shallow").is_file() {
            fs::copy(common.join("shallow"), at("shallow"))?;
        }
        for (name, blob) in moved.clone().flat_map(|commits| &commits.objects) {
            let path = at("objects").join(name);
            fs::create_dir_all(path.with_file_name(""))?;
            blob.write_to(&diff.held.bundle, &File::create_new(path)?)?;
        }
        Ok(scratch)
    };
    diff.held.state.in_scratch(|folder| Ok(fill(folder).context(|| "cannot stage the commits")?))
}
