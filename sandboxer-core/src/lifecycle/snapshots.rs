//! The life of a snapshot in the store: published, listed, deleted, and at last collected.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandboxer_guest::error::Context;

use super::Manager;
use crate::backend::{Backend, Snapshots};
use crate::model::unsupported;
use crate::snapshot::{Names, SnapshotRecord, SnapshotStorage, check_label, is_id};
use crate::state::{Durability, Folder, remove_tree};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result, SnapKind, Snapshot};

/// In a sandbox's folder, followed by a key: an empty file for each storage that is being filled from it.
const FILLING: &str = "record.filling.";

/// How often garbage that is still locked is looked at again.
const COLLECT_INTERVAL: Duration = Duration::from_millis(100);

/// The name that a new snapshot is to have.
#[derive(Clone, Default)]
pub(crate) struct Naming {
    pub label: Option<String>,
    pub replace: bool,
}

/// The folder that has an empty file, `TIME.SNAPSHOT_ID`, for each snapshot that a rollback has taken.
fn automatic_notes(folder: &Folder) -> PathBuf {
    folder.changes().join("rollbacks")
}

/// The folder that has an empty file, named by its id, for each snapshot that is to go with the sandbox.
fn temporary_notes(folder: &Folder) -> PathBuf {
    folder.changes().join("temporary")
}

/// Whether a snapshot goes when the sandbox in `folder` does, and so saves none of its work.
pub(crate) fn goes_with(folder: &Folder, snapshot: &Snapshot) -> bool {
    snapshot.automatic || temporary_notes(folder).join(&snapshot.snapshot_id).exists()
}

/// Makes a snapshot that is about to be published go with the sandbox in `folder`.
pub(crate) fn note_temporary(folder: &Folder, snapshot: &Snapshot) -> Result<()> {
    write_note(&temporary_notes(folder), &snapshot.snapshot_id)
}

fn write_note(notes: &Path, name: &str) -> Result<()> {
    let written = fs::create_dir_all(notes).and_then(|()| File::create(notes.join(name)));
    Ok(written.map(drop).context(|| format!("cannot write in {notes:?}"))?)
}

impl Manager {
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        let names = self.names();
        let mut snapshots = Vec::new();
        for (id, key) in names.ids()? {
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
        let key = storage.key().to_owned();
        let lock = names.lock().await?;
        if let Some(store) = self.store_holding(&storage)? {
            store.take_names(&storage).await?;
        }
        // Storage that is open is not collected.
        drop(storage);
        names.of(&key)?.iter().try_for_each(|name| names.remove(&lock, name))?;
        names.sync();
        drop(lock);
        self.collect_storage(&key).await.map(drop)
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
        // The note comes first, so that the snapshot cannot outlast its sandbox.
        let note = format!("{}.{snapshot_id}", created_at.as_nanosecond());
        write_note(&automatic_notes(folder), &note)?;
        self.publish(storage, record, &Naming::default()).await
    }

    /// Deletes the snapshots that the rollbacks of a sandbox have taken, but for the latest `kept`.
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

    /// Deletes the snapshots that were taken to go with a sandbox.
    pub async fn drop_temporary_snapshots(&self, folder: &Folder) -> Result<()> {
        for note in fs::read_dir(temporary_notes(folder)).into_iter().flatten().flatten() {
            let id = note.file_name().to_string_lossy().into_owned();
            if self.names().key(&id).is_some() {
                self.delete_snapshot(id).await?;
            }
        }
        Ok(())
    }

    pub fn names(&self) -> Names<'_> {
        Names(self.state())
    }

    /// The backend that holds a snapshot of its own kind. Frozen trees have none.
    pub fn backend_of(&self, snapshot: &Snapshot) -> Result<Option<&dyn Backend>> {
        let kind = snapshot.kind;
        if kind == SnapKind::Custom || snapshot.backend.is_some() {
            let backend = self.backend(snapshot.backend.as_deref().unwrap_or_default())?;
            let backend = backend.with_image().unwrap_or(backend);
            let is_its_kind = backend.snapshots().is_some_and(|store| store.kind() == kind);
            let cannot = || unsupported(backend.name(), &format!("hold {kind} snapshots"));
            return is_its_kind.then_some(Some(backend)).ok_or_else(cannot);
        }
        let mut backends = self.backends().iter().map(AsRef::as_ref);
        match backends.find(|backend| backend.snapshots().is_some_and(|store| store.kind() == kind))
        {
            None if !snapshot.is_trees() => Err(Error::new(
                ErrorCode::BackendUnavailable,
                format!("this program has no backend for {kind} snapshots"),
            )),
            backend => Ok(backend),
        }
    }

    /// The part of that backend which stores snapshots.
    pub fn store_of(&self, snapshot: &Snapshot) -> Result<Option<&dyn Snapshots>> {
        Ok(self.backend_of(snapshot)?.and_then(Backend::snapshots))
    }

    /// A missing or damaged record gives `None`, so that such a storage can still be removed.
    fn store_holding(&self, storage: &SnapshotStorage) -> Result<Option<&dyn Snapshots>> {
        match storage.read() {
            Err(error)
                if matches!(error.code(), ErrorCode::FileNotFound | ErrorCode::StateCorrupt) =>
            {
                Ok(None)
            }
            record => self.store_of(&record?.snapshot),
        }
    }

    /// Fails unless the snapshot in `storage` may have this name.
    pub async fn check_naming(
        &self,
        storage: &SnapshotStorage,
        snapshot: &Snapshot,
        naming: &Naming,
    ) -> Result<()> {
        let Some(label) = &naming.label else { return Ok(()) };
        check_label(label)?;
        let taken = |by: &str| {
            let message = format!("the label {label:?} is taken by {by}");
            let error = Error::new(ErrorCode::AlreadyExists, message);
            Err(error.with_hint("choose another, or move it with `replace` (`--replace`)"))
        };
        let names = self.names();
        match self.store_of(snapshot)? {
            _ if naming.replace => Ok(()),
            _ if names.label_in(label, snapshot.project.as_deref()).await?.is_some() => {
                taken("another snapshot")
            }
            // An engine has one set of tags for all projects. The image is then tagged with its id.
            _ if !names.label_anywhere(label)?.is_empty() => Ok(()),
            Some(store) if store.holder(storage, label).await?.is_some() => {
                taken(&format!("an image in {}", snapshot.kind))
            }
            _ => Ok(()),
        }
    }

    /// Makes a filled storage a snapshot. To survive a loss of power, it must have been synced.
    pub async fn publish(
        &self,
        storage: &SnapshotStorage,
        mut record: SnapshotRecord,
        naming: &Naming,
    ) -> Result<Snapshot> {
        record.snapshot.label = naming.label.clone();
        // What a rollback has moved was never synced, and neither is its record.
        let is_moved = record.snapshot.automatic;
        storage.write(&record, if is_moved { Durability::Unsynced } else { Durability::Synced })?;
        let snapshot = record.snapshot;
        let id = &snapshot.snapshot_id;
        let names = self.names();
        let lock = names.lock().await?;
        self.check_id(id)?;
        self.check_naming(storage, &snapshot, naming).await?;

        let project = snapshot.project.as_deref();
        let mut old_link = None;
        let mut displaced = None;
        let mut tag = id;
        if let Some(label) = &naming.label {
            old_link = names.label_in(label, project).await?;
            if let Some(link) = &old_link
                && let Some(key) = names.key(link)
            {
                displaced = names.open(link, &key).await?;
            }
            if names.label_anywhere(label)?.iter().all(|link| Some(link) == old_link.as_ref()) {
                tag = label;
            }
        }
        if let Some(storage) = &displaced
            && let Ok(SnapshotRecord { snapshot: old, .. }) = storage.read()
            && let Some(store) = self.store_of(&old)?
        {
            store.take_names(storage).await?;
            store.give_name(storage, &old.snapshot_id).await?;
        }
        if let Some(store) = self.store_of(&snapshot)? {
            store.give_name(storage, tag).await?;
        }
        names.set(&lock, id, storage)?;
        if let Some(link) = naming.label.as_ref().map(|label| Names::of_label(label, project)) {
            if let Err(error) = names.set(&lock, &link, storage) {
                names.remove(&lock, id)?;
                return Err(error);
            }
            if let Some(old_link) = old_link.filter(|old| *old != link) {
                names.remove(&lock, &old_link)?;
            }
        }
        names.sync();
        Ok(snapshot)
    }

    pub fn check_id(&self, id: &str) -> Result<()> {
        if self.names().key(id).is_none() {
            return Ok(());
        }
        Err(Error::new(ErrorCode::AlreadyExists, format!("the snapshot {id} is here already")))
    }

    /// Gives `work` a new storage, which is removed afterwards unless it has a name or a user by then.
    /// If the future is dropped, that happens in the background. If the process dies, it is left to `gc`,
    /// or to the destroy of `source`, the sandbox that the storage is filled from.
    pub async fn with_new_storage<T, F>(
        &self,
        source: Option<&Folder>,
        work: impl FnOnce(SnapshotStorage) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let storage = SnapshotStorage::new(self.state()).await?;
        let key = storage.key().to_owned();
        let note = source.map(|folder| folder.path().join(format!("{FILLING}{key}")));
        // `gc` needs no note, so a failure to write one stops nothing.
        let note = note.filter(|note| File::create(note).is_ok());
        let mut cleanup = Cleanup(Some(Garbage { manager: self.clone(), key, note }));
        let done = work(storage).await;
        cleanup.run().await;
        done
    }

    /// Removes the storages that were being filled from a sandbox, and never became snapshots.
    pub async fn drop_unfinished_snapshots(&self, folder: &Folder) -> Result<()> {
        for entry in fs::read_dir(folder.path()).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if let Some(key) = name.to_str().and_then(|name| name.strip_prefix(FILLING)) {
                self.release_storage(key).await;
                remove_tree(&entry.path())?;
            }
        }
        Ok(())
    }

    /// Removes a storage if it is garbage: now, or in the background once it is no longer locked.
    pub async fn release_storage(&self, key: &str) {
        Cleanup(Some(Garbage { manager: self.clone(), key: key.into(), note: None })).run().await;
    }

    /// Removes a storage if it is garbage and not locked. A failure is logged, and `gc` tries again.
    pub async fn try_collect_storage(&self, key: &str) -> Collected {
        self.collect_storage(key).await.unwrap_or_else(|error| {
            tracing::warn!(storage = key, %error, "cannot remove what a snapshot left");
            Collected::Done
        })
    }

    async fn collect_storage(&self, key: &str) -> Result<Collected> {
        let (state, names) = (self.state(), self.names());
        let is_needed = || -> Result<bool> {
            Ok(SnapshotStorage::has_users(state, key)
                || names.of(key)?.iter().any(|name| is_id(name)))
        };
        // The first look spares the readers of a snapshot a wait.
        if is_needed()? || !state.storage_path(key).exists() {
            return Ok(Collected::Done);
        }
        let Some(storage) = SnapshotStorage::open_alone(state, key) else {
            return Ok(Collected::StillLocked);
        };
        if is_needed()? {
            return Ok(Collected::Done);
        }
        if let Some(store) = self.store_holding(&storage)? {
            store.discard(&storage).await?;
        }
        if !names.of(key)?.is_empty() {
            let lock = names.lock().await?;
            names.of(key)?.iter().try_for_each(|name| names.remove(&lock, name))?;
        }
        blocking(move |_| remove_tree(&storage.path())).await?;
        Ok(Collected::Done)
    }
}

/// How an attempt to remove a storage ended.
#[derive(PartialEq, Eq)]
pub(crate) enum Collected {
    /// There is nothing more to try.
    Done,
    /// It is garbage, but a thread or an engine's command that outlived its call still writes in it.
    StillLocked,
}

/// A storage that is to be removed unless it is needed, and the note of it in a sandbox's folder.
struct Garbage {
    manager: Manager,
    key: String,
    note: Option<PathBuf>,
}

impl Garbage {
    async fn try_collect(&self) -> Collected {
        let collected = self.manager.try_collect_storage(&self.key).await;
        if let (Collected::Done, Some(note)) = (&collected, &self.note) {
            let _ = fs::remove_file(note);
        }
        collected
    }
}

/// Collects its garbage in the background when it is dropped, unless [`run`](Self::run) has done so.
struct Cleanup(Option<Garbage>);

impl Cleanup {
    async fn run(&mut self) {
        if let Some(garbage) = &self.0
            && garbage.try_collect().await == Collected::Done
        {
            self.0 = None;
        }
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        if let (Some(garbage), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        {
            runtime.spawn(async move {
                while garbage.try_collect().await == Collected::StillLocked {
                    tokio::time::sleep(COLLECT_INTERVAL).await;
                }
            });
        }
    }
}
