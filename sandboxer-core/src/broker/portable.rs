//! Moving a snapshot between machines, as one file.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use sandboxer_guest::tree::{MAX_OMITTED, Pack};
use sandboxer_guest::wire::Context;

use super::{Broker, Naming};
use crate::apply::refuse_sandbox_links;
use crate::backend::{ImageScreen, Shelf};
use crate::cancel::{Abandoned, Cancel, settle};
use crate::changes::{Base, Baseline};
use crate::progress::Listener;
use crate::snapshot::{self, Header, Opened, Output, Part, Slot, SlotRecord, Thawed};
use crate::state::remove_tree;
use crate::workspace::Selection;
use crate::{Error, ErrorCode, Progress, Result, SnapKind, Snapshot, workspace};

/// An export, from [`Broker::export_snapshot`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Export<'a> {
    broker: &'a Broker,
    snapshot: String,
    path: PathBuf,
    with_secrets: bool,
    listener: Listener,
}

/// An import, from [`Broker::import_snapshot`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Import<'a> {
    broker: &'a Broker,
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
            broker: self,
            snapshot: snapshot.as_ref().into(),
            path: path.as_ref().into(),
            with_secrets: false,
            listener: Listener::default(),
        }
    }

    /// Adds the snapshot in a file, under the id and the label that it had. It runs nothing, and a
    /// file that is refused changes nothing.
    pub fn import_snapshot(&self, path: impl AsRef<Path>) -> Import<'_> {
        let (naming, listener) = Default::default();
        Import {
            broker: self,
            path: path.as_ref().into(),
            naming,
            project: None,
            max_bytes: snapshot::MAX_BYTES,
            listener,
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
        let Self { broker, snapshot, path, with_secrets, listener } = self;
        let broker = broker.clone();
        let path = std::path::absolute(&path).context(|| format!("cannot write {path:?}"))?;
        refuse_sandbox_links(&path)?;
        settle(Abandoned::default(), |cancel| async move {
            let slot = cancel.or(broker.names().find_anywhere(&snapshot)).await?;
            slot.must_be_whole()?;
            let snapshot = broker.names().snapshot(&slot)?;
            let archive = broker.archive(&snapshot)?;
            let export = |scratch: Slot| async move {
                if let Some(archive) = archive {
                    listener.tell(Progress::Engine { step: "saving the image" });
                    cancel
                        .or(archive.export(&Shelf { slot: slot.clone() }, &scratch.tree()))
                        .await?;
                }
                let writer = Writer { slot, scratch, with_secrets, listener };
                workspace::blocking_until(&cancel, move |unwanted| {
                    writer.write(snapshot, &path, unwanted)
                })
                .await
            };
            broker.with_new_slot(export).await
        })
        .await
    }
}

/// The part of an export that may block.
struct Writer {
    slot: Slot,
    /// For temporary files. Its tree is the image, if the snapshot is one.
    scratch: Slot,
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
        let Self { slot, scratch, listener, .. } = self;
        let SlotRecord { heritage, base, .. } = slot.read()?;
        let is_image = matches!(snapshot.kind, SnapKind::Podman | SnapKind::Docker);
        let mut image = None;
        if is_image && !self.with_secrets {
            listener.tell(Progress::Engine { step: "taking credentials out of the image" });
            let screen = ImageScreen::open(&scratch.tree(), heritage.variable("HOME"))?;
            snapshot.withheld.extend(screen.rewrite(unwanted)?);
            image = Some(screen);
        }
        let mut profile = heritage.portable();
        if !self.with_secrets {
            snapshot
                .withheld
                .extend(profile.take_secrets().iter().map(|name| format!("env.{name}")));
        }
        let mut output = Output::new(path)?;
        let parts = if snapshot.kind.is_trees() { slot.parts() } else { vec![Part::Workspace] };
        if snapshot.kind.is_trees() {
            for part in &parts {
                let tree = slot.part(*part);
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
            let files = self.select(&slot.tree());
            let keeps = |path: &Path| match &image {
                Some(image) => image.keeps_in_workspace(path, &files.left_out()),
                None => files.keeps(path, slot.tree().join(path).is_dir()),
            };
            Baseline::open(&slot.first_baseline())?.copy_part(&scratch.baseline(), keeps)?;
            output.add(&mut Pack::new(&scratch.baseline()), listener, unwanted)?;
            let withheld = files.left_out().credentials();
            snapshot.withheld.extend(withheld.iter().map(|path| shown(Part::Workspace, path)));
        }
        snapshot.withheld.sort();
        snapshot.withheld.dedup();
        snapshot.withheld.truncate(MAX_OMITTED);
        let header =
            Header { snapshot: Snapshot { automatic: false, ..snapshot }, profile, parts, base };
        output.finish(&header).map(|()| header.snapshot)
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

crate::awaitable!(Export => Snapshot);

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
        let Self { broker, path, naming, project, max_bytes, listener } = self;
        let broker = broker.clone();
        settle(Abandoned::default(), |cancel| async move {
            let mut opened = cancel.or(workspace::blocking(move |_| Opened::new(&path))).await?;
            let snapshot = &mut opened.header.snapshot;
            snapshot.project = project.or(snapshot.project.take());
            let reader = Reader { opened, room: max_bytes, listener };
            broker.with_new_slot(|slot| import(&broker, slot, reader, naming, cancel)).await
        })
        .await
    }
}

async fn import(
    broker: &Broker,
    slot: Slot,
    reader: Reader,
    mut naming: Naming,
    cancel: Cancel,
) -> Result<Snapshot> {
    let Header { snapshot, profile, base, .. } = &reader.opened.header;
    broker.check_id(&snapshot.snapshot_id)?;
    naming.label = naming.label.or(snapshot.label.clone());
    let archive = broker.archive(snapshot)?;
    let unnamed = Snapshot { label: None, automatic: false, ..snapshot.clone() };
    let mut record = SlotRecord::new(unnamed, profile.clone().portable(), None);
    record.base = base.filter(|base| *base != Base::Frozen);

    let shelf = Shelf { slot: slot.clone() };
    slot.write(&record, false)?;
    archive.map_or(Ok(()), |archive| archive.prepare(&shelf, None))?;
    cancel.or(broker.check_naming(&slot, &record.snapshot, &naming)).await?;
    let (max_bytes, listener, filled) = (reader.room, reader.listener.clone(), slot.clone());
    record.snapshot.size =
        workspace::blocking_until(&cancel, move |unwanted| reader.read(&filled, unwanted)).await?;
    if let Some(archive) = archive {
        listener.tell(Progress::Engine { step: "loading the image" });
        record.snapshot.size =
            cancel.or(archive.import(&shelf, &slot.tree(), max_bytes)).await?.size;
        remove_tree(&slot.tree())?;
    }
    cancel.or(slot.sync()).await?;
    broker.publish(&slot, record, &naming).await
}

/// The part of an import that may block.
struct Reader {
    opened: Opened,
    /// How much more it may expand to.
    room: u64,
    listener: Listener,
}

impl Reader {
    /// Gives the bytes in its trees.
    fn read(mut self, slot: &Slot, unwanted: &AtomicBool) -> Result<u64> {
        let Header { snapshot, parts, base, .. } = &self.opened.header;
        let (is_trees, has_base) = (snapshot.kind.is_trees(), *base == Some(Base::Captured));
        let mut size = 0;
        for part in parts.clone() {
            let room = self.room - size;
            size += self
                .opened
                .unpack(&slot.part(part), is_trees, room, &self.listener, unwanted)?
                .bytes;
        }
        if has_base {
            let base = slot.first_baseline();
            let tally =
                self.opened.unpack(&base, false, self.room - size, &self.listener, unwanted)?;
            // Its holes are read as zeros, so they count here.
            if tally.hole_bytes > self.room {
                return Err(Error::new(
                    ErrorCode::TooLarge,
                    "the snapshot's base has more than its limit",
                ));
            }
            Baseline::open(&base)?;
        }
        Ok(size)
    }
}

crate::awaitable!(Import => Snapshot);
