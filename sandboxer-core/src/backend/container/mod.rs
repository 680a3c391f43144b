//! The `podman` and `docker` backends: one path, with the engine as its parameter.
//!
//! The guest is copied into a new container and is its PID 1. A keeper stays attached to its stdio.

mod address;
mod archive;
mod diagnosis;
mod engine;
mod image_file;
mod inspection;
mod recipe;

use std::time::Duration;

use async_trait::async_trait;
use engine::Engine;
pub(super) use inspection::enforced;
pub(super) use recipe::{CAPABILITIES, GUEST_PATH, WORKDIR};
use sandboxer_guest::launch::{Keep, Launch};
use serde::{Deserialize, Serialize};

use super::{
    Archive, Backend, Capability, Condition, Estate, Provisioned, Saved, Shelf, Site, Transport,
    launcher,
};
use crate::profile::Profile;
use crate::state::{Lock, ProcessStamp};
use crate::{Progress, Reachability, Result, SandboxId};

pub(super) const DEFAULT_IMAGE: &str = "docker.io/library/debian:stable-slim";

/// For what moves a whole image.
const LONG: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Container {
    Podman,
    Docker,
}

#[derive(Serialize, Deserialize)]
struct Handle {
    /// The launcher reads the whole as this one's stamp.
    #[serde(flatten)]
    keeper: ProcessStamp,
    guest: Option<ProcessStamp>,
}

/// Where `setup` runs, if it has another network than the sandbox will.
fn setup_container(id: &SandboxId) -> String {
    format!("{id}-setup")
}

/// What that container leaves.
fn setup_image(id: &SandboxId) -> String {
    format!("localhost/sandboxer-setup:{id}")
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
        use Capability::*;
        &[
            Isolation,
            OwnerExec,
            Images,
            Accounts,
            Limits,
            NoNetwork,
            Gateway,
            SetupNetwork,
            Reopen,
            PrivateFolders,
        ]
    }

    async fn preflight(&self, profile: &Profile) -> Result<()> {
        address::program(*self, profile)?;
        diagnosis::check_rootless(*self)
    }

    async fn provision(&self, site: &Site) -> Result<Provisioned> {
        let engine = Engine::new(*self, &site.estate(), site.profile())?;
        let image = site.profile().image.as_deref().unwrap_or(DEFAULT_IMAGE);
        let is_final = site.network() == site.profile().network.mode;
        let name = if is_final { site.id().to_string() } else { setup_container(site.id()) };
        let create = recipe::create(&engine, site, &name, image, None);

        if let Err(error) = engine.make_first(site, &create).await {
            if inspection::image(&engine, image).await?.is_some() {
                return Err(error);
            }
            pull(&engine, site, image).await?;
            engine.make_first(site, &create).await?;
        }
        start(&engine, site, &name, image).await
    }

    fn archive(&self) -> Option<&dyn Archive> {
        Some(self)
    }

    async fn snapshot(&self, site: &Site, shelf: &Shelf) -> Result<Saved> {
        self.commit(site, shelf).await
    }

    async fn restore(&self, site: &Site, shelf: &Shelf) -> Result<Provisioned> {
        let (engine, name) = (Engine::holding(*self, shelf)?, site.id().as_str());
        let image = self.held(&engine, shelf).await?.id;
        engine.make_first(site, &recipe::create(&engine, site, name, &image, None)).await?;
        start(&engine, site, name, &image).await
    }

    fn reachability(&self, site: &Site) -> Reachability {
        let (engine, name) = (Some(self.name().into()), Some(site.id().to_string()));
        Reachability { engine, name, ..Reachability::default() }
    }

    async fn destroy(&self, site: &Site) -> Result<()> {
        let Some(engine) = Engine::of(*self, site)? else { return Ok(()) };
        let _turn = engine::turn(site).await?;
        let network = &site.profile().network;
        let had_setup = network.setup_mode.is_some_and(|mode| mode != network.mode);
        let (stopped, removed) =
            tokio::join!(launcher::stop(site, false), remove(&engine, site.id(), had_setup));
        stopped.and(removed)?;
        launcher::tidy(site.dir())?;
        engine::forget(site)
    }

    async fn connect(&self, site: &Site) -> Result<Transport> {
        let shortcut = site.handle::<Handle>().and_then(|handle| handle.guest);
        Ok(Transport { shortcut, ..launcher::connect(site.dir()).await? })
    }

    /// The keeper lives exactly as long as the container runs, so the engine need not be asked.
    async fn inspect(&self, site: &Site) -> Condition {
        launcher::inspect(site)
    }

    /// Rootless Podman cannot take a network from a container, so a new one takes over the files.
    async fn switch_network(&self, site: &Site) -> Result<Provisioned> {
        let (engine, id) = (Engine::required(*self, site)?, site.id());
        let (earlier, image) = (setup_container(id), setup_image(id));
        launcher::stop(site, false).await?;
        engine.make(site, ["commit", &earlier, &image], LONG).await?;
        engine
            .make(site, recipe::create(&engine, site, id.as_str(), &image, Some(&earlier)), LONG)
            .await?;
        engine.run(["rm", "--force", &earlier]).await?;
        // The image of the setup has the guest's user, and not the first image's.
        Ok(Provisioned { image_user: None, ..start(&engine, site, id.as_str(), &image).await? })
    }

    async fn reopen(&self, site: &Site) -> Result<Transport> {
        let (engine, name) = (Engine::required(*self, site)?, site.id().as_str());
        // Two keepers on one container would share its stdio.
        let turn: Lock = engine::turn(site).await?;
        launcher::stop(site, false).await?;
        engine.run(["stop", "-t", "0", name]).await?;
        // A workload that was root may have replaced the guest.
        engine.copy_guest(&site.estate(), name).await?;
        let (_, transport) = keep(&engine, name, None).await?;
        Ok(transport.holding(turn))
    }

    async fn sweep(&self, estate: &Estate, dry_run: bool) -> Vec<(SandboxId, Result<()>)> {
        let Ok(engine) = Engine::new(*self, estate, &Profile::default()) else { return Vec::new() };
        let mut swept = Vec::new();
        for id in inspection::strays(&engine, estate).await {
            let removed = if dry_run { Ok(()) } else { remove(&engine, &id, true).await };
            swept.push((id, removed));
        }
        swept
    }

    async fn examine(&self, estate: &Estate, profile: &Profile) -> Result<()> {
        diagnosis::try_out(&Engine::new(*self, estate, profile)?, estate).await
    }
}

async fn pull(engine: &Engine, site: &Site, image: &str) -> Result<()> {
    tracing::info!(image, "pulling");
    let tell = |status: &str| site.listener.tell(Progress::Pulling { image, status });
    tell("");
    let pulled =
        engine.tool.errand(["pull", image]).limit(LONG).cancellable().on_line(&tell).run().await;
    pulled.map(drop).map_err(|error| diagnosis::pull_failed(engine.kind, image, error))
}

/// Starts a container that has been created, and checks what the engine made of it.
async fn start(engine: &Engine, site: &Site, name: &str, image: &str) -> Result<Provisioned> {
    engine.copy_guest(&site.estate(), name).await?;
    // Only the guest runs until both are done.
    let (running, vetted) =
        tokio::join!(keep(engine, name, Some(site)), inspection::vet(engine, site, name, image));
    let ((image_user, shares_loopback), (keeper, transport)) = (vetted?, running?);
    let survey = launcher::survey(site).await?;
    let enforced = inspection::enforced(site, &survey)?;
    let guest = survey.vantage.as_ref().and_then(ProcessStamp::of_init);
    let shared = "the engine's configuration gives the container the host's own network, its loopback included";
    let mut warnings = Vec::from_iter(shares_loopback.then(|| shared.into()));
    warnings.extend((!enforced.guest_protected).then(|| {
        "the workload may be able to trace the guest: check fs.suid_dumpable, and the engine's configuration".into()
    }));
    Ok(Provisioned {
        transport: Some(Transport { shortcut: guest.clone(), ..transport }),
        handle: serde_json::json!(Handle { keeper, guest }),
        image_user: Some(image_user),
        shares_loopback,
        warnings,
        ..Provisioned::new(WORKDIR, enforced)
    })
}

/// Starts the container under a keeper, which listens in the folder of `site` if there is one.
async fn keep(
    engine: &Engine,
    name: &str,
    site: Option<&Site>,
) -> Result<(ProcessStamp, Transport)> {
    let tool = &engine.tool;
    let keep = Keep {
        attach: tool.argv(recipe::attach(engine, name)),
        halt: tool.argv(["kill", name]),
        reconnects: false,
    };
    let launch = Launch::of_keeper(keep, tool.env.clone(), site.map(Site::dir));
    let launched = launcher::launch(launcher::command(&tool.guest), &launch).await;
    launched.map_err(|error| diagnosis::explain(engine.kind, "start", error))
}

/// Removes a sandbox's containers, their anonymous volumes, and the image of its setup.
async fn remove(engine: &Engine, id: &SandboxId, had_setup: bool) -> Result<()> {
    if had_setup {
        engine.remove(["rm", "--force", "--volumes", &setup_container(id)]).await?;
    }
    engine.remove(["rm", "--force", "--volumes", id.as_str()]).await?;
    if had_setup {
        engine.remove(["rmi", &setup_image(id)]).await?;
    }
    Ok(())
}
