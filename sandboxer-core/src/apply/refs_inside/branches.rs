//! Which branches inside follow the source's in a sync. None does if that would lose a commit or staged work.

use std::collections::BTreeMap;

use super::git::{GitInside, State};
use crate::Result;
use crate::changes::{Refs, RelPath, is_nested, marks};

/// What the reflog says.
pub const REASON: &str = "sandboxer sync";

/// A repository inside that has the objects of the source's commits.
pub struct Delivered {
    pub top: RelPath,
    /// Its refs and marks in the base.
    pub base: Refs,
    /// Those that are different in the source.
    pub moved: Refs,
    /// The full name of each ref that has moved, but for `HEAD`.
    pub full_names: BTreeMap<String, String>,
    /// The commits of the refs inside that the source has too.
    pub shared: Vec<String>,
}

pub struct Followed {
    /// The refs that were made or moved.
    pub refs: Vec<String>,
    /// `false` if the index has held up the branch that is checked out. The next sync then tries again.
    pub is_settled: bool,
}

impl Delivered {
    pub async fn follow(&self, git: &GitInside<'_>) -> Result<Followed> {
        let now = git.state().await?;
        let mut moves = Refs::new();
        for (name, full_name) in &self.full_names {
            if self.may_move(git, &now, name, full_name).await? {
                moves.insert(full_name.clone(), self.moved[name].clone());
            }
        }

        // The index goes first. If the sync is killed after it, the next one finds it as it is to be.
        let current = format!("refs/heads/{}", now.head);
        let mut new_head = self.new_head(git, &now, &moves).await?;
        let commit = new_head.map(|(_, commit)| commit).or(moves.get(&current));
        let is_settled = match commit.filter(|commit| now.commit.as_ref() != Some(*commit)) {
            Some(commit) => git.move_index(now.commit.as_deref(), commit).await?,
            None => true,
        };
        if !is_settled {
            tracing::warn!("git's index is locked or has changes in the way, so {current} stays");
            moves.remove(&current);
            new_head = None;
        }

        // With the old value, git refuses if the workload has moved the ref meanwhile.
        let command = |(name, new): (&String, &String)| match now.refs.get(name) {
            Some(old) => format!("update {name} {new} {old}\n"),
            None => format!("create {name} {new}\n"),
        };
        git.update(moves.iter().map(command).collect(), REASON).await?;
        if let Some((branch, commit)) = new_head {
            git.set_head(branch, commit, REASON).await?;
        }
        Ok(Followed { refs: moves.into_keys().collect(), is_settled })
    }

    async fn may_move(
        &self,
        git: &GitInside<'_>,
        now: &State,
        name: &str,
        full_name: &str,
    ) -> Result<bool> {
        let new = &self.moved[name];
        match now.refs.get(full_name) {
            // One that the workload has deleted stays deleted.
            None => Ok(!self.base.contains_key(name)
                && !now.refs.keys().any(|other| is_nested(other, full_name))),
            Some(old) if old == new || now.elsewhere.contains(full_name) => Ok(false),
            Some(old) if self.is_untouched(name, old) => Ok(true),
            Some(_) if full_name.starts_with("refs/tags/") => Ok(false),
            Some(old) => {
                let is_behind = git.is_ancestor(old, new).await?;
                if !is_behind && !git.is_ancestor(new, old).await? {
                    tracing::warn!(
                        "both sides have new commits on {name:?}, so it stays where it is inside; \
                         `fetch`, merge on the host, and sync again"
                    );
                }
                Ok(is_behind)
            }
        }
    }

    /// Whether the ref `name`, which is at `commit`, is as the source had it. A commit of `setup` is in the base
    /// too, but not in the source.
    fn is_untouched(&self, name: &str, commit: &String) -> bool {
        self.base.get(name) == Some(commit) && self.shared.contains(commit)
    }

    /// The branch (or none) and the commit that `HEAD` is to change to, since the source's has changed. It stays
    /// if the workload has checked out something else, or has made commits there.
    async fn new_head(
        &self,
        git: &GitInside<'_>,
        now: &State,
        moves: &Refs,
    ) -> Result<Option<(&String, &String)>> {
        let in_source = |name: &str| self.moved.get(name).or(self.base.get(name));
        let Some(branch) = in_source(marks::SOURCE_HEAD) else { return Ok(None) };
        let Some(commit) = in_source(or_head(branch)) else { return Ok(None) };
        let has_changed = self.moved.contains_key(marks::SOURCE_HEAD)
            || branch.is_empty() && self.moved.contains_key("HEAD");
        let full_name = format!("refs/heads/{branch}");
        let is_ready = branch.is_empty()
            || moves.get(&full_name).or(now.refs.get(&full_name)) == Some(commit)
                && !now.elsewhere.contains(&full_name);
        if !has_changed || !is_ready {
            return Ok(None);
        }
        let may_leave = match &now.commit {
            None => true,
            Some(_) if self.base.get(marks::SOURCE_HEAD) != Some(&now.head) => false,
            Some(old) => {
                self.is_untouched(or_head(&now.head), old)
                    || moves.contains_key(&format!("refs/heads/{}", now.head))
                    || git.is_ancestor(old, commit).await?
            }
        };
        Ok(may_leave.then_some((branch, commit)))
    }
}

/// The name under which a base has the commit that is checked out.
fn or_head(branch: &str) -> &str {
    if branch.is_empty() { "HEAD" } else { branch }
}
