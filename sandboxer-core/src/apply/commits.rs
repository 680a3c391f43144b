//! Bringing the commits that were made inside to a repository of the host.
//!
//! The host's git never opens the sandbox's repository, whose config and hooks the workload wrote. The
//! object files are put into an empty repository of our own and packed there, and the host's repository
//! takes that pack only after checking every object in it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::Cursor;
use tempfile::TempDir;

use crate::changes::{Commits, Refs, to_path};
use crate::host::{Tool, find_program};
use crate::state::StateDir;
use crate::task::blocking;
use crate::{Diff, ErrorCode, Result, workspace};

const LIMIT: Duration = Duration::from_secs(3600);
const SHORT_ID: usize = 12;
/// The header of a pack, and the longest checksum.
const EMPTY_PACK: u64 = 12 + 32;

/// How many refs are tried one by one when they cannot all be brought at once.
const MAX_RETRIED: usize = 64;

/// A repository's own config may name programs in its work tree, which an earlier apply has written. Or
/// the config itself may have been pulled from a sandbox.
const RUN_NOTHING: [&str; 4] = ["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"];

/// Git would fetch a missing object by a command in that config. Only the environment overrules its
/// `protocol.NAME.allow`.
const FETCH_NOTHING: [(&str, &str); 2] = [("GIT_ALLOW_PROTOCOL", ""), ("GIT_NO_LAZY_FETCH", "1")];

/// A repository of the host.
pub struct Repository {
    top: PathBuf,
    /// Git, as this user.
    git: Tool,
    /// The uid and gid to run git as, when root writes in another user's repository.
    owner: Option<[String; 2]>,
}

impl Repository {
    /// Opens the repository whose top is `below` in `folder`. `None` if there is none, or no git.
    pub fn open(state: &StateDir, folder: &Path, below: &[u8]) -> Result<Option<Self>> {
        let top = folder.join(to_path(below));
        let is_reached = Cursor::new(folder).is_ok_and(|mut cursor| cursor.folder(below).is_ok());
        let (true, Ok(git_dir), Some(program)) =
            (is_reached, workspace::git_dir(&top).metadata(), find_program("git"))
        else {
            return Ok(None);
        };
        // A `.git` file that came from a sandbox must not lead to some other repository.
        let real = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let homes = [folder.into(), real(workspace::git_dir(folder))];
        if !homes.iter().any(|home| real(workspace::git_dir(&top)).starts_with(home)) {
            return Ok(None);
        }
        let runs_as_owner = rustix::process::geteuid().is_root() && git_dir.uid() != 0;
        let owner = runs_as_owner.then(|| [git_dir.uid(), git_dir.gid()].map(|id| id.to_string()));
        // In a hook, the caller's `GIT_DIR` and its kin would name another repository.
        let kept = ["PATH", "HOME"].into_iter().take(if runs_as_owner { 1 } else { 2 });
        let env = kept.filter_map(|name| Some((name.into(), std::env::var_os(name)?)));
        let env =
            env.chain(FETCH_NOTHING.map(|(name, value)| (name.into(), value.into()))).collect();
        Ok(Some(Self { top, git: Tool { guest: state.guest()?, program, env }, owner }))
    }

    /// Whether it has the object `id`.
    pub async fn has(&self, id: &str) -> bool {
        self.run(&["cat-file", "-e", "--end-of-options", id], None).await.is_ok()
    }

    /// Brings the commits, and returns their refs by full name. A ref that git refuses, such as the
    /// end of a shallow fetch, is left out, so that it holds up neither the others nor the files.
    pub async fn bring(&self, diff: &Diff, moved: &Commits, dry_run: bool) -> Result<Refs> {
        let origin = &diff.held.contents.origin;
        // Git refuses these three in the name of a ref.
        let is_fit =
            |name: &&str| !name.contains("..") && !name.ends_with('.') && !name.ends_with(".lock");
        let name = origin.name.as_deref().filter(is_fit).unwrap_or(origin.lineage[0].as_str());
        let prefix = format!("refs/remotes/sandboxer/{name}/");
        let wanted: Refs =
            moved.refs.iter().map(|(name, id)| (format!("{prefix}{name}"), id.clone())).collect();
        if dry_run || self.try_to_bring(diff, moved, &prefix, &wanted).await? {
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
        wanted: &Refs,
    ) -> Result<bool> {
        let brought = async {
            let listed =
                self.run(&["for-each-ref", "--format=%(refname) %(objectname)"], None).await?;
            let existing: BTreeMap<_, _> =
                listed.lines().filter_map(|it| it.split_once(' ')).collect();
            if wanted.iter().any(|(name, id)| existing.get(&**name) != Some(&&**id)) {
                self.add_objects(diff, moved, wanted, &existing).await?;
                self.move_refs(prefix, wanted, &existing).await?;
            }
            Result::<()>::Ok(())
        };
        let top = &self.top;
        match brought.await {
            Ok(()) => Ok(true),
            Err(error) if error.code() == ErrorCode::BackendFailed => {
                tracing::warn!("cannot bring commits to {top:?}: {}", error.message());
                Ok(false)
            }
            Err(error) => {
                Err(error.because(&format!("nothing was written: cannot bring commits to {top:?}")))
            }
        }
    }

    async fn add_objects(
        &self,
        diff: &Diff,
        moved: &Commits,
        wanted: &Refs,
        existing: &BTreeMap<&str, &str>,
    ) -> Result<()> {
        let common = self.run(&["rev-parse", "--git-common-dir"], None).await?;
        let common = self.top.join(common.trim_end_matches('\n'));
        let scratch = {
            let diff = diff.clone();
            let top = moved.top.clone();
            blocking(move |_| scratch_repository(&diff, &top, &common)).await?
        };
        let tips = wanted.values().map(|id| format!("{id}\n"));
        let revisions: String =
            tips.chain(existing.values().map(|id| format!("^{id}\n"))).collect();
        let stem = scratch.path().join("out");
        let args = ["--git-dir".as_ref(), scratch.path(), "pack-objects".as_ref()];
        let args = args.into_iter().chain(["--revs", "--quiet"].map(Path::new)).chain([&*stem]);
        let name = self.git.subprocess(args).limit(LIMIT).stdin(input(&revisions)?).run().await?;

        let path = scratch.path().join(format!("out-{}.pack", name.trim()));
        let pack = File::open(&path).context(|| format!("cannot read {path:?}"))?;
        if pack.metadata()?.len() > EMPTY_PACK {
            self.run(&["index-pack", "--stdin", "--strict"], Some(pack)).await?;
        }
        Ok(())
    }

    async fn move_refs(
        &self,
        prefix: &str,
        wanted: &Refs,
        existing: &BTreeMap<&str, &str>,
    ) -> Result<()> {
        // A commit that an earlier apply brought keeps a ref when its branch is rewritten.
        let mut set_aside = String::new();
        for (name, old) in existing.iter().filter(|(name, _)| name.starts_with(prefix)) {
            let is_below = |outer: &str, inner: &str| {
                inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('/'))
            };
            // Git cannot have both `a` and `a/b`.
            let is_in_the_way = wanted.keys().any(|new| is_below(name, new) || is_below(new, name));
            let is_rewritten = match wanted.get(*name) {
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
            self.run(&["update-ref", "--no-deref", "--stdin", "-z"], Some(input(commands)?))
                .await?;
        }
        Ok(())
    }

    async fn is_ancestor(&self, old: &str, new: &str) -> Result<bool> {
        Ok(self.run(&["rev-list", "-n1", old, &format!("^{new}")], None).await?.is_empty())
    }

    async fn run(&self, args: &[&str], stdin: Option<File>) -> Result<String> {
        let mut argv: Vec<OsString> = vec!["-C".into(), self.top.clone().into()];
        argv.extend(RUN_NOTHING.iter().chain(args).map(Into::into));
        let mut tool = self.git.clone();
        if let Some([uid, gid]) = &self.owner {
            argv.splice(..0, ["as".into(), uid.into(), gid.into(), tool.program.into()]);
            tool.program = tool.guest.clone();
        }
        let mut subprocess = tool.subprocess(argv).limit(LIMIT);
        if let Some(file) = stdin {
            subprocess = subprocess.stdin(file);
        }
        subprocess.run().await
    }
}

fn input(text: &str) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all(text.as_bytes())?;
    file.rewind()?;
    Ok(file)
}

/// A bare repository with the new objects of the repository at `top`. It borrows the rest from the git
/// directory `common`, and from the source's.
fn scratch_repository(diff: &Diff, top: &[u8], common: &Path) -> Result<TempDir> {
    let contents = &diff.held.contents;
    let moved = contents.commits.iter().filter(|commits| commits.top == top);
    let is_sha256 = moved.clone().any(|it| it.refs.values().any(|id| id.len() == 64));
    let source =
        contents.origin.source.as_ref().map(|it| workspace::git_dir(&it.join(to_path(top))));
    let alternates = [common.to_owned()].into_iter().chain(source).map(|dir| dir.join("objects"));
    let alternates: Vec<_> = alternates.filter(|dir| dir.is_dir()).map(OsString::from).collect();
    let fill = |folder: &Path| -> io::Result<TempDir> {
        let scratch = tempfile::Builder::new().prefix(".commits-").tempdir_in(folder)?;
        let at = |name: &str| scratch.path().join(name);
        fs::create_dir_all(at("refs"))?;
        fs::create_dir_all(at("objects/info"))?;
        fs::write(at("HEAD"), "ref: refs/heads/main\n")?;
        fs::write(
            at("objects/info/alternates"),
            alternates.join("\n".as_ref()).as_encoded_bytes(),
        )?;
        if is_sha256 {
            let config =
                "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n";
            fs::write(at("config"), config)?;
        }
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
