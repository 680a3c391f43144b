//! Running git inside, as the workload's user, with no hooks.

use std::collections::BTreeSet;
use std::ffi::OsString;

use sandboxer_guest::wire::Exec;

use crate::changes::{Refs, RelPath, to_path};
use crate::connection::Channel;
use crate::connection::exec::{self, Input};
use crate::workspace::git::object::is_id;
use crate::workspace::git::program::{FETCH_NOTHING, LIMIT, RUN_NOTHING};
use crate::{Error, ErrorCode, Result};

/// Git, for the repository at one place in a workspace. A command that fails is `backend_failed`.
pub struct GitInside<'a> {
    pub channel: &'a Channel,
    pub top: &'a RelPath,
}

/// The refs of a repository inside, as git sees them.
#[derive(Default)]
pub struct State {
    /// By full name.
    pub refs: Refs,
    /// The branch that is checked out. It is empty if `HEAD` is detached.
    pub head: String,
    /// `None` on a branch that has no commit yet.
    pub commit: Option<String>,
    /// The full names of the branches that other work trees have checked out.
    pub elsewhere: BTreeSet<String>,
    pub git_dir: String,
}

impl GitInside<'_> {
    /// Runs a command, and gives its stdout.
    pub async fn run(&self, args: &[&str]) -> Result<String> {
        self.feed(args, None).await
    }

    /// Like [`Self::run`], but `None` if git fails.
    pub async fn attempt(&self, args: &[&str]) -> Result<Option<String>> {
        unless_refused(self.run(args).await, |_| {})
    }

    /// Runs a command with `text` as its stdin.
    pub async fn tell(&self, args: &[&str], text: impl Into<Vec<u8>>) -> Result<String> {
        self.feed(args, Some(Input::Bytes(text.into().into()))).await
    }

    pub async fn feed(&self, args: &[&str], stdin: Option<Input<'_>>) -> Result<String> {
        // With no `--git-dir`, a folder that has lost its `.git` would stand for the repository above it.
        let place = ["-C".into(), self.folder(), "--git-dir=.git".into()];
        self.start(place.into_iter().chain(args.iter().map(Into::into)), stdin).await
    }

    /// Makes the repository, and the folders above it. One that is there stays as it is.
    pub async fn init(&self, options: &[&str]) -> Result<()> {
        let args = ["init", "--quiet"].iter().chain(options).map(Into::into);
        self.start(args.chain([self.folder()]), None).await.map(drop)
    }

    /// Makes all of these changes to refs, or none. They are lines for `update-ref --stdin`.
    pub async fn update(&self, commands: String, reason: &str) -> Result<()> {
        if !commands.is_empty() {
            self.tell(&["update-ref", "--no-deref", "-m", reason, "--stdin"], commands).await?;
        }
        Ok(())
    }

    /// Points `HEAD` at `branch`, or at `commit` if `branch` is empty. No file changes.
    pub async fn set_head(&self, branch: &str, commit: &str, reason: &str) -> Result<()> {
        if branch.is_empty() {
            return self.update(format!("update HEAD {commit}\n"), reason).await;
        }
        let name = format!("refs/heads/{branch}");
        self.run(&["symbolic-ref", "-m", reason, "HEAD", &name]).await.map(drop)
    }

    /// Moves the index from one commit to another, and keeps what is staged. It is `false`, with nothing changed,
    /// if a staged change is in the way.
    pub async fn move_index(&self, from: Option<&str>, to: &str) -> Result<bool> {
        let from = match from {
            Some(commit) => commit.into(),
            None => self.tell(&["mktree"], "").await?,
        };
        Ok(self.attempt(&["read-tree", "-i", "-m", from.trim(), to]).await?.is_some())
    }

    pub async fn is_ancestor(&self, old: &str, new: &str) -> Result<bool> {
        Ok(self.attempt(&["merge-base", "--is-ancestor", old, new]).await?.is_some())
    }

    pub async fn state(&self) -> Result<State> {
        let dirs = self.run(&["rev-parse", "--git-dir", "--git-common-dir"]).await?;
        let mut dirs = dirs.lines();
        let git_dir = dirs.next().unwrap_or_default();
        if dirs.next() != Some(git_dir) {
            let message = "it is a linked worktree, whose refs are another repository's";
            return Err(Error::new(ErrorCode::BackendFailed, message));
        }
        let head = self.attempt(&["symbolic-ref", "-q", "HEAD"]).await?.unwrap_or_default();
        let head = head.trim_end();
        let mut state = State {
            head: head.strip_prefix("refs/heads/").unwrap_or(head).into(),
            git_dir: git_dir.into(),
            ..State::default()
        };
        let format = "--format=%(objectname) %(refname) %(worktreepath)";
        for line in self.run(&["for-each-ref", format]).await?.lines() {
            let mut words = line.splitn(3, ' ');
            let id = words.next().filter(|id| is_id(id));
            let Some((id, name)) = id.zip(words.next()) else { continue };
            state.refs.insert(name.into(), id.into());
            if name != head && words.next().is_some_and(|path| !path.is_empty()) {
                state.elsewhere.insert(name.into());
            }
        }
        state.commit = match head {
            "" => Some(self.run(&["rev-parse", "HEAD"]).await?.trim().into())
                .filter(|id: &String| is_id(id)),
            _ => state.refs.get(head).cloned(),
        };
        Ok(state)
    }

    fn folder(&self) -> OsString {
        to_path(b".").join(to_path(self.top)).into()
    }

    async fn start(
        &self,
        args: impl Iterator<Item = OsString>,
        stdin: Option<Input<'_>>,
    ) -> Result<String> {
        let program = ["git"].into_iter().chain(RUN_NOTHING).map(OsString::from);
        let command = Exec {
            argv: program.chain(args).collect(),
            env: FETCH_NOTHING.map(|(name, value)| (name.into(), value.into())).into(),
            stdin: stdin.is_some(),
            timeout: Some(LIMIT),
            ..Exec::default()
        };
        let refused = |why: &str| Error::new(ErrorCode::BackendFailed, why);
        match exec::upkeep(self.channel, command, stdin).await {
            Ok(result) => {
                Ok(result.check().map_err(|error| refused(error.message()))?.stdout_text())
            }
            Err(error) if error.code() == ErrorCode::ProgramNotFound => {
                Err(refused("the sandbox has no git"))
            }
            Err(error) => Err(error),
        }
    }
}

/// `None` if git has failed or is missing, which `note` is told of. Any other error stays one.
pub fn unless_refused<T>(result: Result<T>, note: impl FnOnce(&str)) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == ErrorCode::BackendFailed => {
            note(error.message());
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// The full name of a ref that a base has as `name`. As there, a branch among `refs` has the last word.
pub fn full_name(name: &str, refs: &Refs) -> String {
    let branch = format!("refs/heads/{name}");
    let keeps_its_folder = name.starts_with("tags/") || name.starts_with("notes/");
    if keeps_its_folder && !refs.contains_key(&branch) { format!("refs/{name}") } else { branch }
}
