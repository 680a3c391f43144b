//! Saving a sandbox as an image.

use super::Sandbox;
use super::snapshots::Options;
use crate::image::{Commit, Intake, Name, Stack};
use crate::model::{Listener, unsupported};
use crate::snapshot::SnapshotStorage;
use crate::task::Cancel;
use crate::{AuditEntry, Image, Result};

impl Sandbox {
    /// Saves its whole filesystem, as of one moment, as an image with this name. An image that had the name
    /// stays, under its digest. It takes an image on `namespace`, and also works on a sandbox that has ended.
    #[tracing::instrument(skip_all, fields(sandbox = %self.id()))]
    pub async fn commit(&self, name: impl AsRef<str>) -> Result<Image> {
        let name = name.as_ref().to_owned();
        let entry =
            AuditEntry { snapshot: Some(name.chars().take(512).collect()), ..self.entry("commit") };
        self.change(entry, |sandbox, cancel| async move {
            let commit = |storage| sandbox.commit_through(storage, &name, &cancel);
            sandbox.0.manager.with_new_storage(Some(&sandbox.0.folder), commit).await
        })
        .await
    }

    /// The workload only waits for a snapshot in `storage`, of which the image is then made.
    async fn commit_through(
        &self,
        storage: SnapshotStorage,
        name: &str,
        cancel: &Cancel,
    ) -> Result<Image> {
        self.must_own("commit the sandbox")?;
        let name = Name::parse_tag(name)?;
        let manager = &self.0.manager;
        let record = self.0.folder.read()?;
        if manager.backend_for(&record)?.layered().is_none() {
            return Err(unsupported(&record.backend, "commit this sandbox")
                .with_hint("that takes an `image` on namespace; take a snapshot instead"));
        }
        self.fill(&storage, &Options::default(), cancel).await?;
        let stack = Stack::read(&storage.path())?;
        let intake = Intake::with_ids(stack.ids.clone(), Listener::default());
        let commit = Commit { name, workdir: record.plan.workdir, user: record.profile.user };
        crate::cancellable(manager.images().commit(stack, commit, intake), cancel.wait()).await
    }
}
