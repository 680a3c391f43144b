//! The root filesystem of one sandbox: a [`Stack`], and the folder that takes its writes.
//!
//! ```text
//! sandboxes/ID/root-KEY/
//!     stack.json
//!     top/tree/       the overlay's upper folder. A rename of `top` makes a saved layer of it.
//!     work/           the overlay's own
//! ```
//!
//! A sandbox has two while it is rolled back.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::layers::{Layers, RootFs, Task};

use super::helper::make_tree;
use super::stack::add_first_user;
use super::store::{LayerRecord, SAVED, TREE, make_folder};
use super::{LIMIT, Stack, Store};
use crate::model::random;
use crate::state::Durability;
use crate::{ErrorCode, Result};

const PREFIX: &str = "root-";
/// Each layer makes a start and every failed lookup slower, so a longer chain is flattened.
const MAX_SAVED: usize = 16;

pub(crate) struct Root {
    store: Store,
    path: PathBuf,
}

/// A sandbox's workspace, when its root is made.
pub(crate) struct Workspace<'a> {
    pub path: &'a Path,
    /// Whether it is a copy of a repo.
    pub has_repo: bool,
    /// The root that has its files, if the new stack does not.
    pub kept_from: Option<&'a Root>,
}

impl Root {
    /// One that has been made in a sandbox's folder.
    pub fn at(store: Store, sandbox: &Path, name: &str) -> Self {
        Self { store, path: sandbox.join(name) }
    }

    /// All that are in a sandbox's folder.
    pub fn all(store: &Store, sandbox: &Path) -> Vec<Self> {
        let entries = fs::read_dir(sandbox).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        names
            .filter(|name| name.starts_with(PREFIX))
            .map(|name| Self::at(store.clone(), sandbox, &name))
            .collect()
    }

    /// Makes a root that has the files of `stack`.
    pub async fn new(
        store: Store,
        sandbox: &Path,
        stack: &Stack,
        workspace: Workspace<'_>,
        durability: Durability,
    ) -> Result<Self> {
        let root = Self::at(store, sandbox, &format!("{PREFIX}{:016x}", random()?));
        fs::create_dir(&root.path).context(|| format!("cannot make {:?}", root.path))?;
        stack.hold(&root.store, &root.path, durability).await?;
        root.make_top(stack, workspace).await?;
        Ok(root)
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    fn top(&self) -> PathBuf {
        self.path.join("top")
    }

    /// The key that the top gets when it is [moved](Self::move_to) over `stack`.
    fn key_of_top(&self, stack: &Stack) -> String {
        let below = stack.files.saved.last().map_or("", String::as_str);
        super::store::key_of(&format!("{}{below}", self.name()))
    }

    /// Its stack. If its top has been moved, that is a part of it.
    pub fn stack(&self) -> Result<Stack> {
        let mut stack = Stack::read(&self.path)?;
        let key = self.key_of_top(&stack);
        if !self.top().exists() && self.store.folder(SAVED).join(&key).exists() {
            stack.push(key);
        }
        Ok(stack)
    }

    pub(super) fn upper(&self) -> Option<String> {
        self.top().exists().then(|| self.store.relative(&self.top().join(TREE)))
    }

    /// It appears whole or not at all.
    async fn make_top(&self, stack: &Stack, workspace: Workspace<'_>) -> Result<()> {
        let store = &self.store;
        let next = self.path.join(format!("top-{:016x}", random()?));
        fs::create_dir(&next).context(|| format!("cannot make {next:?}"))?;
        make_tree(&next.join(TREE), &stack.ids)?;
        let copy = async |trees, only| {
            let from = Layers { trees, keeps_marks: stack.is_overlay, only };
            store
                .run(
                    &stack.ids,
                    Task::Copy { from, to: store.relative(&next.join(TREE)), limit: LIMIT },
                    None,
                )
                .await
        };
        if !stack.is_overlay {
            copy(stack.trees(store), None).await?;
        }
        if let Some(other) = workspace.kept_from {
            let mut trees = if stack.is_overlay { other.stack()?.trees(store) } else { Vec::new() };
            trees.extend(other.upper());
            copy(trees, Some(workspace.path.into())).await?;
        } else if stack.is_overlay && self.needs_own_copy(stack, &workspace) {
            copy(stack.trees(store), Some(workspace.path.into())).await?;
        }
        Ok(fs::rename(&next, self.top()).context(|| format!("cannot write in {:?}", self.path))?)
    }

    /// An overlay cannot rename a folder of a lower layer, as `git mv` would. So the workspace is copied to
    /// the top, unless it is the image's own folder, which can be of any size.
    fn needs_own_copy(&self, stack: &Stack, workspace: &Workspace) -> bool {
        let below = workspace.path.strip_prefix("/").unwrap_or(workspace.path);
        let may_have_it = |tree: &String| {
            let found = self.store.0.path().join(tree).join(below).symlink_metadata();
            !found.is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        let trees = stack.trees(&self.store);
        let (of_image, saved) = trees.split_at(stack.files.layers.len());
        if of_image.iter().any(may_have_it) {
            workspace.has_repo
        } else {
            saved.iter().any(may_have_it)
        }
    }

    /// Makes it fit to be mounted for work. No guest may be running on it.
    pub async fn for_work(&self, workspace: Workspace<'_>) -> Result<(Stack, RootFs)> {
        let stack = self.stack()?;
        if !self.top().exists() {
            stack.hold(&self.store, &self.path, Durability::OldOrNew).await?;
            self.make_top(&stack, workspace).await?;
        }
        let upper = self.store.relative(&self.top().join(TREE));
        if !stack.is_overlay {
            return Ok((stack, RootFs::Plain(upper)));
        }
        // An earlier mount may still be letting go of its work folder, and the kernel refuses a `volatile` one's.
        let work = self.path.join("work");
        if work.exists() {
            self.store.remove(&work).await?;
        }
        make_tree(&work, &stack.ids)?;
        let lower = stack.trees(&self.store);
        Ok((stack, RootFs::Overlay { lower, upper, work: self.store.relative(&work) }))
    }

    pub fn for_reading(&self) -> Result<(Stack, RootFs)> {
        let stack = self.stack()?;
        let root = stack.for_reading(&self.store, self.upper());
        Ok((stack, root))
    }

    /// Gives `holder` a copy of its files. The workload must stand still.
    pub async fn copy_to(&self, holder: &Path) -> Result<Stack> {
        let mut stack = self.stack()?;
        let key = self.copy_top(&mut stack, holder).await?;
        stack.push(key);
        stack.hold(&self.store, holder, Durability::Unsynced).await.map(|()| stack)
    }

    /// Makes the files that it has now its start.
    pub async fn mark_start(&self) -> Result<()> {
        let mut stack = self.stack()?;
        let key = self.copy_top(&mut stack.clone(), &self.path).await?;
        stack.start.saved = vec![key];
        stack.hold(&self.store, &self.path, Durability::Unsynced).await
    }

    /// Copies the top to a new layer of `holder`'s, and gives its key. A long chain is merged into that layer,
    /// and taken out of `stack`.
    async fn copy_top(&self, stack: &mut Stack, holder: &Path) -> Result<String> {
        let store = &self.store;
        let mut trees = Vec::new();
        if stack.files.saved.len() >= MAX_SAVED || self.upper().is_none() {
            trees.extend(stack.saved(store).iter().map(|layer| store.relative(&layer.join(TREE))));
            stack.files.saved.clear();
        }
        trees.extend(self.upper());
        let key = format!("{:016x}", random()?);
        let layer = store.folder(SAVED).join(&key);
        {
            // The holder lists the layer from the start, so that it is removed after a failure too.
            let _shared = store.share().await?;
            let mut listed = stack.clone();
            listed.start.saved.push(key.clone());
            add_first_user(store, &layer, holder)?;
            listed.hold(store, holder, Durability::Unsynced).await?;
        }
        make_tree(&layer.join(TREE), &stack.ids)?;
        let from = Layers { trees, keeps_marks: stack.is_overlay, only: None };
        let task = Task::Copy { from, to: store.relative(&layer.join(TREE)), limit: LIMIT };
        let copied =
            store.run(&stack.ids, task, None).await.map_err(|error| match error.code() {
                ErrorCode::TooLarge => error.because("a snapshot may have 64GiB, in 5000000 files"),
                _ => error,
            })?;
        LayerRecord::write(&layer, copied.amount.bytes, Vec::new())?;
        Ok(key)
    }

    /// Gives `holder` its files, by a rename. No guest may be running on it. It can still be started, on a new
    /// top over the old one.
    pub async fn move_to(&self, holder: &Path) -> Result<Stack> {
        let store = &self.store;
        let mut stack = self.stack()?;
        if stack.files.saved.len() >= MAX_SAVED {
            return self.copy_to(holder).await;
        }
        let top = self.top();
        if top.exists() {
            // The size only informs, and a tree that nests too deep has none.
            let bytes = store.measure(&stack.ids, &top.join(TREE)).await.unwrap_or(0);
            LayerRecord::write(&top, bytes, Vec::new())?;
            add_first_user(store, &top, &self.path)?;
            let key = self.key_of_top(&stack);
            make_folder(&store.folder(SAVED))?;
            fs::rename(&top, store.folder(SAVED).join(&key))
                .context(|| format!("cannot move {top:?}"))?;
            stack.push(key);
        }
        stack.hold(store, holder, Durability::Unsynced).await.map(|()| stack)
    }

    pub async fn remove(self) -> Result<()> {
        // So that a top which was moved is let go of too.
        if let Ok(stack) = self.stack() {
            stack.let_go(&self.store, &self.path).await?;
        }
        self.store.remove(&self.path).await
    }
}
