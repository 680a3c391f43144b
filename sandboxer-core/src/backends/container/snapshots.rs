//! Snapshots as images.
//!
//! Each is held by a tag of its own, `localhost/sandboxer-snapshot:KEY`, so the name that people use,
//! `hh-snap:LABEL`, can move or go without taking the image along. Images are only ever untagged:
//! the engine removes one when its last tag goes.

use std::fs;
use std::path::Path;

use async_trait::async_trait;
use sandboxer_guest::error::Context;
use serde_json::Value;

use super::Container;
use super::driver::engine::Engine;
use super::driver::handle::container_of;
use super::driver::{images, inspection, rollback};
use crate::backend::{Backend, SandboxContext, Saved, Snapshots};
use crate::image::AUTHOR;
use crate::image::saved::archive;
use crate::profile::{Profile, is_account};
use crate::snapshot::SnapshotStorage;
use crate::state::StateDir;
use crate::task::blocking;
use crate::{Error, ErrorCode, Result, SnapKind};

const REPOSITORY: &str = "hh-snap";

/// The tag that keeps a snapshot's image in the engine.
fn hold(storage: &SnapshotStorage) -> String {
    format!("localhost/sandboxer-snapshot:{}", storage.key())
}

impl Container {
    /// The tag for a label or an id. Podman would take a short one for an image in any registry.
    fn tag(self, name: &str) -> String {
        format!("{}{REPOSITORY}:{name}", if self == Self::Podman { "localhost/" } else { "" })
    }

    pub(super) async fn held(
        self,
        engine: &Engine,
        storage: &SnapshotStorage,
    ) -> Result<inspection::Inspected> {
        inspection::image(engine, &hold(storage)).await?.ok_or_else(|| {
            let message =
                format!("{} no longer has the snapshot's image, {}", self.name(), hold(storage));
            Error::new(ErrorCode::SnapshotNotFound, message)
                .with_hint("delete the snapshot, and import it again if you have its file")
        })
    }

    async fn named(self, engine: &Engine, name: &str) -> Result<Option<String>> {
        Ok(inspection::image(engine, &self.tag(name)).await?.map(|image| image.id))
    }
}

#[async_trait]
impl Snapshots for Container {
    async fn save(&self, context: &SandboxContext, storage: &SnapshotStorage) -> Result<Saved> {
        let engine = Engine::required(*self, context)?;
        let container = &container_of(context);
        let user = context
            .image_user
            .as_deref()
            .filter(|user| is_account(user) && !user.contains([' ', '$', '"']));
        let user = format!("--change=USER {}", user.unwrap_or("root"));
        // The guest has paused the workload, which rootless Podman could not on cgroup v1. The changes
        // undo our own, so that the image also runs without sandboxer. Docker ignores an empty entrypoint.
        let args = [
            "--pause=false",
            &format!("--author={AUTHOR}"),
            &user,
            r#"--change=ENTRYPOINT ["/usr/bin/env"]"#,
            r#"--change=CMD ["/bin/sh"]"#,
            container,
            &hold(storage),
        ];
        engine.commit(&args, |args| engine.make_for(storage, args)).await?;
        // Only a container that an earlier release made has any.
        let omits = inspection::container(&engine, container).await?.mount_points();
        Ok(Saved { size: self.held(&engine, storage).await?.size, omits })
    }

    async fn stage_rollback(
        &self,
        context: &SandboxContext,
        storage: &SnapshotStorage,
    ) -> Result<Value> {
        let engine = Engine::required(*self, context)?;
        let image = self.held(&engine, storage).await?.id;
        Ok(serde_json::json!(rollback::stage(&engine, context, &image, storage.key()).await?))
    }

    async fn finish_rollback(&self, context: &SandboxContext) -> Result<()> {
        rollback::finish(&Engine::required(*self, context)?, context).await
    }

    fn kind(&self) -> SnapKind {
        match self {
            Self::Podman => SnapKind::Podman,
            Self::Docker => SnapKind::Docker,
        }
    }

    fn prepare(&self, storage: &SnapshotStorage, context: Option<&SandboxContext>) -> Result<()> {
        let engine = match context {
            Some(context) => Engine::required(*self, context)?,
            None => Engine::new(*self, storage.state_dir(), &Profile::default())?,
        };
        engine.note(&storage.path())
    }

    async fn holder(&self, storage: &SnapshotStorage, name: &str) -> Result<Option<String>> {
        self.named(&Engine::holding(*self, storage)?, name).await
    }

    async fn find(&self, state: &StateDir, profile: &Profile, name: &str) -> Option<String> {
        self.named(&Engine::new(*self, state, profile).ok()?, name).await.ok()?
    }

    async fn give_name(&self, storage: &SnapshotStorage, name: &str) -> Result<()> {
        let engine = Engine::holding(*self, storage)?;
        if let Some(id) = self.named(&engine, name).await? {
            // With no tag at all, it would go with the next prune.
            let digits = id.trim_start_matches("sha256:").get(..12).unwrap_or_default();
            engine.run(["tag", &id, &self.tag(&format!("{name}-{digits}"))]).await?;
        }
        engine.make_for(storage, ["tag", &hold(storage), &self.tag(name)]).await.map(drop)
    }

    async fn take_names(&self, storage: &SnapshotStorage) -> Result<()> {
        let engine = Engine::holding(*self, storage)?;
        let Some(image) = inspection::image(&engine, &hold(storage)).await? else { return Ok(()) };
        let snapshot = storage.read()?.snapshot;
        for name in snapshot.label.iter().chain([&snapshot.snapshot_id]) {
            if image.repo_tags.iter().flatten().any(|tag| *tag == self.tag(name)) {
                engine.remove(["rmi", &self.tag(name)]).await?;
            }
        }
        Ok(())
    }

    async fn discard(&self, storage: &SnapshotStorage) -> Result<()> {
        if !Engine::has_made_for(storage) {
            return Ok(());
        }
        self.take_names(storage).await?;
        Engine::holding(*self, storage)?.remove(["rmi", &hold(storage)]).await
    }

    async fn export(&self, storage: &SnapshotStorage, to: &Path) -> Result<()> {
        let engine = Engine::holding(*self, storage)?;
        let id = self.held(&engine, storage).await?.id;
        images::save(&engine, &id, to).await
    }

    async fn import(
        &self,
        storage: &SnapshotStorage,
        from: &Path,
        max_bytes: u64,
    ) -> Result<Saved> {
        let engine = Engine::holding(*self, storage)?;
        let tarball = storage.path().join("image.tar");
        let from = from.to_owned();
        let to = tarball.clone();
        blocking(move |_| archive::rewrite(&from, &to, max_bytes)).await?;
        let load = ["load".as_ref(), "--quiet".as_ref(), "--input".as_ref(), tarball.as_path()];
        let said = engine.make_for(storage, load).await?;
        fs::remove_file(&tarball).context(|| format!("cannot remove {tarball:?}"))?;
        // Docker exits with 0 even when its daemon has refused the archive.
        let id = said
            .split(|c: char| !c.is_ascii_hexdigit())
            .rfind(|word| word.len() == 64)
            .filter(|_| said.contains("Loaded image"));
        let id = id.ok_or_else(|| {
            Error::new(
                ErrorCode::BackendFailed,
                format!("the engine loaded no image: {}", crate::model::printable(said.trim())),
            )
        })?;
        engine.make_for(storage, ["tag", id, &hold(storage)]).await?;
        Ok(Saved { size: self.held(&engine, storage).await?.size, omits: Vec::new() })
    }
}
