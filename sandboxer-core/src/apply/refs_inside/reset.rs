//! Returning the repositories of a workspace to the base: their refs, `HEAD`, the stash and the index.

use std::collections::BTreeSet;
use std::path::PathBuf;

use sandboxer_guest::wire::{FileAction, FileCall, MAX_CHUNK, Message, Request};

use super::git::{GitInside, State, full_name, unless_refused};
use crate::changes::marks::{self, Index};
use crate::changes::{Baseline, Refs, RelPath, is_stash_or_work_tree, to_path};
use crate::connection::{Channel, IDLE_TIMEOUT, within};
use crate::workspace::git::program::ids_in;
use crate::{Diff, ErrorCode, Result};

/// What the reflog says.
const REASON: &str = "sandboxer rollback";

/// What a rollback to the start does to git's own files.
pub(crate) struct RefsReset {
    kept: Vec<Repository>,
    /// The tops of the repositories that the workload has made, and has commits in.
    made: Vec<RelPath>,
}

/// A repository of the base.
struct Repository {
    top: RelPath,
    refs: Refs,
    index: Option<Index>,
    /// The refs that have been made or moved.
    moved: Refs,
}

impl RefsReset {
    /// What takes back `diff`, which is against `base`. This blocks.
    pub fn plan(diff: &Diff, base: &Baseline) -> Result<Self> {
        let commits = &diff.held.contents.commits;
        let mut kept = Vec::new();
        for (top, refs) in base.refs().iter().filter(|(_, refs)| !refs.is_empty()) {
            let moved = commits.iter().find(|commits| commits.top == *top);
            kept.push(Repository {
                top: top.clone(),
                refs: refs.clone(),
                index: base.git_index(refs)?,
                moved: moved.map(|commits| commits.refs.clone()).unwrap_or_default(),
            });
        }
        let tops = commits.iter().map(|commits| commits.top.clone());
        let made = tops.filter(|top| base.has_every_repository() && !base.refs().contains_key(top));
        Ok(Self { kept, made: made.collect() })
    }

    /// Git may be missing or fail only in a repository whose refs are still as in the base.
    pub async fn run(&self, channel: &Channel) -> Result<()> {
        for top in &self.made {
            remove(channel, to_path(top).join(".git")).await?;
        }
        for repository in &self.kept {
            let top = &repository.top;
            let dot_git = to_path(top).join(".git");
            let left = format!("the files were rolled back, but not {dot_git:?}");
            let reset = repository.reset(&GitInside { channel, top }).await;
            if repository.moved.is_empty() {
                unless_refused(reset, |why| tracing::warn!("{left}: {why}"))?;
            } else {
                reset.map_err(|error| error.because(&left))?;
            }
        }
        Ok(())
    }
}

impl Repository {
    async fn reset(&self, git: &GitInside<'_>) -> Result<()> {
        let now = git.state().await?;
        // Every process has been ended, so a lock is one that a killed git has left.
        for lock in ["index.lock", "HEAD.lock", "packed-refs.lock"] {
            remove(git.channel, self.git_file(&now, lock)).await?;
        }
        // Neither a merge, a rebase nor a pick can go on from the base.
        for command in ["merge", "rebase", "cherry-pick"] {
            git.attempt(&[command, "--quit"]).await?;
        }
        self.reset_refs(git, &now).await?;
        self.reset_stash(git, &now).await?;

        let branch = self.head(&now);
        let commit = self.refs.get(if branch.is_empty() { "HEAD" } else { branch });
        git.set_head(branch, commit.map_or("", String::as_str), REASON).await?;
        self.reset_index(git, &now, commit).await?;
        self.reset_work_trees(git, &now).await
    }

    /// The path in the workspace of a file of the git directory.
    fn git_file(&self, now: &State, name: &str) -> PathBuf {
        to_path(&self.top).join(&now.git_dir).join(name)
    }

    /// The branch that was checked out. Not every base knows it.
    fn head<'a>(&'a self, now: &'a State) -> &'a str {
        let has = |name: &&str| self.refs.contains_key(*name);
        match self.refs.get(marks::HEAD) {
            Some(branch) => branch,
            None if has(&"HEAD") => "",
            None => [&now.head, "main", "master"].into_iter().find(has).unwrap_or(&now.head),
        }
    }

    async fn reset_refs(&self, git: &GitInside<'_>, now: &State) -> Result<()> {
        let plain = marks::real(&self.refs)
            .filter(|(name, _)| *name != "HEAD" && !is_stash_or_work_tree(name));
        let wanted: Refs =
            plain.map(|(name, id)| (full_name(name, &now.refs), id.clone())).collect();
        let is_work = |name: &&String| {
            ["refs/heads/", "refs/tags/", "refs/notes/"].iter().any(|it| name.starts_with(it))
        };
        let made = now.refs.keys().filter(is_work).filter(|name| !wanted.contains_key(*name));
        // Deletions go first and apart, since `a/b` may have taken the place of `a`.
        git.update(made.map(|name| format!("delete {name}\n")).collect(), REASON).await?;
        let differing = wanted.iter().filter(|(name, id)| now.refs.get(*name) != Some(id));
        git.update(differing.map(|(name, id)| format!("update {name} {id}\n")).collect(), REASON)
            .await
    }

    /// Takes back the detached `HEAD`s of other work trees. A work tree that had none is forgotten.
    async fn reset_work_trees(&self, git: &GitInside<'_>, now: &State) -> Result<()> {
        for name in self.moved.keys().filter(|name| name.starts_with("worktrees/")) {
            match (self.refs.get(name), name.strip_suffix("/HEAD")) {
                (Some(id), Some(_)) => git.update(format!("update {name} {id}\n"), REASON).await?,
                (None, Some(folder)) => remove(git.channel, self.git_file(now, folder)).await?,
                (_, None) => {}
            }
        }
        Ok(())
    }

    /// Drops the stashes that were made, and stores again those that were dropped.
    async fn reset_stash(&self, git: &GitInside<'_>, now: &State) -> Result<()> {
        let older = self.refs.iter().filter(|(name, _)| name.starts_with("stashes/"));
        let latest = self.refs.get("stash").filter(|_| !now.refs.contains_key("refs/heads/stash"));
        let wanted: Vec<_> = older.map(|(_, id)| id).chain(latest).collect();
        let mut listed = Vec::new();
        if now.refs.contains_key("refs/stash") {
            listed = ids_in(&git.run(&["rev-list", "--walk-reflogs", "refs/stash"]).await?);
        }
        // From the oldest, since a drop renumbers those that are older.
        for (index, _) in listed.iter().enumerate().rev().filter(|(_, id)| !wanted.contains(id)) {
            git.run(&["stash", "drop", "--quiet", &format!("stash@{{{index}}}")]).await?;
        }
        let listed = BTreeSet::from_iter(listed);
        for id in wanted.into_iter().filter(|id| !listed.contains(*id)) {
            git.run(&["stash", "store", "--quiet", "-m", REASON, id]).await?;
        }
        Ok(())
    }

    async fn reset_index(
        &self,
        git: &GitInside<'_>,
        now: &State,
        commit: Option<&String>,
    ) -> Result<()> {
        if let Some(index) = &self.index {
            write_file(git.channel, self.git_file(now, "index"), &index.bytes).await?;
            // A sync may have moved the base since that index was kept.
            let Some(commit) = commit.filter(|commit| **commit != index.commit) else {
                return Ok(());
            };
            let from = Some(&*index.commit).filter(|it| !it.is_empty());
            if git.move_index(from, commit).await? {
                return Ok(());
            }
        }
        git.run(&["read-tree", commit.map_or("--empty", String::as_str)]).await.map(drop)
    }
}

/// Removes a file or a folder, if it is there.
async fn remove(channel: &Channel, path: PathBuf) -> Result<()> {
    let call =
        FileCall { path: path.into(), action: FileAction::Remove { recursive: true }, user: None };
    match within(IDLE_TIMEOUT, channel.request(Request::File(call))?.recv_done()).await {
        Err(error) if error.code() == ErrorCode::FileNotFound => Ok(()),
        removed => removed,
    }
}

async fn write_file(channel: &Channel, path: PathBuf, bytes: &[u8]) -> Result<()> {
    let call = FileCall { path: path.into(), action: FileAction::Write { mode: None }, user: None };
    let stream = channel.request(Request::File(call))?;
    for chunk in bytes.chunks(MAX_CHUNK) {
        // If the guest has given up, its reason is still to be read.
        if within(IDLE_TIMEOUT, stream.send_data(chunk.to_vec().into())).await.is_err() {
            break;
        }
    }
    let _ = within(IDLE_TIMEOUT, stream.send(&Message::Done)).await;
    within(IDLE_TIMEOUT, stream.recv_done()).await
}
