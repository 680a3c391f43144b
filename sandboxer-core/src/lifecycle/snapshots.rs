//! The life of a snapshot in the store: published, listed, deleted, and at last collected.

use std::fs::{self, File};
use std::path::PathBuf;

use sandboxer_guest::error::Context;

use super::Manager;
use crate::backend::{Backend, Snapshots};
use crate::model::unsupported;
use crate::snapshot::{Names, SnapshotRecord, SnapshotStorage, check_label, is_id};
use crate::state::{Folder, remove_tree};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result, SnapKind, Snapshot};

/// The name that a new snapshot is to have.
#[derive(Clone, Default)]
pub(crate) struct Naming {
    pub label: Option<String>,
    pub replace: bool,
}

/// It has an empty file, `TIME.SNAPSHOT_ID`, for each snapshot that a rollback has taken.
fn automatic_notes(folder: &Folder) -> PathBuf {
    folder.changes().join("rollbacks")
}

impl Manager {
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let (names, mut snapshots) = (self.names(), Vec::new());
        for (id, key) in names.all()?.into_iter().filter(|(name, _)| is_id(name)) {
            match names.open(&id, &key).await?.map(|storage| names.snapshot(&storage)).transpose() {
                Ok(snapshot) => snapshots.extend(snapshot),
                Err(error) => tracing::warn!(snapshot = id, "{error}"),
            }
        }
        snapshots.sort_by_key(|snapshot| snapshot.created_at);
        Ok(snapshots)
    }

    #[tracing::instrument(skip_all)]
    pub async fn delete_snapshot(&self, snapshot: impl AsRef<str>) -> Result<()> {
        let names = self.names();
        let storage = names.find_anywhere(snapshot.as_ref()).await?;
        let (key, lock) = (storage.key().to_owned(), names.lock().await?);
        if let Some(archive) = self.archive_for(&storage)? {
            archive.take_names(&storage).await?;
        }
        // Storage that is open is not collected.
        drop(storage);
        names.of(&key)?.iter().try_for_each(|name| names.remove(&lock, name))?;
        names.sync();
        drop(lock);
        self.collect_storage(&key).await
    }

    /// Publishes what a rollback of the sandbox in `folder` replaces.
    pub async fn publish_automatic(
        &self,
        folder: &Folder,
        storage: &SnapshotStorage,
        mut record: SnapshotRecord,
    ) -> Result<Snapshot> {
        record.snapshot.automatic = true;
        let Snapshot { created_at, snapshot_id, .. } = &record.snapshot;
        // First, so that the snapshot cannot outlast its sandbox.
        let note =
            automatic_notes(folder).join(format!("{}.{snapshot_id}", created_at.as_nanosecond()));
        fs::create_dir_all(automatic_notes(folder))
            .and_then(|()| File::create(&note))
            .context(|| format!("cannot write {note:?}"))?;
        self.publish(storage, record, &Naming::default()).await
    }

    /// Deletes those that the rollbacks of a sandbox have taken, but for the latest `kept`.
    pub async fn drop_automatic_snapshots(&self, folder: &Folder, kept: usize) -> Result<()> {
        let notes = fs::read_dir(automatic_notes(folder)).into_iter().flatten().flatten();
        let mut notes: Vec<_> = notes.map(|note| note.path()).collect();
        notes.sort();
        let mut newer = 0;
        for note in notes.iter().rev() {
            let id = note.extension().unwrap_or_default().to_string_lossy();
            if let Some(key) = self.names().key(&id) {
                if newer < kept {
                    // That of a rollback which was killed must not push out one that can be used.
                    let storage = SnapshotStorage::open(self.state(), &key).await?;
                    newer +=
                        usize::from(storage.is_some_and(|storage| storage.must_be_whole().is_ok()));
                    continue;
                }
                self.delete_snapshot(id).await?;
            }
            remove_tree(note)?;
        }
        Ok(())
    }

    pub fn names(&self) -> Names<'_> {
        Names(self.state())
    }

    /// The backend whose own kind this is. A workspace has none.
    pub fn backend_of(&self, snapshot: &Snapshot) -> Result<Option<&dyn Backend>> {
        let kind = snapshot.kind;
        if kind == SnapKind::Custom {
            let backend = self.backend(snapshot.backend.as_deref().unwrap_or_default())?;
            let is_its_kind = backend.snapshots().is_some_and(|archive| archive.kind() == kind);
            let cannot = || unsupported(backend.name(), "hold custom snapshots");
            return is_its_kind.then_some(Some(backend)).ok_or_else(cannot);
        }
        let mut backends = self.backends().iter().map(AsRef::as_ref);
        match backends
            .find(|backend| backend.snapshots().is_some_and(|archive| archive.kind() == kind))
        {
            None if !kind.is_trees() => Err(Error::new(
                ErrorCode::BackendUnavailable,
                format!("this program has no backend for {kind} snapshots"),
            )),
            backend => Ok(backend),
        }
    }

    pub fn archive(&self, snapshot: &Snapshot) -> Result<Option<&dyn Snapshots>> {
        Ok(self.backend_of(snapshot)?.and_then(Backend::snapshots))
    }

    /// A slot with no record, or a damaged one, can still be removed.
    fn archive_for(&self, storage: &SnapshotStorage) -> Result<Option<&dyn Snapshots>> {
        match storage.read() {
            Err(error)
                if matches!(error.code(), ErrorCode::FileNotFound | ErrorCode::StateCorrupt) =>
            {
                Ok(None)
            }
            record => self.archive(&record?.snapshot),
        }
    }

    /// Fails unless the snapshot in `slot` may have this name.
    pub async fn check_naming(
        &self,
        storage: &SnapshotStorage,
        snapshot: &Snapshot,
        naming: &Naming,
    ) -> Result<()> {
        let Some(label) = &naming.label else { return Ok(()) };
        check_label(label)?;
        let taken = |by: &str| {
            let error = Error::new(
                ErrorCode::AlreadyExists,
                format!("the label {label:?} is taken by {by}"),
            );
            Err(error.with_hint("choose another, or move it with `replace` (`--replace`)"))
        };
        let names = self.names();
        match self.archive(snapshot)? {
            _ if naming.replace => Ok(()),
            _ if names.label_in(label, snapshot.project.as_deref()).await?.is_some() => {
                taken("another snapshot")
            }
            // An engine has one set of tags for all projects. The image is then tagged with its id.
            _ if !names.label_anywhere(label)?.is_empty() => Ok(()),
            Some(archive) if archive.holder(storage, label).await?.is_some() => {
                taken(&format!("an image in {}", snapshot.kind))
            }
            _ => Ok(()),
        }
    }

    /// Makes a filled slot a snapshot. To survive a loss of power, it must have been synced.
    pub async fn publish(
        &self,
        storage: &SnapshotStorage,
        mut record: SnapshotRecord,
        naming: &Naming,
    ) -> Result<Snapshot> {
        record.snapshot.label = naming.label.clone();
        // What a rollback has moved was never synced, and neither is its record.
        storage.write(&record, !record.snapshot.automatic)?;
        let (names, snapshot) = (self.names(), record.snapshot);
        let (id, lock) = (&snapshot.snapshot_id, names.lock().await?);
        self.check_id(id)?;
        self.check_naming(storage, &snapshot, naming).await?;

        let project = snapshot.project.as_deref();
        let (mut old_link, mut displaced, mut tag) = (None, None, id);
        if let Some(label) = &naming.label {
            old_link = names.label_in(label, project).await?;
            if let Some((link, key)) =
                old_link.as_ref().and_then(|link| Some((link, names.key(link)?)))
            {
                displaced = names.open(link, &key).await?;
            }
            if names.label_anywhere(label)?.iter().all(|link| Some(link) == old_link.as_ref()) {
                tag = label;
            }
        }
        let displaced =
            displaced.and_then(|storage| Some((storage.read().ok()?.snapshot, storage)));
        if let Some((old, storage)) = &displaced
            && let Some(archive) = self.archive(old)?
        {
            archive.take_names(storage).await?;
            archive.give_name(storage, &old.snapshot_id).await?;
        }
        if let Some(archive) = self.archive(&snapshot)? {
            archive.give_name(storage, tag).await?;
        }
        names.set(&lock, id, storage)?;
        if let Some(link) = naming.label.as_ref().map(|label| Names::of_label(label, project)) {
            if let Err(error) = names.set(&lock, &link, storage) {
                return names.remove(&lock, id).and(Err(error));
            }
            if let Some(old_link) = old_link.filter(|old| *old != link) {
                names.remove(&lock, &old_link)?;
            }
        }
        names.sync();
        Ok(snapshot)
    }

    pub fn check_id(&self, id: &str) -> Result<()> {
        match self.names().key(id) {
            Some(_) => Err(Error::new(
                ErrorCode::AlreadyExists,
                format!("the snapshot {id} is here already"),
            )),
            None => Ok(()),
        }
    }

    /// Gives `work` a new slot, which is removed afterwards unless it has a name or a user by then.
    /// If the future is dropped, that is left to `gc`.
    pub async fn with_new_storage<T, F>(&self, work: impl FnOnce(SnapshotStorage) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let storage = SnapshotStorage::new(self.state()).await?;
        let key = storage.key().to_owned();
        let done = work(storage).await;
        self.let_go_of(&key).await;
        done
    }

    /// Removes a slot if it is garbage now. If that fails, `gc` tries again.
    pub async fn let_go_of(&self, key: &str) {
        if let Err(error) = self.collect_storage(key).await {
            tracing::warn!(storage = key, %error, "cannot remove what a snapshot left");
        }
    }

    pub async fn collect_storage(&self, key: &str) -> Result<()> {
        let (state, names) = (self.state(), self.names());
        let is_needed = || -> Result<bool> {
            Ok(SnapshotStorage::has_users(state, key)
                || names.of(key)?.iter().any(|name| is_id(name)))
        };
        // The first look spares the readers of a snapshot a wait.
        if is_needed()? {
            return Ok(());
        }
        let Some(storage) = SnapshotStorage::open_alone(state, key) else { return Ok(()) };
        if is_needed()? {
            return Ok(());
        }
        if let Some(archive) = self.archive_for(&storage)? {
            archive.discard(&storage).await?;
        }
        if !names.of(key)?.is_empty() {
            let lock = names.lock().await?;
            names.of(key)?.iter().try_for_each(|name| names.remove(&lock, name))?;
        }
        blocking(move |_| remove_tree(&storage.path())).await
    }
}
