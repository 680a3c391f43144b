//! The engine's builder, and moving images in and out of it.

use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use sandboxer_guest::error::Context;

use super::engine::{Engine, LONG};
use super::{diagnosis, inspection, proxies};
use crate::backend::Backend;
use crate::backend::builder::{self, ImageBuilder};
use crate::backend::kit::image::not_pulled;
use crate::backends::container::Container;
use crate::profile::{Build, NetworkMode, Pull};
use crate::{ErrorCode, Result};

const BUILD_LIMIT: Duration = Duration::from_secs(24 * 3600);

impl Container {
    fn open(self, chosen: &builder::Engine) -> Result<Engine> {
        Engine::new(self, chosen.state, chosen.profile)
    }
}

/// Pulls an image. `on_line` hears of the progress.
pub async fn pull(engine: &Engine, image: &str, on_line: &(dyn Fn(&str) + Sync)) -> Result<()> {
    tracing::info!(image, "pulling");
    let pull = engine.tool.subprocess(["pull", image]).limit(LONG).cancellable().on_line(on_line);
    pull.run().await.map(drop).map_err(|error| diagnosis::pull_failed(engine.kind, image, error))
}

#[async_trait]
impl ImageBuilder for Container {
    async fn build(
        &self,
        chosen: &builder::Engine,
        build: &Build,
        scratch: &Path,
    ) -> Result<String> {
        let engine = self.open(chosen)?;
        let id_file = scratch.join("id");
        let mut args: Vec<OsString> = vec!["build".into(), "--force-rm".into()];
        args.extend(["--iidfile".into(), id_file.clone().into()]);
        args.extend(build.dockerfile.iter().flat_map(|path| ["--file".into(), path.into()]));
        args.extend(build.target.iter().map(|stage| format!("--target={stage}").into()));
        args.extend(
            build.args.iter().map(|(name, value)| format!("--build-arg={name}={value}").into()),
        );
        args.extend((build.network == NetworkMode::None).then(|| "--network=none".into()));
        let mut client = None;
        match (self, chosen.profile.pull) {
            (Self::Docker, pull) => {
                args.extend((pull == Pull::Always).then(|| "--pull".into()));
                client = proxies::client_without(&engine.tool, scratch, true)?;
            }
            // The OCI format has no place for `SHELL`.
            (Self::Podman, pull) => args.extend(
                ["--format=docker", "--http-proxy=false", &format!("--pull={pull}")]
                    .map(Into::into),
            ),
        }
        args.push(build.context.clone().into());

        let subprocess = client.as_ref().unwrap_or(&engine.tool).subprocess(args);
        let built = subprocess.limit(BUILD_LIMIT).cancellable().on_line(chosen.on_line).run().await;
        built.map_err(|error| match diagnosis::explain(*self, "build", error) {
            error if error.code() == ErrorCode::BackendFailed => {
                error.reword(ErrorCode::BuildFailed, str::to_owned)
            }
            error => error,
        })?;
        let id = std::fs::read_to_string(&id_file).context(|| "the engine has built no image")?;
        Ok(id.trim().into())
    }

    async fn find_image(&self, chosen: &builder::Engine, name: &str) -> Result<Option<String>> {
        Ok(inspection::image(&self.open(chosen)?, name).await?.map(|image| image.id))
    }

    async fn obtain_image(&self, chosen: &builder::Engine, name: &str) -> Result<String> {
        let missing = || not_pulled(self.name(), name);
        match (self.find_image(chosen, name).await?, chosen.profile.pull) {
            (Some(id), Pull::Missing | Pull::Never) => return Ok(id),
            (None, Pull::Never) => return Err(missing()),
            _ => pull(&self.open(chosen)?, name, chosen.on_line).await?,
        }
        self.find_image(chosen, name).await?.ok_or_else(missing)
    }

    async fn save_image(&self, chosen: &builder::Engine, id: &str, to: &Path) -> Result<()> {
        save(&self.open(chosen)?, id, to).await
    }

    async fn load_image(&self, chosen: &builder::Engine, from: &Path) -> Result<()> {
        let engine = self.open(chosen)?;
        let args = ["load".as_ref(), "--input".as_ref(), from];
        let loaded = engine.tool.subprocess(args).limit(LONG).cancellable().run().await;
        loaded.map(drop).map_err(|error| diagnosis::explain(*self, "load", error))
    }
}

pub async fn save(engine: &Engine, id: &str, to: &Path) -> Result<()> {
    let args = ["save".as_ref(), "--output".as_ref(), to, id.as_ref()];
    let saved = engine.tool.subprocess(args).limit(LONG).cancellable().run().await;
    saved.map(drop).map_err(|error| diagnosis::explain(engine.kind, "save", error))
}
