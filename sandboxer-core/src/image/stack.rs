//! The layers that a sandbox or a snapshot rests on, and keeping those for as long as it does.
//!
//! Its folder has the list, in `stack.json`. Each image and saved layer in that has a link back to the file,
//! in `users/`. A link that leads nowhere counts for nothing, so a crash leaves only what `gc` finds.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::ids::IdMap;
use sandboxer_guest::plan::layers::RootFs;
use serde::{Deserialize, Serialize};

use super::store::{LAYERS, LayerRecord, SAVED, TREE, key_of, make_folder, read_json, write_json};
use super::{Digest, Intake, Store, VERSION};
use crate::state::{self, Durability};
use crate::task::{Cancel, blocking_until};
use crate::{Error, ErrorCode, Result};

const FILE: &str = "stack.json";
pub const USERS: &str = "users";

/// A filesystem that is never written again.
#[derive(Clone, Serialize, Deserialize)]
pub struct Frozen {
    pub image: Digest,
    /// The keys of the image's unpacked layers, bottom first.
    pub layers: Vec<String>,
    /// The keys of what sandboxes have written over those.
    pub saved: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stack {
    version: u32,
    pub ids: IdMap,
    /// If not, each layer is a whole filesystem, and a sandbox has a copy of the last.
    pub is_overlay: bool,
    pub files: Frozen,
    /// The files as they were when the first of its ancestors became ready, but for any repo.
    pub start: Frozen,
    /// Whether the workspace in `start` is the base of its diffs.
    pub start_has_base: bool,
}

impl Stack {
    /// Nothing but an image. The store must be [shared](Store::share) until this is held.
    pub(crate) async fn of_image(store: &Store, image: Digest, intake: &Intake) -> Result<Self> {
        let unpacked = store.unpacked(&image, &store.config(&image)?, intake).await?;
        let files = Frozen { image, layers: unpacked.keys, saved: Vec::new() };
        Ok(Self {
            version: VERSION,
            ids: intake.ids.clone(),
            is_overlay: unpacked.is_overlay,
            start: files.clone(),
            files,
            start_has_base: false,
        })
    }

    /// That of a sandbox's root, or of a snapshot's storage.
    pub fn read(holder: &Path) -> Result<Self> {
        let missing =
            || Error::new(ErrorCode::NotReady, format!("the layers of {holder:?} are gone"));
        read_json(&holder.join(FILE))?.ok_or_else(missing)
    }

    /// The folders that make up its files, bottom first, relative to the state directory.
    pub(super) fn trees(&self, store: &Store) -> Vec<String> {
        let layers = self.files.layers.iter().map(|key| store.folder(LAYERS).join(key));
        let all = layers.chain(self.saved(store)).map(|layer| store.relative(&layer.join(TREE)));
        let mut trees: Vec<_> = all.collect();
        if !self.is_overlay {
            trees.drain(..trees.len().saturating_sub(1));
        }
        trees
    }

    /// The folders of its saved layers, bottom first.
    pub(super) fn saved(&self, store: &Store) -> Vec<PathBuf> {
        self.files.saved.iter().map(|key| store.folder(SAVED).join(key)).collect()
    }

    /// Adds a saved layer on top.
    pub(super) fn push(&mut self, key: String) {
        if !self.is_overlay {
            self.files.saved.clear();
        }
        self.files.saved.push(key);
    }

    /// Its files, with any `upper` folder over them, for a guest that only reads.
    pub(crate) fn for_reading(&self, store: &Store, upper: Option<String>) -> RootFs {
        let mut lower = self.trees(store);
        match (self.is_overlay, upper) {
            (true, upper) => RootFs::Throwaway { lower: lower.into_iter().chain(upper).collect() },
            (false, Some(own)) => RootFs::Plain(own),
            (false, None) => RootFs::ReadOnly(lower.pop().unwrap_or_default()),
        }
    }

    /// The bytes in its layers.
    pub(crate) fn size(&self, store: &Store) -> u64 {
        let layers =
            self.trees(store).into_iter().map(|tree| store.0.path().join(tree).with_file_name(""));
        layers.map(|layer| LayerRecord::read(&layer).bytes).sum()
    }

    /// Where all sandboxes that start on this image alone share the base of their diffs.
    pub(crate) fn shared_base(&self, store: &Store, workdir: &Path, user: Option<&str>) -> PathBuf {
        let key = key_of(&serde_json::json!([self.files.layers, workdir, user]).to_string());
        store.record_folder(&self.files.image).join("bases").join(key)
    }

    /// Makes this the stack of `holder`, and keeps its layers for as long as it is.
    pub(crate) async fn hold(
        &self,
        store: &Store,
        holder: &Path,
        durability: Durability,
    ) -> Result<()> {
        let _shared = store.share().await?;
        write_json(&holder.join(FILE), self, durability)?;
        for image in [&self.files.image, &self.start.image] {
            let record = store.record_folder(image);
            let _ = fs::create_dir(record.join(USERS));
            add_user(store, &record, holder)?;
        }
        let mut saved = self.files.saved.iter().chain(&self.start.saved);
        saved.try_for_each(|key| add_user(store, &store.folder(SAVED).join(key), holder))
    }

    /// Lets go of all that `holder` holds, and removes the saved layers that no other does.
    pub(crate) async fn release(store: &Store, holder: &Path) -> Result<()> {
        // The links of a stack that cannot be read go with its folder.
        let Ok(stack) = Self::read(holder) else { return Ok(()) };
        stack.let_go(store, holder).await
    }

    pub(super) async fn let_go(self, store: &Store, holder: &Path) -> Result<()> {
        let Self { files, start, .. } = self;
        state::remove_tree(&holder.join(FILE))?;
        let name = holder.file_name().unwrap_or_default();
        for Frozen { image, saved, .. } in [files, start] {
            let _ = fs::remove_file(store.record_folder(&image).join(USERS).join(name));
            for key in saved {
                let layer = store.folder(SAVED).join(key);
                let _ = fs::remove_file(layer.join(USERS).join(name));
                // Only one caller can remove that folder, and no user can be added afterwards.
                if fs::remove_dir(layer.join(USERS)).is_ok() {
                    store.remove(&layer).await?;
                }
            }
        }
        Ok(())
    }

    /// Returns once its saved layers would survive a loss of power.
    pub(crate) async fn sync(&self, store: &Store, cancel: &Cancel) -> Result<()> {
        let keys = self.files.saved.iter().chain(&self.start.saved);
        let layers: Vec<_> = keys.map(|key| store.folder(SAVED).join(key)).collect();
        let users = store.record_folder(&self.files.image).join(USERS);
        blocking_until(cancel, move |unwanted| {
            for layer in layers {
                let synced = state::sync_tree(&layer, unwanted)
                    .and_then(|()| state::sync(&layer.with_file_name("")));
                synced.context(|| format!("cannot write {layer:?}"))?;
            }
            Ok(state::sync(&users).context(|| format!("cannot write {users:?}"))?)
        })
        .await
    }
}

/// Gives a new layer's folder its first user.
pub fn add_first_user(store: &Store, layer: &Path, holder: &Path) -> Result<()> {
    make_folder(&layer.join(USERS))?;
    add_user(store, layer, holder)
}

fn add_user(store: &Store, used: &Path, holder: &Path) -> Result<()> {
    // Relative, so that it still holds when the state directory is moved or copied.
    let target = Path::new("../../../..").join(store.relative(holder)).join(FILE);
    match symlink(target, used.join(USERS).join(holder.file_name().unwrap_or_default())) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        added => Ok(added.context(|| format!("cannot keep {used:?}"))?),
    }
}

/// Removes the links that lead nowhere. The store must be locked, since a holder may otherwise be writing its list.
pub fn forget_dead_users(used: &Path) {
    for link in fs::read_dir(used.join(USERS)).into_iter().flatten().flatten() {
        if link.path().try_exists().is_ok_and(|exists| !exists) {
            let _ = fs::remove_file(link.path());
        }
    }
}

/// Whether a sandbox or a snapshot rests on an image or a saved layer. In doubt, one does.
pub fn has_users(used: &Path) -> bool {
    match fs::read_dir(used.join(USERS)) {
        Ok(mut links) => {
            links.any(|link| link.and_then(|link| link.path().try_exists()).unwrap_or(true))
        }
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}
