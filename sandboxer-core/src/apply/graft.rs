//! Putting the commits that were made in the copy of a subfolder onto the enclosing repository's history.
//!
//! A grafted commit follows from its original and from the commit that the stand-in before it names, and
//! from nothing else. So every fetch gives it the same id.

use std::collections::HashMap;
use std::path::Path;

use crate::changes::Refs;
use crate::workspace::git::object::{Format, Object, is_id};
use crate::workspace::git::program::{Git, ids_in};
use crate::workspace::git::subfolder::stands_for;
use crate::{Error, ErrorCode, Result};

/// The header in which a grafted commit names its original. By it a sync knows what the source has merged.
pub const ORIGINAL: &str = "sandboxer-commit";

/// Rewrites commits in a scratch repository that has the objects of both sides.
pub struct Grafter<'a> {
    git: Git,
    git_dir: &'a Path,
    /// The names that lead from the top to the subfolder.
    names: Vec<&'a [u8]>,
    /// For each stand-in so far, oldest first: the contents of the trees above the subfolder, from the top.
    surroundings: Vec<Vec<Vec<u8>>>,
    /// By original: the commit that it has become, and which of the `surroundings` that has.
    grafted: HashMap<String, (String, Option<usize>)>,
}

impl<'a> Grafter<'a> {
    pub fn new(git: Git, git_dir: &'a Path, prefix: &'a [u8]) -> Self {
        let names = prefix.split(|byte| *byte == b'/').collect();
        Self { git, git_dir, names, surroundings: Vec::new(), grafted: HashMap::new() }
    }

    /// What `refs` become. A tag becomes its commit, and a ref that leads to none is left out.
    pub async fn graft(mut self, refs: &Refs) -> Result<Refs> {
        let peeled: Vec<_> = refs.values().map(|id| format!("{id}^{{commit}}")).collect();
        let tips = self.git.objects(&peeled).await?;
        let lines: String = tips.iter().flatten().map(|tip| format!("{}\n", tip.id)).collect();
        let args = ["rev-list", "--topo-order", "--reverse", "--stdin"];
        let ids = ids_in(&String::from_utf8_lossy(&self.git.read(&args, lines.as_bytes()).await?));
        for commit in self.git.objects(&ids).await?.into_iter().flatten() {
            let grafted = self.graft_one(&commit).await?;
            self.grafted.insert(commit.id, grafted);
        }
        let grafted = |(name, tip): (&String, Option<Object>)| {
            Some((name.clone(), self.grafted.get(&tip?.id)?.0.clone()))
        };
        Ok(refs.keys().zip(tips).filter_map(grafted).collect())
    }

    async fn graft_one(&mut self, commit: &Object) -> Result<(String, Option<usize>)> {
        let tree = commit.headers("tree").into_iter().next().filter(|id| is_id(id));
        let tree = tree.ok_or_else(|| refused(format!("the commit {} has no tree", commit.id)))?;
        let parents = commit.headers("parent");
        let parents: Vec<_> = parents.iter().filter_map(|id| self.grafted.get(id)).collect();
        // A merge takes all that is outside the subfolder from the latest stand-in that it has.
        let mut around = parents.iter().filter_map(|parent| parent.1).max();
        let mut parents: Vec<_> = parents.into_iter().map(|parent| parent.0.clone()).collect();

        if let Some(source) = stands_for(commit) {
            match self.read_surroundings(source).await? {
                Some(real_tree) => {
                    around = Some(self.surroundings.len() - 1);
                    if real_tree == tree {
                        return Ok((source.into(), around));
                    }
                    // It has been amended, and so is a change to the commit that it stood for.
                    parents = vec![source.into()];
                }
                None if parents.is_empty() => {
                    return Err(refused(format!("it lacks the commit {source}")));
                }
                None => {}
            }
        }

        let format = Format::of(&commit.id);
        let mut text = format!("tree {}\n", self.wrap(format, tree, around)?).into_bytes();
        text.extend(parents.iter().flat_map(|id| format!("parent {id}\n").into_bytes()));
        let (headers, message) = commit.split();
        // A signature would no longer hold.
        let is_kept = |line: &&[u8]| {
            [&b"author "[..], b"committer ", b"encoding "].iter().any(|it| line.starts_with(it))
        };
        text.extend(headers.split_inclusive(|byte| *byte == b'\n').filter(is_kept).flatten());
        text.extend(format!("{ORIGINAL} {}\n", commit.id).bytes());
        text.extend(message);
        Ok((Object::store(self.git_dir, format, "commit", &text)?, around))
    }

    /// Notes the trees above the subfolder in `commit`, and gives the subfolder's own. `None` if there is none.
    async fn read_surroundings(&mut self, commit: &str) -> Result<Option<String>> {
        let name = |depth| [commit.as_bytes(), b":", &self.names[..depth].join(&b'/')].concat();
        let names: Vec<_> = (0..=self.names.len()).map(name).collect();
        let trees = self.git.objects(&names).await?.into_iter();
        let trees: Option<Vec<_>> = trees.map(|it| it.filter(|it| it.kind == "tree")).collect();
        let Some(mut trees) = trees else { return Ok(None) };
        let own = trees.pop().map(|tree| tree.id);
        self.surroundings.push(trees.into_iter().map(|tree| tree.body).collect());
        Ok(own)
    }

    /// Stores the top tree that has `tree` as the subfolder, and gives its id.
    fn wrap(&self, format: Format, mut tree: String, around: Option<usize>) -> Result<String> {
        let empty = format.hash(&b"tree 0\0"[..])?;
        for (depth, name) in self.names.iter().enumerate().rev() {
            let above = around.map_or(&[][..], |index| &self.surroundings[index][depth]);
            // Git has no empty folders.
            let body = with_folder(above, name, &tree, tree != empty);
            tree = Object::store(self.git_dir, format, "tree", &body)?;
        }
        Ok(tree)
    }
}

/// The contents of a tree, with the folder `name` as `id`, or without it. The tree is empty or has that folder,
/// so the order of its entries stays.
fn with_folder(mut tree: &[u8], name: &[u8], id: &str, is_kept: bool) -> Vec<u8> {
    let start = [b"40000 ", name, b"\0"].concat();
    let pairs = (0..id.len()).step_by(2);
    let raw_id = pairs.filter_map(|at| u8::from_str_radix(&id[at..at + 2], 16).ok());
    let new: Vec<u8> = start.iter().copied().chain(raw_id).filter(|_| is_kept).collect();
    if tree.is_empty() {
        return new;
    }
    let mut changed = Vec::new();
    // An entry is `MODE NAME`, a NUL, and the id in binary.
    while let Some(end) = memchr::memchr(0, tree)
        && let Some(entry) = tree.split_off(..end + 1 + id.len() / 2)
    {
        let is_it = entry.strip_prefix(b"0").unwrap_or(entry).starts_with(&start);
        changed.extend(if is_it { &new } else { entry });
    }
    changed
}

fn refused(why: String) -> Error {
    Error::new(ErrorCode::BackendFailed, why)
}
