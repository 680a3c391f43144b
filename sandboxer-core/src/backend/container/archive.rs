//! Snapshots as images.
//!
//! Each is held by a tag of its own, `localhost/sandboxer-snapshot:KEY`, so the name that people use,
//! `hh-snap:LABEL`, can move or go without taking the image along. Images are only ever untagged:
//! the engine removes one when its last tag goes.

use std::fs;
use std::path::Path;

use async_trait::async_trait;
use sandboxer_guest::wire::Context;

use super::engine::Engine;
use super::layers::AUTHOR;
use super::{Container, LONG, image_file, inspection};
use crate::backend::{Archive, Backend, Estate, Saved, Shelf, Site};
use crate::profile::{Profile, is_account};
use crate::{Error, ErrorCode, Result, SnapKind, workspace};

const REPOSITORY: &str = "hh-snap";

fn hold(shelf: &Shelf) -> String {
    format!("localhost/sandboxer-snapshot:{}", shelf.key())
}

impl Container {
    /// Podman would take a short name for that of an image in any registry.
    fn tag(self, name: &str) -> String {
        format!("{}{REPOSITORY}:{name}", if self == Self::Podman { "localhost/" } else { "" })
    }

    pub(super) async fn commit(self, site: &Site, shelf: &Shelf) -> Result<Saved> {
        let engine = Engine::required(self, site)?;
        let container = &super::container_of(site);
        let user = site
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
            &hold(shelf),
        ];
        engine.commit(&args, |args| engine.make_for(shelf, args)).await?;
        // Only a container that an earlier release made has any.
        let omits = inspection::container(&engine, container).await?.mount_points();
        Ok(Saved { size: self.held(&engine, shelf).await?.size, omits })
    }

    pub(super) async fn held(
        self,
        engine: &Engine,
        shelf: &Shelf,
    ) -> Result<inspection::Inspected> {
        inspection::image(engine, &hold(shelf)).await?.ok_or_else(|| {
            let message =
                format!("{} no longer has the snapshot's image, {}", self.name(), hold(shelf));
            Error::new(ErrorCode::SnapshotNotFound, message)
                .with_hint("delete the snapshot, and import it again if you have its file")
        })
    }

    async fn named(self, engine: &Engine, name: &str) -> Result<Option<String>> {
        Ok(inspection::image(engine, &self.tag(name)).await?.map(|image| image.id))
    }
}

#[async_trait]
impl Archive for Container {
    fn kind(&self) -> SnapKind {
        match self {
            Self::Podman => SnapKind::Podman,
            Self::Docker => SnapKind::Docker,
        }
    }

    fn prepare(&self, shelf: &Shelf, site: Option<&Site>) -> Result<()> {
        let engine = match site {
            Some(site) => Engine::required(*self, site)?,
            None => Engine::new(*self, &shelf.estate(), &Profile::default())?,
        };
        engine.note(&shelf.dir())
    }

    async fn holder(&self, shelf: &Shelf, name: &str) -> Result<Option<String>> {
        self.named(&Engine::holding(*self, shelf)?, name).await
    }

    async fn find(&self, estate: &Estate, profile: &Profile, name: &str) -> Option<String> {
        self.named(&Engine::new(*self, estate, profile).ok()?, name).await.ok()?
    }

    async fn give_name(&self, shelf: &Shelf, name: &str) -> Result<()> {
        let engine = Engine::holding(*self, shelf)?;
        if let Some(id) = self.named(&engine, name).await? {
            // With no tag at all, it would go with the next prune.
            let digits = id.trim_start_matches("sha256:").get(..12).unwrap_or_default();
            engine.run(["tag", &id, &self.tag(&format!("{name}-{digits}"))]).await?;
        }
        engine.make_for(shelf, ["tag", &hold(shelf), &self.tag(name)]).await.map(drop)
    }

    async fn take_names(&self, shelf: &Shelf) -> Result<()> {
        let engine = Engine::holding(*self, shelf)?;
        let Some(image) = inspection::image(&engine, &hold(shelf)).await? else { return Ok(()) };
        let snapshot = shelf.slot.read()?.snapshot;
        for name in snapshot.label.iter().chain([&snapshot.snapshot_id]) {
            if image.repo_tags.iter().flatten().any(|tag| *tag == self.tag(name)) {
                engine.remove(["rmi", &self.tag(name)]).await?;
            }
        }
        Ok(())
    }

    async fn discard(&self, shelf: &Shelf) -> Result<()> {
        if !Engine::has_made_for(shelf) {
            return Ok(());
        }
        self.take_names(shelf).await?;
        Engine::holding(*self, shelf)?.remove(["rmi", &hold(shelf)]).await
    }

    async fn export(&self, shelf: &Shelf, to: &Path) -> Result<()> {
        let engine = Engine::holding(*self, shelf)?;
        let id = self.held(&engine, shelf).await?.id;
        let args = ["save".as_ref(), "--output".as_ref(), to, id.as_ref()];
        let saved = engine.tool.errand(args).limit(LONG).cancellable().run().await;
        saved.map(drop).map_err(|error| super::diagnosis::explain(*self, "save", error))
    }

    async fn import(&self, shelf: &Shelf, from: &Path, max_bytes: u64) -> Result<Saved> {
        let (engine, plain) = (Engine::holding(*self, shelf)?, shelf.dir().join("image.tar"));
        let (from, to) = (from.to_owned(), plain.clone());
        workspace::blocking(move |_| image_file::rewrite(&from, &to, max_bytes)).await?;
        let said = engine
            .make_for(
                shelf,
                ["load".as_ref(), "--quiet".as_ref(), "--input".as_ref(), plain.as_path()],
            )
            .await?;
        fs::remove_file(&plain).context(|| format!("cannot remove {plain:?}"))?;
        // Docker exits with 0 even when its daemon has refused the archive.
        let id = said
            .split(|c: char| !c.is_ascii_hexdigit())
            .rfind(|word| word.len() == 64)
            .filter(|_| said.contains("Loaded image"));
        let id = id.ok_or_else(|| {
            Error::new(
                ErrorCode::BackendFailed,
                format!("the engine loaded no image: {}", crate::error::printable(said.trim())),
            )
        })?;
        engine.make_for(shelf, ["tag", id, &hold(shelf)]).await?;
        Ok(Saved { size: self.held(&engine, shelf).await?.size, omits: Vec::new() })
    }
}
