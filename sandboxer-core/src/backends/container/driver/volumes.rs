//! Running an image that declares a `VOLUME` with no volume.
//!
//! A commit leaves a volume out, and `limits.disk` does not cover one. Podman has a flag to ignore
//! them. Docker has none, so it is given a copy of the image's configuration that declares none, over
//! the same layers. That copy is made once, and `gc` removes it when the image itself has gone.

use std::io::Seek;

use sandboxer_guest::error::Context;

use super::engine::{Engine, LONG};
use super::{diagnosis, inspection};
use crate::backend::SandboxContext;
use crate::image::saved::archive;
use crate::state::{Lock, MACHINES};
use crate::task::blocking;
use crate::{Error, ErrorCode, Progress, Result};

/// A copy is tagged with the id of its original.
const REPOSITORY: &str = "localhost/sandboxer-without-volumes";

/// The name of the copy of the image `id`.
pub async fn image_without(engine: &Engine, context: &SandboxContext, id: &str) -> Result<String> {
    let name = format!("{REPOSITORY}:{}", id.trim_start_matches("sha256:"));
    if inspection::image(engine, &name).await?.is_some() {
        return Ok(name);
    }
    // Of many creates that start together, one copies and the others wait for it.
    let _turn = Lock::on_path(&context.state_dir().make(MACHINES)?).await?;
    if inspection::image(engine, &name).await?.is_some() {
        return Ok(name);
    }

    context.listener.tell(Progress::Engine { step: "copying the image without its volumes" });
    let action = || format!("cannot write in {:?}", context.dir());
    let mut saved = tempfile::tempfile_in(context.dir()).context(action)?;
    let mut rewritten = tempfile::tempfile_in(context.dir()).context(action)?;
    let save = engine.tool.subprocess(["save", id]).stdout(saved.try_clone().context(action)?);
    let ran = save.limit(LONG).cancellable().run().await;
    ran.map_err(|error| diagnosis::explain(engine.kind, "save", error))?;
    let tag = name.clone();
    let rewritten = blocking(move |_| {
        saved
            .rewind()
            .and_then(|()| archive::drop_volumes(saved, &rewritten, &tag))
            .and_then(|()| rewritten.rewind())
            .context(|| "cannot copy the image without its volumes")?;
        Ok(rewritten)
    });
    let load = engine.tool.subprocess(["load", "--quiet"]).stdin(rewritten.await?);
    let said = load.limit(LONG).cancellable().run().await;
    let said = said.map_err(|error| diagnosis::explain(engine.kind, "load", error))?;
    // Docker exits with 0 even when its daemon has refused the archive.
    if !said.contains("Loaded image") {
        let said = crate::model::printable(said.trim());
        let message = format!("docker did not load the image without its volumes: {said}");
        return Err(Error::new(ErrorCode::BackendFailed, message));
    }
    Ok(name)
}

/// Removes the copies whose original has gone. The engine keeps one that a container uses.
pub async fn remove_unused(engine: &Engine) -> Result<()> {
    for id in inspection::tags(engine, REPOSITORY).await? {
        if inspection::image(engine, &format!("sha256:{id}")).await?.is_none() {
            let _ = engine.remove(["rmi", &format!("{REPOSITORY}:{id}")]).await;
        }
    }
    Ok(())
}
