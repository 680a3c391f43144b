//! The layers that builds make, and the cache that finds them again.
//!
//! The files after each step are an image with no name and no settings, which lists do not show. `steps/KEY` says
//! which of those a step gave. A prune removes both.

use std::path::{Path, PathBuf};

use sandboxer_guest::layer::Placement;
use sandboxer_guest::plan::layers::{Layers, RootFs, Task};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::compression::expand;
use super::config::{self, Config};
use super::files::OneFile;
use super::helper::make_tree;
use super::ingest::Incoming;
use super::staging::Staging;
use super::store::{LAYERS, STEPS, TREE, key_of, make_folder, read_json, write_json};
use super::{Digest, Intake, LIMIT, Name, Root, Store, VERSION, VolumeFolder};
use crate::model::random;
use crate::state::{Durability, Lock};
use crate::task::blocking;
use crate::{Result, Timestamp};

const CACHES: &str = "caches";

/// A filesystem: the digest of each layer's plain tar, bottom first.
pub type DiffIds = Vec<Digest>;

/// What a step has made.
#[derive(Serialize, Deserialize)]
pub struct StepRecord {
    version: u32,
    pub files: DiffIds,
    pub created: Timestamp,
    pub omits: Vec<String>,
}

/// The work on one step. Another build that needs the same step waits until this is dropped.
pub struct StepWork {
    store: Store,
    intake: Intake,
    staging: Staging,
    /// The files before the step.
    files: DiffIds,
    lower: Vec<String>,
    is_overlay: bool,
    omits: Vec<String>,
}

/// Each of these needs the store to be [shared](Store::share).
impl Store {
    pub fn cached_step(&self, key: &str) -> Option<StepRecord> {
        let step: StepRecord = read_json(&self.folder(STEPS).join(key_of(key))).ok()??;
        (step.files.is_empty() || self.has(&Digest::of(&Config::of_step(&step.files))))
            .then_some(step)
    }

    /// Waits for any other build that is at the step `key`.
    pub async fn begin_step(
        &self,
        key: &str,
        files: &DiffIds,
        intake: &Intake,
    ) -> Result<StepWork> {
        let staging = self.staging(key).await?;
        Ok(StepWork {
            store: self.clone(),
            intake: intake.clone(),
            staging,
            files: files.clone(),
            lower: self.trees_of(files, intake).await?,
            is_overlay: self.has_overlays(&intake.ids).await?,
            omits: Vec::new(),
        })
    }

    /// The unpacked layers of files that an image has, bottom first.
    async fn trees_of(&self, files: &DiffIds, intake: &Intake) -> Result<Vec<String>> {
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let bytes = Config::of_step(files);
        let config = config::parse(&bytes, "configuration")?;
        let digest = self.add_built(bytes, None, intake).await?;
        let keys = self.unpacked(&digest, &config, intake).await?.keys;
        Ok(keys
            .iter()
            .map(|key| self.relative(&self.folder(LAYERS).join(key).join(TREE)))
            .collect())
    }

    /// Adds an image whose layers are all here.
    pub async fn add_built(
        &self,
        config: Vec<u8>,
        name: Option<Name>,
        intake: &Intake,
    ) -> Result<Digest> {
        let digest = Digest::of(&config);
        let is_named = name.as_ref().map_or(Ok(true), |name| {
            self.named(name).map(|named| named.as_ref() == Some(&digest))
        })?;
        if is_named && self.has(&digest) {
            return Ok(digest);
        }
        let intake = intake.clone();
        self.with_staging(None, |store, staging| async move {
            let image = Incoming { digest, config, source: Box::new(OneFile(PathBuf::new())) };
            store.add(image, name.as_ref(), &staging, &intake).await
        })
        .await
    }

    /// An image's whole configuration.
    pub fn full_config(&self, digest: &Digest) -> Result<Value> {
        config::parse(&self.config_bytes(digest)?, "configuration")
    }

    /// Removes the record of each step, and what builds have kept in cache mounts.
    pub(super) fn forget_steps(&self) -> Result<()> {
        for folder in [STEPS, CACHES].map(|name| self.folder(name)) {
            self.throw_away(&folder)?;
        }
        Ok(())
    }
}

impl StepWork {
    /// A path in its own folder that nothing has yet.
    pub fn scratch(&self) -> Result<PathBuf> {
        Ok(self.staging.path().join(format!("{:016x}", random()?)))
    }

    /// The image that has the files before the step.
    pub fn image(&self) -> Digest {
        Digest::of(&Config::of_step(&self.files))
    }

    pub fn note_omitted(&mut self, paths: Vec<String>) {
        self.omits.extend(paths);
    }

    /// Writes the sources that `patterns` name in other files to a tar, and gives its path.
    pub async fn select(&mut self, from: &DiffIds, patterns: Vec<String>) -> Result<PathBuf> {
        let tar = self.scratch()?;
        let from = self.store.trees_of(from, &self.intake).await?;
        let report = self.store.select(&self.intake.ids, from, patterns, &tar).await?;
        self.omits.extend(report.omitted);
        Ok(tar)
    }

    /// Adds a tar to the step's own layer.
    pub async fn place(&mut self, tar: &Path, placement: Placement) -> Result<()> {
        let top = self.staging.path().join(TREE);
        let upper = self.store.relative(&top);
        if !top.exists() {
            make_tree(&top, &self.intake.ids)?;
            if !self.is_overlay {
                let from = Layers { trees: self.lower.clone(), keeps_marks: false, only: None };
                let copy = Task::Copy { from, to: upper.clone(), limit: LIMIT };
                self.store.run(&self.intake.ids, copy, None).await?;
            }
        }
        let mut to = RootFs::Plain(upper.clone());
        if self.is_overlay && !self.lower.is_empty() {
            let work = self.scratch()?;
            make_tree(&work, &self.intake.ids)?;
            to = RootFs::Overlay {
                lower: self.lower.clone(),
                upper,
                work: self.store.relative(&work),
            };
        }
        let report = self.store.place(&self.intake.ids, to, tar, placement).await?;
        self.omits.extend(report.omitted);
        Ok(())
    }

    /// A new volume for the step's command, which goes with the step.
    pub fn volume(&self) -> Result<VolumeFolder> {
        VolumeFolder::at(&self.store, self.scratch()?, &self.intake.ids)
    }

    /// The volume that cache mounts with this `id` share. No other step that asks for it goes on until the lock
    /// is dropped.
    pub async fn cache(&self, id: &str) -> Result<(VolumeFolder, Lock)> {
        let key = key_of(&serde_json::json!([id, self.intake.ids]).to_string());
        let folder = self.store.folder(CACHES).join(key);
        make_folder(&folder)?;
        let lock = Lock::on_path(&folder).await?;
        Ok((VolumeFolder::at(&self.store, folder.join("root"), &self.intake.ids)?, lock))
    }

    /// Stores what was [placed](Self::place) as the step `key`.
    pub async fn finish(&self, key: &str) -> Result<StepRecord> {
        self.store_layer(key, self.store.relative(&self.staging.path().join(TREE)), Vec::new())
            .await
    }

    /// Stores what a sandbox has written as the step `key`. `stubs` are the paths that it had mounts at.
    pub async fn finish_from(
        &self,
        key: &str,
        root: &Root,
        stubs: Vec<String>,
    ) -> Result<StepRecord> {
        self.store_layer(key, root.upper().unwrap_or_default(), stubs).await
    }

    async fn store_layer(&self, key: &str, top: String, stubs: Vec<String>) -> Result<StepRecord> {
        let Self { store, intake, .. } = self;
        // Apart from the step's other files, since all of this folder is synced.
        let folder = self.scratch()?;
        make_folder(&folder)?;
        let tar = folder.join("layer");
        let trees = [self.lower.clone(), vec![top]].concat();
        let from = Layers { trees, keeps_marks: self.is_overlay, only: None };
        let task = Task::PackStep { from, stubs, to: store.relative(&tar), limit: LIMIT };
        let report = store.run(&intake.ids, task, None).await?;

        let mut files = self.files.clone();
        if report.amount.entries > 0 {
            let packed = tar.clone();
            let hashed = blocking(move |unwanted| expand(&packed, u64::MAX, unwanted, |_| Ok(())));
            // With no overlay, the new layer has the whole filesystem.
            files.retain(|_| self.is_overlay);
            files.push(hashed.await?.0);
            let config = Config::of_step(&files);
            let image =
                Incoming { digest: Digest::of(&config), config, source: Box::new(OneFile(tar)) };

            store.add(image, None, &folder, intake).await?;
        }
        let omits = [self.omits.clone(), report.omitted].concat();
        let step = StepRecord { version: VERSION, files, created: Timestamp::now(), omits };
        make_folder(&store.folder(STEPS))?;
        write_json(&store.folder(STEPS).join(key_of(key)), &step, Durability::Unsynced)?;
        Ok(step)
    }

    pub async fn remove(self) {
        self.staging.remove().await;
    }
}
