//! The links from ids, labels and fingerprints to snapshots' storages.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;

use super::{Snapshot, SnapshotRecord, SnapshotStorage, is_id, is_name};
use crate::state::{Lock, SNAPSHOTS, StateDir, remove_tree, sync};
use crate::{Error, ErrorCode, Result};

pub(crate) struct Names<'a>(pub &'a StateDir);

impl Names<'_> {
    fn folder(&self) -> PathBuf {
        self.0.path().join(SNAPSHOTS).join("names")
    }

    /// The right to change names.
    pub async fn lock(&self) -> Result<Lock> {
        self.0.make(SNAPSHOTS)?;
        let folder = self.folder();
        fs::create_dir_all(&folder).context(|| format!("cannot make {folder:?}"))?;
        Lock::on_path(&folder).await
    }

    /// The key of the storage that `name` leads to.
    pub fn key(&self, name: &str) -> Option<String> {
        key_at(&self.folder().join(name))
    }

    /// The name of the link for a label. One from format 1 has no project.
    pub fn of_label(label: &str, project: Option<&str>) -> String {
        match project {
            Some(project) => {
                format!("{label}@{}", &blake3::hash(project.as_bytes()).to_hex()[..32])
            }
            None => label.into(),
        }
    }

    /// The link that `label` means in `project`, if there is one.
    pub async fn label_in(&self, label: &str, project: Option<&str>) -> Result<Option<String>> {
        let own = Self::of_label(label, project);
        if self.key(&own).is_some() {
            return Ok(Some(own));
        }
        let Some(key) = self.key(label) else { return Ok(None) };
        let Some(storage) = self.open(label, &key).await? else { return Ok(None) };
        // Such a label is anyone's, unless the record of its sandbox still says whose it was.
        let sandbox = storage.read().and_then(|it| self.0.folder(it.snapshot.sandbox_id).read());
        let is_anothers =
            sandbox.is_ok_and(|it| project.is_some_and(|ours| ours != it.identity.project));
        Ok((!is_anothers).then(|| label.into()))
    }

    /// The links for `label`, in every project.
    pub fn label_anywhere(&self, label: &str) -> Result<Vec<String>> {
        let mut names = self.list()?;
        names.retain(|name| name.split('@').next() == Some(label));
        Ok(names)
    }

    /// The storage of an id, or of a label of `project`.
    pub async fn find(&self, name: &str, project: &str) -> Result<SnapshotStorage> {
        let link = match name {
            _ if is_id(name) => Some(name.into()),
            _ if is_name(name) => self.label_in(name, Some(project)).await?,
            _ => None,
        };
        let storage = self.follow(name, link).await.map_err(|error| match error.code() {
            ErrorCode::SnapshotNotFound if !is_id(name) => {
                error.reword(ErrorCode::SnapshotNotFound, |_| {
                    format!(
                        "the project {project:?} has no snapshot {name:?} in {:?}",
                        self.0.path()
                    )
                })
            }
            _ => error,
        })?;
        storage.must_be_whole()?;
        Ok(storage)
    }

    /// For the operator: the storage of an id, or of a label that only one project has.
    pub async fn find_anywhere(&self, name: &str) -> Result<SnapshotStorage> {
        let mut links = match name {
            _ if is_id(name) => vec![name.into()],
            _ if is_name(name) => self.label_anywhere(name)?,
            _ => Vec::new(),
        };
        if links.len() > 1 {
            return Err(Error::invalid(format!(
                "{} projects have a snapshot {name:?}",
                links.len()
            ))
            .with_hint("name it by its id, which `sandboxer snapshots list` shows"));
        }
        self.follow(name, links.pop()).await
    }

    /// Opens the storage that `link` leads to. An error quotes `name`, which is what the caller gave.
    async fn follow(&self, name: &str, link: Option<String>) -> Result<SnapshotStorage> {
        let found = match link.and_then(|link| Some((self.key(&link)?, link))) {
            Some((key, link)) => self.open(&link, &key).await?,
            None => None,
        };
        found.ok_or_else(|| {
            let message = format!("there is no snapshot {name:?} in {:?}", self.0.path());
            Error::new(ErrorCode::SnapshotNotFound, message)
                .with_hint("`sandboxer snapshots list` shows those that exist")
        })
    }

    /// Opens `key` if `name` still leads to it. Names are removed first, so the storage is then intact.
    pub async fn open(&self, name: &str, key: &str) -> Result<Option<SnapshotStorage>> {
        Ok(SnapshotStorage::open(self.0, key)
            .await?
            .filter(|_| self.key(name).as_deref() == Some(key)))
    }

    /// The snapshot in `storage`, with the label that it has now.
    pub fn snapshot(&self, storage: &SnapshotStorage) -> Result<Snapshot> {
        let mut snapshot = storage.read()?.snapshot;
        let project = snapshot.project.as_deref();
        let key_of = |label: &str| self.key(&Self::of_label(label, project));
        snapshot.label.take_if(|label| key_of(label).as_deref() != Some(storage.key()));
        Ok(snapshot)
    }

    fn list(&self) -> Result<Vec<String>> {
        let folder = self.folder();
        let read = || -> io::Result<_> {
            let mut names = Vec::new();
            for entry in fs::read_dir(&folder)? {
                names.extend(entry?.file_name().into_string());
            }
            Ok(names)
        };
        match read() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            names => Ok(names.context(|| format!("cannot read {folder:?}"))?),
        }
    }

    /// Every snapshot's id, and the key that it leads to.
    pub fn ids(&self) -> Result<Vec<(String, String)>> {
        let ids = self.list()?.into_iter().filter(|name| is_id(name));
        Ok(ids.filter_map(|id| self.key(&id).map(|key| (id, key))).collect())
    }

    /// The names of one storage, its id last.
    pub fn of(&self, key: &str) -> Result<Vec<String>> {
        // A snapshot can have no names but those in its record. Without one, every link is read.
        let mut names = match SnapshotRecord::read(&self.0.storage_path(key)) {
            Ok(SnapshotRecord {
                snapshot: Snapshot { snapshot_id, label, project, .. }, ..
            }) => {
                let link = label.map(|label| Self::of_label(&label, project.as_deref()));
                link.into_iter().chain([snapshot_id]).collect()
            }
            Err(_) => self.list()?,
        };
        names.retain(|name| self.key(name).as_deref() == Some(key));
        names.sort_by_key(|name| is_id(name));
        Ok(names)
    }

    /// Makes or moves a name, in one step.
    pub fn set(&self, _lock: &Lock, name: &str, storage: &SnapshotStorage) -> Result<()> {
        let path = self.folder().join(name);
        let target = Path::new("..").join(storage.key());
        let set = match symlink(&target, &path) {
            // Only a rename replaces a link.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let next = self.temporary_link();
                let _ = fs::remove_file(&next);
                symlink(&target, &next).and_then(|()| fs::rename(&next, &path))
            }
            made => made,
        };
        Ok(set.context(|| format!("cannot write {path:?}"))?)
    }

    fn temporary_link(&self) -> PathBuf {
        self.folder().with_extension("new")
    }

    /// Removes what a caller left that was killed while it moved a name.
    pub async fn remove_temporary_link(&self) -> Result<()> {
        if !self.temporary_link().is_symlink() {
            return Ok(());
        }
        let _lock = self.lock().await?;
        remove_tree(&self.temporary_link())
    }

    pub fn remove(&self, _lock: &Lock, name: &str) -> Result<()> {
        remove_tree(&self.folder().join(name))
    }

    /// Makes the changes so far survive a loss of power.
    pub fn sync(&self) {
        let _ = sync(&self.folder());
    }
}

fn key_at(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_str()?.into())
}
