//! Rolling back to an image: a second container takes over from the first.
//!
//! The handle in the record says which of the two is the sandbox's. The names follow after.

use super::engine::{self, Engine, LONG};
use super::handle::{Handle, container_of};
use super::{creation, inspection};
use crate::backend::SandboxContext;
use crate::{Result, SandboxId};

/// A tag `ID-KEY` holds a snapshot's image for a sandbox that runs on it, so that the snapshot can be
/// deleted meanwhile.
const REPOSITORY: &str = "localhost/sandboxer-rollback";

/// In the sandbox's folder, once the engine may hold a second container or such a tag.
const MARKER: &str = "rolled-back.json";

pub fn next_container(id: &SandboxId) -> String {
    format!("{id}-next")
}

pub fn was_tried(context: &SandboxContext) -> bool {
    context.dir().join(MARKER).exists()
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

/// Makes the container that is to take over. `image` is that of the snapshot with this `key`.
pub async fn stage(
    engine: &Engine,
    context: &SandboxContext,
    image: &str,
    key: &str,
) -> Result<Handle> {
    if was_tried(context) {
        // The last one may have been killed.
        finish(engine, context).await?;
    }
    context.write_note(MARKER, &true)?;
    let tag = format!("{REPOSITORY}:{}-{key}", context.id());
    engine.make(context, ["tag", image, &tag], LONG).await?;
    creation::create(engine, context, &next_container(context.id()), image).await.map(Into::into)
}

/// Removes the container that the handle does not name, and gives the sandbox's name to the one that it does.
pub async fn finish(engine: &Engine, context: &SandboxContext) -> Result<()> {
    let id = context.id().as_str();
    // An earlier command may still be making a container.
    drop(engine::turn(context).await?);
    let own = inspection::container(engine, &container_of(context)).await?;
    if own.name() == id {
        engine.remove(["rm", "--force", "--volumes", &next_container(context.id())]).await?;
    } else {
        engine.remove(["rm", "--force", "--volumes", id]).await?;
        engine.make(context, ["rename", &own.id, id], LONG).await?;
    }
    release_images(engine, context.id(), Some(&own.image)).await
}
