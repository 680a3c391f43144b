//! One folder of the store, and who still needs it.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sandboxer_guest::error::Context;
use serde::{Deserialize, Serialize};

use super::Snapshot;
use crate::changes::synced_path;
use crate::profile::SavedProfile;
use crate::state::{
    self, Ancestor, Base, Durability, Folder, ImageCommand, Lock, SNAPSHOTS, StateDir,
    parse_versioned,
};
use crate::task::{Cancel, blocking_until};
use crate::{Error, ErrorCode, Result};

/// Version 1 lacks only fields that have a default.
const VERSION: u32 = 2;
const RECORD: &str = "record.json";
const USERS: &str = "users";

/// What is stored of a snapshot besides its files. A storage that holds a frozen repo has no record.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SnapshotRecord {
    version: u32,
    /// Its label is the one that it was given, and may since have gone to another.
    pub snapshot: Snapshot,
    #[serde(rename = "heritage")]
    pub profile: SavedProfile,
    /// The repo that its sandbox was created on.
    pub source: Option<PathBuf>,
    /// Its sandbox, and then the ancestors of that. One that was imported vouches for none.
    #[serde(default)]
    pub lineage: Vec<Ancestor>,
    /// The base of its sandbox. `Captured` is [`SnapshotStorage::first_baseline`]. Without one, the snapshot is the base.
    #[serde(default)]
    pub base: Option<Base>,
    /// As in the record of its sandbox.
    #[serde(default)]
    pub base_is_snapshot: bool,
    /// Likewise. An engine's image of the sandbox has another command.
    #[serde(default)]
    pub image_command: Option<ImageCommand>,
}

impl SnapshotRecord {
    pub fn new(snapshot: Snapshot, profile: SavedProfile, source: Option<PathBuf>) -> Self {
        Self {
            version: VERSION,
            snapshot,
            profile,
            source,
            lineage: Vec::new(),
            base: None,
            base_is_snapshot: false,
            image_command: None,
        }
    }

    /// The record of the storage in `folder`.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(RECORD);
        let bytes = fs::read(&path).context(|| format!("cannot read {path:?}"))?;
        let mut record: Self =
            parse_versioned(&bytes, VERSION, format_args!("the snapshot's record {path:?}"))?;
        if record.version == 1 {
            record.profile.upgrade();
        }
        Ok(record)
    }
}

/// One snapshot's folder in the state directory. It is not removed while a clone of this lives.
#[derive(Clone)]
pub struct SnapshotStorage {
    state: StateDir,
    key: String,
    _lock: Arc<Lock>,
}

/// Gives a base another name, with what syncs have changed of it.
pub(crate) fn share_base(from: &Path, to: &Path) -> Result<()> {
    share(from, to)?;
    match share(&synced_path(from), &synced_path(to)) {
        Err(error) if error.code() == ErrorCode::FileNotFound => Ok(()),
        shared => shared,
    }
}

/// Makes `to` a hard link to `from`, or else a copy.
fn share(from: &Path, to: &Path) -> Result<()> {
    // A file can have only so many names, and some filesystems give it one.
    let shared = fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop));
    Ok(shared.context(|| format!("cannot keep the diff's base {from:?}"))?)
}

impl StateDir {
    pub(crate) fn storage_path(&self, key: &str) -> PathBuf {
        self.path().join(SNAPSHOTS).join(key)
    }

    pub(crate) fn storage_keys(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path().join(SNAPSHOTS)).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|key| crate::model::is_random(key))
            .collect()
    }
}

impl SnapshotStorage {
    pub(crate) async fn new(state: &StateDir) -> Result<Self> {
        state.make(SNAPSHOTS)?;
        loop {
            let key = format!("{:016x}", crate::model::random()?);
            let path = state.storage_path(&key);
            DirBuilder::new()
                .mode(0o700)
                .create(&path)
                .context(|| format!("cannot make {path:?}"))?;
            // Until it is locked, it is garbage.
            if let Some(storage) = Self::open(state, &key).await? {
                return Ok(storage);
            }
        }
    }

    /// Takes a shared lock on a storage. `None` if it is gone.
    pub(crate) async fn open(state: &StateDir, key: &str) -> Result<Option<Self>> {
        let path = state.storage_path(key);
        let failed = |error| Error::os(format_args!("cannot lock {path:?}"), error);
        let folder = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            folder => folder.map_err(failed)?,
        };
        let lock = Lock::wait_for(|| folder.try_clone().and_then(Lock::try_shared).map_err(failed))
            .await?;
        Ok(Self::locked(state, key, lock))
    }

    /// Takes an exclusive lock on a storage. `None` if it is gone, or anyone else has it open.
    pub(crate) fn open_alone(state: &StateDir, key: &str) -> Option<Self> {
        Self::locked(state, key, Lock::try_on(File::open(state.storage_path(key)).ok()?).ok()??)
    }

    fn locked(state: &StateDir, key: &str, lock: Lock) -> Option<Self> {
        (!lock.is_unlinked()).then(|| Self {
            state: state.clone(),
            key: key.into(),
            _lock: Arc::new(lock),
        })
    }

    /// The state directory that it belongs to.
    pub fn state_dir(&self) -> &StateDir {
        &self.state
    }

    /// 16 hexadecimal digits. Name by these what you make for it.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// A private folder on this host, which lasts until the snapshot has been discarded. The names `tree`,
    /// `baseline` and `users`, and those that start with `record.`, are taken.
    pub fn path(&self) -> PathBuf {
        self.state.storage_path(&self.key)
    }

    pub(crate) fn tree(&self) -> PathBuf {
        Self::tree_of(&self.state, &self.key)
    }

    pub(crate) fn tree_of(state: &StateDir, key: &str) -> PathBuf {
        state.storage_path(key).join("tree")
    }

    pub(crate) fn baseline(&self) -> PathBuf {
        self.path().join("baseline")
    }

    pub(crate) fn first_baseline(&self) -> PathBuf {
        self.path().join("record.base")
    }

    /// Takes the base at `from`, which is never written again.
    pub(crate) fn keep_first_baseline(&self, from: &Path) -> Result<()> {
        share_base(from, &self.first_baseline())
    }

    pub(crate) fn share_first_baseline(&self, to: &Path) -> Result<()> {
        share_base(&self.first_baseline(), to)
    }

    /// While this file exists, a rollback has not moved in all that it replaced.
    pub(crate) fn unfinished(&self) -> PathBuf {
        self.path().join("record.unfinished")
    }

    pub(crate) fn must_be_whole(&self) -> Result<()> {
        if !self.unfinished().exists() {
            return Ok(());
        }
        let message = "the snapshot is not whole: the rollback that took it has not finished";
        Err(Error::new(ErrorCode::StateCorrupt, message)
            .with_hint(format!("the files that it has are in {:?}", self.path())))
    }

    pub(crate) fn read(&self) -> Result<SnapshotRecord> {
        SnapshotRecord::read(&self.path())
    }

    pub(crate) fn write(&self, record: &SnapshotRecord, durability: Durability) -> Result<()> {
        let path = self.path().join(RECORD);
        let json = serde_json::json!(record).to_string();
        let written = state::replace_file(&path, json.as_bytes(), durability);
        Ok(written.context(|| format!("cannot write {path:?}"))?)
    }

    /// Returns once all its files would survive a loss of power.
    pub(crate) async fn sync(&self, cancel: &Cancel) -> Result<()> {
        let path = self.path();
        let synced = blocking_until(cancel, move |unwanted| {
            let action = || format!("cannot write {path:?}");
            state::sync_tree(&path, unwanted).context(action)?;
            Ok(path.parent().map_or(Ok(()), state::sync).context(action)?)
        });
        synced.await?;
        cancel.check()
    }

    /// Keeps the storage for as long as the sandbox `user` has its folder of changes.
    pub(crate) fn add_user(&self, user: &Folder) -> Result<()> {
        let users = self.path().join(USERS);
        let added = fs::create_dir_all(user.changes())
            .and_then(|()| fs::create_dir_all(&users))
            .and_then(|()| File::create(users.join(user.id().as_str())));
        Ok(added.map(drop).context(|| format!("cannot write {users:?}"))?)
    }

    pub(crate) fn remove_user(state: &StateDir, key: &str, user: &Folder) {
        let _ = fs::remove_file(state.storage_path(key).join(USERS).join(user.id().as_str()));
    }

    /// Whether a sandbox still rests on the storage. In doubt, one does.
    pub(crate) fn has_users(state: &StateDir, key: &str) -> bool {
        let is_live = |entry: io::Result<fs::DirEntry>| {
            let id = entry.ok()?.file_name().to_str()?.parse().ok()?;
            state.folder(id).changes().try_exists().ok()
        };
        match fs::read_dir(state.storage_path(key).join(USERS)) {
            Ok(mut entries) => entries.any(|entry| is_live(entry).unwrap_or(true)),
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }
}
