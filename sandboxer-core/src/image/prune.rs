//! Deleting images, and removing what nothing refers to.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;

use super::ingest::chains;
use super::stack::{forget_dead_users, has_users};
use super::store::{BLOBS, LAYERS, SAVED, STAGING, make_folder};
use super::{Digest, Image, Store};
use crate::Result;
use crate::state::{IMAGES, Lock};

impl Store {
    /// Takes a name from an image, or given a digest all of them. The image goes with its last name, unless a
    /// sandbox or a snapshot rests on it.
    pub async fn delete(&self, typed: &str) -> Result<()> {
        let (digest, name) = self.find(typed)?;
        let all = self.names()?.remove(&digest).unwrap_or_default();
        // A name with a digest finds an image that was pulled by a tag too.
        let name = name.map(|name| name.to_string()).filter(|name| all.contains(name));
        name.map_or(all, |name| vec![name]).iter().try_for_each(|name| self.remove_name(name))?;
        self.collect(move |candidate| *candidate == digest, false).await.map(drop)
    }

    /// Removes the images that have no name and no user, and gives them. The cache of builds goes too.
    pub async fn prune(&self, dry_run: bool) -> Result<Vec<Image>> {
        if !self.0.path().join(IMAGES).exists() {
            return Ok(Vec::new());
        }
        if dry_run {
            let listed = self.unused()?.into_iter().filter(|digest| !self.is_step(digest));
            return listed.map(|digest| self.unnamed(&digest)).collect();
        }
        self.collect(|_| true, true).await
    }

    /// For `gc`: removes what crashes have left, and no image. It waits for no pull.
    pub async fn sweep(&self) -> Result<()> {
        match File::open(self.0.path().join(IMAGES)).and_then(Lock::try_on) {
            Ok(Some(alone)) => drop(alone),
            _ => return Ok(()),
        }
        self.collect(|_| false, false).await.map(drop)
    }

    fn unused(&self) -> Result<Vec<Digest>> {
        let names = self.names()?;
        let mut digests = self.digests()?;
        digests.retain(|digest| {
            !names.contains_key(digest) && !has_users(&self.record_folder(digest))
        });
        Ok(digests)
    }

    /// Removes the unused images that `is_wanted` picks, and all that no other needs.
    async fn collect(
        &self,
        is_wanted: impl Fn(&Digest) -> bool + Send + 'static,
        forgets_steps: bool,
    ) -> Result<Vec<Image>> {
        self.sweep_staging().await?;
        // Garbage is only renamed under the lock, for which every create waits.
        let alone = Lock::on_path(&self.0.make(IMAGES)?).await?;
        for digest in self.digests()? {
            forget_dead_users(&self.record_folder(&digest));
        }
        let mut removed = Vec::new();
        for digest in self.unused()?.into_iter().filter(is_wanted) {
            removed.extend(self.unnamed(&digest).ok().filter(|_| !self.is_step(&digest)));
            self.throw_away(&self.record_folder(&digest))?;
        }
        if forgets_steps {
            self.forget_steps()?;
        }
        self.garbage()?.iter().try_for_each(|path| self.throw_away(path))?;
        drop(alone);
        self.sweep_staging().await?;
        Ok(removed)
    }

    /// Leaves `path` to the next sweep. It gets no folder around it, for which a full disk would have no room.
    pub(super) fn throw_away(&self, path: &Path) -> Result<()> {
        let staging = self.folder(STAGING);
        make_folder(&staging)?;
        match fs::rename(path, staging.join(crate::model::random()?.to_string())) {
            // Its last user has just removed it.
            Err(_) if !path.exists() => Ok(()),
            moved => Ok(moved.context(|| format!("cannot remove {path:?}"))?),
        }
    }

    fn garbage(&self) -> Result<Vec<PathBuf>> {
        let mut needed = HashSet::new();
        for digest in self.digests()? {
            let config = self.config(&digest)?;
            needed.extend(chains(config.diff_ids()));
            needed.extend(config.diff_ids().iter().map(|diff_id| diff_id.hex().to_owned()));
        }
        let mut garbage = Vec::new();
        for folder in [BLOBS, LAYERS] {
            let is_needed =
                |key: &String| needed.contains(key.split('-').next().unwrap_or_default());
            let keys = self.keys(folder)?.into_iter().filter(|key| !is_needed(key));
            garbage.extend(keys.map(|key| self.folder(folder).join(key)));
        }
        let saved = self.keys(SAVED)?.into_iter().map(|key| self.folder(SAVED).join(key));
        garbage.extend(saved.filter(|layer| !has_users(layer)));
        Ok(garbage)
    }
}
