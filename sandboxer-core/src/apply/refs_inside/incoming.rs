//! Bringing the source's commits into a workspace. Where no ref has moved, no process is started.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::task::{Context, Poll};

use sandboxer_guest::tree::join;
use tokio::io::{AsyncRead, ReadBuf};

use super::branches::{Delivered, REASON};
use super::git::{GitInside, State, full_name, unless_refused};
use crate::apply::graft::ORIGINAL;
use crate::changes::{Baseline, Refs, RelPath, is_nested, marks, refs_on_host, to_path};
use crate::connection::Channel;
use crate::connection::exec::Input;
use crate::state::StateDir;
use crate::workspace::Selection;
use crate::workspace::git::object::{Format, is_id};
use crate::workspace::git::program::{CHECK_PRESENCE, Git, has_objects, ids_in};
use crate::workspace::git::subfolder::{Subfolder, stand_in, top_of};
use crate::{Diff, Error, ErrorCode, Result};

/// Where the source's refs are inside.
const REMOTE: &str = "refs/remotes/host/";

/// The commits of a sync, on their way in.
#[derive(Default)]
pub(crate) struct Incoming {
    waiting: Vec<Moved>,
    delivered: Vec<Delivered>,
    /// The refs inside that now hold the source's commits.
    pub refs: Vec<String>,
    /// The `.git` of each repository whose commits could not be brought.
    pub omitted: Vec<PathBuf>,
    /// The refs that the base is to move to, by the top of each repository.
    pub for_base: BTreeMap<RelPath, Refs>,
}

/// A repository of the source in which something has moved.
struct Moved {
    top: RelPath,
    /// What the base has of it. `None` if it is new.
    base: Option<Refs>,
    /// The refs and marks that differ from the base's. `None` for a subfolder, whose commits are yet to be made.
    refs: Option<Refs>,
}

impl Incoming {
    /// Finds what has moved, given the diff of the source, of which `files` are copied. This blocks.
    pub fn find(
        diff: &Diff,
        base: &Baseline,
        files: &Selection,
        unwanted: &AtomicBool,
    ) -> Result<Self> {
        let mut incoming = Self::default();
        for commits in &diff.held.contents.commits {
            let top = &commits.top;
            if !top.is_empty() && !files.copies_folder(to_path(top)) {
                continue;
            }
            let before = base.refs().get(top);
            // A base has nothing at all of a repository that does not work inside.
            let is_usable = before.is_none_or(|refs| !refs.is_empty());
            let is_copied = files.copies_folder(to_path(&join(top, b".git/objects")));
            if is_usable && is_copied {
                let refs = Some(commits.refs.clone());
                incoming.waiting.push(Moved { top: top.clone(), base: before.cloned(), refs });
            } else {
                incoming.omitted.push(to_path(top).join(".git"));
            }
        }

        if let Some(before) = base.refs().get(&b""[..])
            && let Some(commit) = before.get(marks::SOURCE_COMMIT)
            && let Some(top) = top_of(files.root()).filter(|top| *top != files.root())
        {
            let now = refs_on_host(top, top, unwanted)?.unwrap_or_default();
            if marks::checked_out(&now, marks::SOURCE_HEAD) != Some(commit) {
                let base = Some(before.clone());
                incoming.waiting.push(Moved { top: RelPath::new(), base, refs: None });
            }
        }
        Ok(incoming)
    }

    /// Brings the objects, and sets `refs/remotes/host/`. No branch moves yet.
    pub async fn bring_objects(
        &mut self,
        state: &StateDir,
        source: &Path,
        channel: &Channel,
    ) -> Result<()> {
        for moved in std::mem::take(&mut self.waiting) {
            let inside = GitInside { channel, top: &moved.top };
            let delivered = match &moved.refs {
                Some(refs) => deliver(state, source, &inside, moved.base.as_ref(), refs).await,
                None => deliver_subfolder(state, source, &inside, moved.base.as_ref()).await,
            };
            if let Some(delivered) = self.unless_refused(&moved.top, delivered)? {
                self.refs.extend(
                    marks::real(&delivered.moved).map(|(name, _)| format!("{REMOTE}{name}")),
                );
                self.delivered.push(delivered);
            }
        }
        Ok(())
    }

    /// Moves the branches that can follow the source's.
    pub async fn move_branches(&mut self, channel: &Channel) -> Result<()> {
        for delivered in std::mem::take(&mut self.delivered) {
            let followed = delivered.follow(&GitInside { channel, top: &delivered.top }).await;
            if let Some(followed) = self.unless_refused(&delivered.top, followed)? {
                self.refs.extend(followed.refs);
                if followed.is_settled && !delivered.moved.is_empty() {
                    self.for_base.insert(delivered.top, delivered.moved);
                }
            }
        }
        self.refs.sort();
        self.refs.dedup();
        Ok(())
    }

    fn unless_refused<T>(&mut self, top: &[u8], result: Result<T>) -> Result<Option<T>> {
        unless_refused(result, |why| {
            let dot_git = to_path(top).join(".git");
            tracing::warn!("cannot bring the source's commits to {dot_git:?}: {why}");
            self.omitted.push(dot_git);
        })
    }
}

async fn deliver(
    state: &StateDir,
    source: &Path,
    inside: &GitInside<'_>,
    base: Option<&Refs>,
    moved: &Refs,
) -> Result<Delivered> {
    let git = Git::at(state, &source.join(to_path(inside.top)))?.ok_or_else(no_git)?;
    let ids: Vec<_> = marks::real(moved).map(|(_, id)| id).collect();
    if base.is_none() {
        let is_sha256 = ids.iter().any(|id| Format::of(id) == Format::Sha256);
        inside.init(if is_sha256 { &["--object-format=sha256"] } else { &[] }).await?;
    }
    let now = inside.state().await?;
    let shared = git.present(now.refs.values().chain(&now.commit)).await?;
    send(inside, git.pack(ids, &shared).await?).await?;
    set_remote_refs(inside, &now, moved).await?;

    let branches = git.run(&["for-each-ref", "--format=%(refname)", "refs/heads"], None).await?;
    let branches = branches.lines().map(|name| (name.into(), String::new())).collect();
    let names = marks::real(moved).filter(|(name, _)| *name != "HEAD");
    let mut moved = moved.clone();
    let full_names = names.map(|(name, _)| (name.clone(), full_name(name, &branches))).collect();
    // The base's files become those of the branch that the source has checked out.
    if let Some(head) = moved.get(marks::SOURCE_HEAD).cloned() {
        moved.insert(marks::HEAD.into(), head);
    }
    let base = base.cloned().unwrap_or_default();
    Ok(Delivered { top: inside.top.clone(), base, moved, full_names, shared })
}

/// Makes the stand-in for the commit that the enclosing repository has checked out.
async fn deliver_subfolder(
    state: &StateDir,
    source: &Path,
    inside: &GitInside<'_>,
    base: Option<&Refs>,
) -> Result<Delivered> {
    let subfolder = Subfolder::of(state, source)?.ok_or_else(no_git)?;
    let base = base.cloned().unwrap_or_default();
    let mark = |name: &str| base.get(name).cloned().unwrap_or_default();
    let earlier = mark(marks::SOURCE_COMMIT);
    let branch = mark(marks::SOURCE_HEAD);
    let previous = mark(&branch);

    let missing = || Error::new(ErrorCode::BackendFailed, "the source's HEAD lacks the folder");
    let commit = subfolder.git.object("HEAD^{commit}").await?.ok_or_else(missing)?;
    let tree = subfolder.tree_in(&commit.id).await?.ok_or_else(missing)?;
    let earlier_tree = subfolder.tree_in(&earlier).await?;

    // The sandbox's own commits that the source has merged become parents, so that its branch can follow.
    let mut parents = vec![previous.clone()];
    if earlier_tree.is_some() {
        let range = format!("{earlier}..{}", commit.id);
        let log = subfolder.git.read(&["rev-list", "--header", &range], b"").await?;
        let log = String::from_utf8_lossy(&log);
        let originals =
            log.lines().filter_map(|line| line.strip_prefix(ORIGINAL)?.strip_prefix(' '));
        parents.extend(originals.filter(|id| is_id(id)).map(String::from));
    }
    let present = ids_in(&inside.tell(&CHECK_PRESENCE, parents.join("\n") + "\n").await?);
    let mut args = vec!["merge-base", "--independent"];
    args.extend(present.iter().map(String::as_str));
    let parents = ids_in(&inside.run(&args).await?);

    let mut tip = parents.first().cloned().unwrap_or_default();
    if parents.len() > 1
        || inside.run(&["rev-parse", &format!("{tip}^{{tree}}")]).await?.trim() != tree
    {
        send(inside, subfolder.git.pack([&tree], &earlier_tree).await?).await?;
        let text = stand_in(&commit, &tree, &parents);
        let stored = inside.tell(&["hash-object", "-t", "commit", "-w", "--stdin"], text).await?;
        tip = ids_in(&stored).pop().ok_or_else(missing)?;
    }

    let mut moved = Refs::from([(marks::SOURCE_COMMIT.into(), commit.id)]);
    let mut full_names = BTreeMap::new();
    if tip != previous {
        full_names.insert(branch.clone(), format!("refs/heads/{branch}"));
        moved.insert(branch, tip);
        set_remote_refs(inside, &inside.state().await?, &moved).await?;
    }
    Ok(Delivered { top: RelPath::new(), base, moved, full_names, shared: Vec::new() })
}

async fn send(inside: &GitInside<'_>, pack: File) -> Result<()> {
    if has_objects(&pack)? {
        let pack = Input::Reader(Box::pin(FreshFile(pack)));
        inside.feed(&["index-pack", "--stdin"], Some(pack)).await?;
    }
    Ok(())
}

async fn set_remote_refs(inside: &GitInside<'_>, now: &State, moved: &Refs) -> Result<()> {
    let wanted: Refs =
        marks::real(moved).map(|(name, id)| (format!("{REMOTE}{name}"), id.clone())).collect();
    let earlier = now.refs.keys().filter(|name| name.starts_with(REMOTE));
    let in_the_way = earlier.filter(|name| wanted.keys().any(|new| is_nested(name, new)));
    inside.update(in_the_way.map(|name| format!("delete {name}\n")).collect(), REASON).await?;
    inside
        .update(wanted.iter().map(|(name, id)| format!("update {name} {id}\n")).collect(), REASON)
        .await
}

fn no_git() -> Error {
    Error::new(ErrorCode::BackendFailed, "the host has no git")
}

/// A file that has just been written, and so is read from memory without a wait.
struct FreshFile(File);

impl AsyncRead for FreshFile {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let read = self.0.read(buffer.initialize_unfilled());
        Poll::Ready(read.map(|length| buffer.advance(length)))
    }
}
