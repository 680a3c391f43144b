//! Rolling back to an image: a second container takes over from the first.
//!
//! The handle in the record says which of the two is the sandbox's. The names follow after.

use async_trait::async_trait;

use super::engine::{self, Engine};
use super::{Container, LONG, container_of, creation, inspection, start};
use crate::backend::{Provisioned, Restart, Shelf, Site, Staged, Tie, launcher};
use crate::{Result, SandboxId};

/// A tag `ID-KEY` holds a snapshot's image for a sandbox that runs on it, so that the snapshot can be
/// deleted meanwhile.
const REPOSITORY: &str = "localhost/sandboxer-rollback";

/// In the sandbox's folder, once the engine may hold a second container or such a tag.
const MARKER: &str = "rolled-back.json";

pub fn next_container(id: &SandboxId) -> String {
    format!("{id}-next")
}

pub fn was_tried(site: &Site) -> bool {
    site.dir().join(MARKER).exists()
}

/// Removes the sandbox's tags, but for any on the image `in_use`.
pub async fn release_images(engine: &Engine, id: &SandboxId, in_use: Option<&str>) -> Result<()> {
    for tag in inspection::tags(engine, REPOSITORY).await? {
        if !tag.starts_with(id.as_str()) {
            continue;
        }
        let name = format!("{REPOSITORY}:{tag}");
        if inspection::image(engine, &name).await?.is_some_and(|image| Some(&*image.id) != in_use) {
            engine.remove(["rmi", &name]).await?;
        }
    }
    Ok(())
}

#[async_trait]
impl Restart for Container {
    async fn stage(&self, site: &Site, shelf: &Shelf) -> Result<Staged> {
        let engine = Engine::required(*self, site)?;
        let image = self.held(&engine, shelf).await?.id;
        if was_tried(site) {
            // The last one may have been killed.
            self.finish(site).await?;
        }
        site.write_note(MARKER, &true)?;
        let tag = format!("{REPOSITORY}:{}-{}", site.id(), shelf.key());
        engine.make(site, ["tag", &image, &tag], LONG).await?;
        let next = creation::create(&engine, site, &next_container(site.id()), &image).await?;
        Ok(Staged { name: next.id, image_user: Some(next.image_user) })
    }

    async fn start(&self, site: &Site, staged: Option<&Staged>, tie: &Tie) -> Result<Provisioned> {
        let engine = Engine::required(*self, site)?;
        let own = container_of(site);
        launcher::stop(site, false).await?;
        if let Some(staged) = staged {
            let started = start(&engine, site, &staged.name, tie).await?;
            return Ok(Provisioned { image_user: staged.image_user.clone(), ..started });
        }
        // The keeper of the attempt that failed would write in the folder as it ends.
        launcher::ask_guest_to_stop(site.dir()).await?;
        engine.run(["stop", "-t", "0", &own]).await?;
        // A workload that was root may have replaced the guest.
        engine.copy_guest(&site.estate(), &own).await?;
        start(&engine, site, &own, tie).await
    }

    async fn finish(&self, site: &Site) -> Result<()> {
        let engine = Engine::required(*self, site)?;
        let id = site.id().as_str();
        // An earlier command may still be making a container.
        drop(engine::turn(site).await?);
        let own = inspection::container(&engine, &container_of(site)).await?;
        if own.name() == id {
            engine.remove(["rm", "--force", "--volumes", &next_container(site.id())]).await?;
        } else {
            engine.remove(["rm", "--force", "--volumes", id]).await?;
            engine.make(site, ["rename", &own.id, id], LONG).await?;
        }
        release_images(&engine, site.id(), Some(&own.image)).await
    }
}
