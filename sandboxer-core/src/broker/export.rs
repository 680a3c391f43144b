//! Moving a snapshot between machines, as one file.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::{MAX_OMITTED, Pack};

use super::Broker;
use crate::apply::refuse_sandbox_links;
use crate::changes::Baseline;
use crate::image::ImageScreen;
use crate::lifecycle::{Manager, Naming};
use crate::model::Listener;
use crate::snapshot::{
    self, Header, Opened, Output, Part, SnapshotRecord, SnapshotStorage, Thawed,
};
use crate::state::{Base, Durability, remove_tree};
use crate::task::{Abandoned, Cancel, blocking, blocking_until, settle};
use crate::workspace::Selection;
use crate::{Error, ErrorCode, Progress, Result, SnapKind, Snapshot};

/// An export, from [`Broker::export_snapshot`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Export<'a> {
    manager: &'a Manager,
    snapshot: String,
    path: PathBuf,
    with_secrets: bool,
    listener: Listener,
}

/// An import, from [`Broker::import_snapshot`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Import<'a> {
    manager: &'a Manager,
    path: PathBuf,
    naming: Naming,
    project: Option<String>,
    max_bytes: u64,
    listener: Listener,
}

impl Broker {
    /// Writes a snapshot to a file, which appears whole or not at all and replaces any that is there.
    /// Credentials are left out, and the result's [`withheld`](Snapshot::withheld) names them.
    pub fn export_snapshot(&self, snapshot: impl AsRef<str>, path: impl AsRef<Path>) -> Export<'_> {
        Export {
            manager: &self.manager,
            snapshot: snapshot.as_ref().into(),
            path: path.as_ref().into(),
            with_secrets: false,
            listener: Listener::default(),
        }
    }

    /// Adds the snapshot in a file, under the id and the label that it had. It runs nothing, and a
    /// file that is refused changes nothing.
    pub fn import_snapshot(&self, path: impl AsRef<Path>) -> Import<'_> {
        Import {
            manager: &self.manager,
            path: path.as_ref().into(),
            naming: Naming::default(),
            project: None,
            max_bytes: snapshot::MAX_BYTES,
            listener: Listener::default(),
        }
    }
}

impl Export<'_> {
    /// Also exports files of credentials, the secrets in git's config, and all variables of the profile.
    pub fn with_secrets(self, with_secrets: bool) -> Self {
        Self { with_secrets, ..self }
    }

    /// Reports the work as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    #[tracing::instrument(name = "export", skip_all)]
    async fn send(self) -> Result<Snapshot> {
        let Self { manager, snapshot, path, with_secrets, listener } = self;
        let manager = manager.clone();
        let path = std::path::absolute(&path).context(|| format!("cannot write {path:?}"))?;
        refuse_sandbox_links(&path)?;
        settle(Abandoned::default(), |cancel| async move {
            let storage = cancel.or(manager.names().find_anywhere(&snapshot)).await?;
            storage.must_be_whole()?;
            let snapshot = manager.names().snapshot(&storage)?;
            let store = manager.store_of(&snapshot)?;
            let export = |scratch: SnapshotStorage| async move {
                if let Some(store) = store {
                    listener.tell(Progress::Engine { step: "saving the image" });
                    cancel.or(store.export(&storage, &scratch.tree())).await?;
                }
                let writer = Writer { storage, scratch, with_secrets, listener };
                blocking_until(&cancel, move |unwanted| writer.write(snapshot, &path, unwanted))
                    .await
            };
            manager.with_new_storage(None, export).await
        })
        .await
    }
}

/// The part of an export that may block.
struct Writer {
    storage: SnapshotStorage,
    /// For temporary files. Its tree is the image, if the snapshot is one.
    scratch: SnapshotStorage,
    with_secrets: bool,
    listener: Listener,
}

impl Writer {
    fn write(
        &self,
        mut snapshot: Snapshot,
        path: &Path,
        unwanted: &AtomicBool,
    ) -> Result<Snapshot> {
        let Self { storage, scratch, listener, .. } = self;
        let SnapshotRecord { profile, base, .. } = storage.read()?;
        let is_image =
            matches!(snapshot.kind, SnapKind::Podman | SnapKind::Docker) || snapshot.is_layers();
        let mut image = None;
        if is_image && !self.with_secrets {
            listener.tell(Progress::Engine { step: "taking credentials out of the image" });
            let screen =
                ImageScreen::open(&scratch.tree(), &profile.workdir(), profile.variable("HOME"))?;
            snapshot.withheld.extend(screen.rewrite(unwanted)?);
            image = Some(screen);
        }
        let mut profile = profile.portable();
        if !self.with_secrets {
            let secrets = profile.take_secrets();
            snapshot.withheld.extend(secrets.iter().map(|name| format!("env.{name}")));
        }
        let mut output = Output::new(path)?;
        let parts = if snapshot.is_trees() { storage.parts() } else { vec![Part::Workspace] };
        if snapshot.is_trees() {
            for part in &parts {
                let tree = storage.part(*part);
                let files = self.select(&tree);
                output.add(&mut Thawed::new(&tree, files.pack())?, listener, unwanted)?;
                let withheld = files.left_out().credentials();
                snapshot.withheld.extend(withheld.iter().map(|path| shown(*part, path)));
            }
        } else {
            output.add(&mut Pack::new(&scratch.tree()), listener, unwanted)?;
        }
        if base == Some(Base::Captured) {
            // The base has the first contents of files, which the snapshot itself may have deleted.
            let files = self.select(&storage.tree());
            let keeps = |path: &Path| match &image {
                Some(image) => image.keeps_in_workspace(path, &files.left_out()),
                None => files.keeps(path, storage.tree().join(path).is_dir()),
            };
            Baseline::open(&storage.first_baseline())?.copy_part(&scratch.baseline(), keeps)?;
            output.add(&mut Pack::new(&scratch.baseline()), listener, unwanted)?;
            let withheld = files.left_out().credentials();
            snapshot.withheld.extend(withheld.iter().map(|path| shown(Part::Workspace, path)));
        }
        snapshot.withheld.sort();
        snapshot.withheld.dedup();
        snapshot.withheld.truncate(MAX_OMITTED);
        let header =
            Header { snapshot: Snapshot { automatic: false, ..snapshot }, profile, parts, base };
        output.finish(&header)?;
        Ok(header.snapshot)
    }

    fn select(&self, tree: &Path) -> Selection {
        let files = Selection::all(tree);
        if self.with_secrets { files } else { files.without_credentials() }
    }
}

/// A path in one part of a snapshot, as its result names it.
fn shown(part: Part, path: &Path) -> String {
    part.shown().join(path).to_string_lossy().into_owned()
}

crate::task::awaitable!(Export => Snapshot);

impl Import<'_> {
    /// Gives it this label, and not the one in the file.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.naming.label = Some(label.into());
        self
    }

    /// Makes its label this project's, and not that of the project in the file.
    pub fn project(self, project: impl Into<String>) -> Self {
        Self { project: Some(project.into()), ..self }
    }

    /// Takes the label from any snapshot that has it. That one stays, under its id.
    pub fn replace(mut self, replace: bool) -> Self {
        self.naming.replace = replace;
        self
    }

    /// Fails with `too_large` once it has expanded to this much. The default is 64 GiB.
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// Reports the work as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    #[tracing::instrument(name = "import", skip_all)]
    async fn send(self) -> Result<Snapshot> {
        let Self { manager, path, naming, project, max_bytes, listener } = self;
        let manager = manager.clone();
        settle(Abandoned::default(), |cancel| async move {
            let mut opened = cancel.or(blocking(move |_| Opened::new(&path))).await?;
            let snapshot = &mut opened.header.snapshot;
            snapshot.project = project.or(snapshot.project.take());
            let reader = Reader { opened, room: max_bytes, listener };
            manager
                .with_new_storage(None, |storage| import(&manager, storage, reader, naming, cancel))
                .await
        })
        .await
    }
}

async fn import(
    manager: &Manager,
    storage: SnapshotStorage,
    reader: Reader,
    mut naming: Naming,
    cancel: Cancel,
) -> Result<Snapshot> {
    let Header { snapshot, profile, base, .. } = &reader.opened.header;
    manager.check_id(&snapshot.snapshot_id)?;
    naming.label = naming.label.or(snapshot.label.clone());
    let store = manager.store_of(snapshot)?;
    let unnamed = Snapshot { label: None, automatic: false, ..snapshot.clone() };
    let mut record = SnapshotRecord::new(unnamed, profile.clone().portable(), None);
    record.base = base.filter(|base| *base != Base::Frozen);

    storage.write(&record, Durability::Unsynced)?;
    if let Some(store) = store {
        store.prepare(&storage, None)?;
    }
    cancel.or(manager.check_naming(&storage, &record.snapshot, &naming)).await?;
    let max_bytes = reader.room;
    let listener = reader.listener.clone();
    let filled = storage.clone();
    record.snapshot.size =
        blocking_until(&cancel, move |unwanted| reader.read(&filled, unwanted)).await?;
    if let Some(store) = store {
        listener.tell(Progress::Engine { step: "loading the image" });
        record.snapshot.size =
            cancel.or(store.import(&storage, &storage.tree(), max_bytes)).await?.size;
        remove_tree(&storage.tree())?;
    }
    storage.sync(&cancel).await?;
    manager.publish(&storage, record, &naming).await
}

/// The part of an import that may block.
struct Reader {
    opened: Opened,
    /// How much more it may expand to.
    room: u64,
    listener: Listener,
}

impl Reader {
    /// Unpacks the file into `storage`, and gives the bytes in its trees.
    fn read(mut self, storage: &SnapshotStorage, unwanted: &AtomicBool) -> Result<u64> {
        let Header { snapshot, parts, base, .. } = &self.opened.header;
        let is_trees = snapshot.is_trees();
        let has_base = *base == Some(Base::Captured);
        let mut size = 0;
        for part in parts.clone() {
            let to = storage.part(part);
            let room = self.room - size;
            size += self.opened.unpack(&to, is_trees, room, &self.listener, unwanted)?.bytes;
        }
        if has_base {
            let base = storage.first_baseline();
            let tally =
                self.opened.unpack(&base, false, self.room - size, &self.listener, unwanted)?;
            // Its holes are read as zeros, so they count here.
            if tally.hole_bytes > self.room {
                let message = "the snapshot's base has more than its limit";
                return Err(Error::new(ErrorCode::TooLarge, message));
            }
            Baseline::open(&base)?;
        }
        Ok(size)
    }
}

crate::task::awaitable!(Import => Snapshot);
