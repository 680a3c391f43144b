//! The `podman` and `docker` backends: one path, with the engine as its parameter.
//!
//! The guest is copied into a new container and is its PID 1. A shim stays attached to its stdio, and
//! lives exactly as long as the container runs.

mod driver;
mod plan;
mod snapshots;

use async_trait::async_trait;
use driver::engine::{self, Engine};
use driver::handle::Handle;
use driver::{inspection, lifecycle, rollback, trial, volumes};

use crate::Result;
use crate::backend::builder::ImageBuilder;
use crate::backend::kit::{IMAGE_BACKEND, launcher};
use crate::backend::{
    Backend, Capability, Created, Plan, Purpose, SandboxContext, Snapshots, Started, StateDir,
    Swept, Transport,
};
use crate::profile::Profile;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Container {
    Podman,
    Docker,
}

#[async_trait]
impl Backend for Container {
    fn name(&self) -> &str {
        match self {
            Self::Podman => "podman",
            Self::Docker => "docker",
        }
    }

    fn capabilities(&self) -> &[Capability] {
        IMAGE_BACKEND
    }

    async fn plan(&self, profile: &Profile) -> Result<Plan> {
        plan::plan(*self, profile)
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        match context.snapshot() {
            Some(storage) => {
                let engine = Engine::holding(*self, storage)?;
                let image = self.held(&engine, storage).await?.id;
                lifecycle::create_from(&engine, context, &image).await
            }
            None => {
                let engine = Engine::new(*self, context.state_dir(), context.profile())?;
                lifecycle::create(&engine, context).await
            }
        }
    }

    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        let engine = Engine::required(*self, context)?;
        match purpose {
            Purpose::Work => lifecycle::start(&engine, context).await,
            Purpose::ReadFiles => lifecycle::read_files(&engine, context).await.map(Into::into),
        }
    }

    async fn stop(&self, context: &SandboxContext) -> Result<()> {
        lifecycle::stop(&Engine::required(*self, context)?, context).await
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        let Some(engine) = Engine::of(*self, context)? else { return Ok(()) };
        let _turn = engine::turn(context).await?;
        // Whatever the mode is now, which `set_network` may have changed.
        let had_setup = context.profile().network.setup_mode.is_some();
        let removal =
            lifecycle::remove(&engine, context.id(), had_setup, rollback::was_tried(context));
        let (stopped, removed) = tokio::join!(launcher::stop(context), removal);
        stopped.and(removed)?;
        launcher::tidy(context.dir())?;
        engine::forget(context)
    }

    async fn connect(&self, context: &SandboxContext) -> Result<Transport> {
        let shortcut = context.handle::<Handle>().and_then(|handle| handle.guest);
        Ok(Transport { shortcut, ..launcher::connect(context.dir()).await? })
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(self)
    }

    fn image_builder(&self) -> Option<&dyn ImageBuilder> {
        Some(self)
    }

    async fn sweep(&self, state: &StateDir, dry_run: bool) -> Swept {
        let Ok(engine) = Engine::new(*self, state, &Profile::default()) else {
            return Swept::default();
        };
        let mut swept = Swept::default();
        for id in inspection::strays(&engine, state).await {
            let removed =
                if dry_run { Ok(()) } else { lifecycle::remove(&engine, &id, true, true).await };
            swept.strays.push((id, removed));
        }
        if *self == Self::Docker && !dry_run {
            // An engine that cannot be reached has nothing to remove.
            let _ = volumes::remove_unused(&engine).await;
        }
        swept
    }

    async fn examine(&self, state: &StateDir, profile: &Profile) -> Result<()> {
        trial::try_out(&Engine::new(*self, state, profile)?, state).await
    }
}
