//! The `podman` and `docker` backends: one path, with the engine as its parameter.
//!
//! The guest is copied into a new container and is its PID 1. A keeper stays attached to its stdio.

mod address;
mod archive;
mod creation;
mod diagnosis;
mod engine;
mod image_file;
mod image_screen;
mod inspection;
mod layers;
mod proxies;
mod recipe;
mod restart;
mod volumes;

use std::time::Duration;

use async_trait::async_trait;
use engine::Engine;
pub(crate) use image_screen::ImageScreen;
pub(super) use inspection::{OWN_VARIABLES, enforced};
pub(super) use proxies::{CONFIG_FILE, without_proxies};
use recipe::Corrections;
pub(super) use recipe::{CAPABILITIES, GUEST_PATH, WORKDIR, guest_args};
use sandboxer_guest::launch::{Keep, Launch};
use serde::{Deserialize, Serialize};

use super::{
    Archive, Backend, Capability, Condition, Estate, Provisioned, Restart, Restarting, Saved,
    Shelf, Site, Tie, Transport, launcher,
};
use crate::profile::Profile;
use crate::state::{Lock, Presence, ProcessStamp};
use crate::{Error, ErrorCode, Progress, Reachability, Result, SandboxId};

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
    /// The engine's id for the container. An earlier release noted none.
    #[serde(default)]
    container: Option<String>,
}

/// The container that has the sandbox's files. In a rollback, another can still have its name.
fn container_of(site: &Site) -> String {
    let noted = site.handle::<Handle>().and_then(|handle| handle.container);
    noted.unwrap_or_else(|| site.id().to_string())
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
        let create = recipe::create(&engine, site, &name, image, &Corrections::default());

        if let Err(error) = engine.create_first(site, &create).await {
            if inspection::image(&engine, image).await?.is_some() {
                return Err(error);
            }
            pull(&engine, site, image).await?;
            engine.create_first(site, &create).await?;
        }
        start_new(&engine, site, &name, image).await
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
        engine
            .create_first(
                site,
                &recipe::create(&engine, site, name, &image, &Corrections::default()),
            )
            .await?;
        start_new(&engine, site, name, &image).await
    }

    fn restart(&self) -> Result<&dyn Restart> {
        Ok(self)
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
        let removal = remove(&engine, site.id(), had_setup, restart::was_tried(site));
        let (stopped, removed) = tokio::join!(launcher::stop(site, false), removal);
        stopped.and(removed)?;
        launcher::tidy(site.dir())?;
        engine::forget(site)
    }

    async fn connect(&self, site: &Site) -> Result<Transport> {
        Restarting::wait(site).await;
        let shortcut = site.handle::<Handle>().and_then(|handle| handle.guest);
        Ok(Transport { shortcut, ..launcher::connect(site.dir()).await? })
    }

    /// The keeper lives exactly as long as the container runs, so the engine need not be asked.
    async fn inspect(&self, site: &Site) -> Condition {
        match launcher::inspect(site) {
            Condition::Ended { .. } if Restarting::has_overtaken(site) => Condition::Running,
            condition => condition,
        }
    }

    /// Rootless Podman cannot take a network from a container, so a new one takes over the files.
    async fn switch_network(&self, site: &Site) -> Result<Provisioned> {
        let (engine, id) = (Engine::required(*self, site)?, site.id());
        let (earlier, image) = (setup_container(id), setup_image(id));
        launcher::stop(site, false).await?;
        let author = format!("--author={}", layers::AUTHOR);
        engine.commit(&[&author, &earlier, &image], |args| engine.make(site, args, LONG)).await?;
        let container = creation::create(&engine, site, id.as_str(), &image).await?;
        engine.run(["rm", "--force", &earlier]).await?;
        // The image of the setup has the guest's user, so the first image's stays.
        start(&engine, site, &container.id, &Tie(None)).await
    }

    async fn reopen(&self, site: &Site) -> Result<Transport> {
        let engine = Engine::required(*self, site)?;
        let name = &container_of(site);
        Restarting::wait(site).await;
        // Two keepers on one container would share its stdio.
        let turn: Lock = engine::turn(site).await?;
        launcher::stop(site, false).await?;
        engine.run(["stop", "-t", "0", name]).await?;
        // A workload that was root may have replaced the guest.
        engine.copy_guest(&site.estate(), name).await?;
        let (_, transport) = keep(&engine, name, None, &Tie(None)).await?;
        Ok(transport.holding(turn))
    }

    async fn sweep(&self, estate: &Estate, dry_run: bool) -> Vec<(SandboxId, Result<()>)> {
        let Ok(engine) = Engine::new(*self, estate, &Profile::default()) else { return Vec::new() };
        let mut swept = Vec::new();
        for id in inspection::strays(&engine, estate).await {
            let removed = if dry_run { Ok(()) } else { remove(&engine, &id, true, true).await };
            swept.push((id, removed));
        }
        if *self == Self::Docker && !dry_run {
            // An engine that cannot be reached has nothing to remove.
            let _ = volumes::remove_unused(&engine).await;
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

/// Checks a container that has just been created, and starts it.
async fn start_new(engine: &Engine, site: &Site, name: &str, image: &str) -> Result<Provisioned> {
    let container = creation::prepare(engine, site, name, image).await?;
    let started = start(engine, site, &container.id, &Tie(None)).await?;
    Ok(Provisioned { image_user: Some(container.image_user), ..started })
}

/// Starts a container that has the guest, and asks that what holds in there.
async fn start(engine: &Engine, site: &Site, container: &str, tie: &Tie) -> Result<Provisioned> {
    let (keeper, transport) = keep(engine, container, Some(site), tie).await?;
    let survey = launcher::survey(site).await?;
    let enforced = inspection::enforced(site, &survey)?;
    let guest = survey.vantage.as_ref().and_then(ProcessStamp::of_init);
    let warnings = Vec::from_iter((!enforced.guest_protected).then(|| {
        "the workload may be able to trace the guest: check fs.suid_dumpable, and the engine's configuration".into()
    }));
    Ok(Provisioned {
        transport: Some(Transport { shortcut: guest.clone(), ..transport }),
        handle: serde_json::json!(Handle { keeper, guest, container: Some(container.into()) }),
        warnings,
        ..Provisioned::new(WORKDIR, enforced)
    })
}

/// Starts the container under a keeper, which listens in the folder of `site` if there is one. It
/// watches the process of `tie`, or else this one.
async fn keep(
    engine: &Engine,
    name: &str,
    site: Option<&Site>,
    tie: &Tie,
) -> Result<(ProcessStamp, Transport)> {
    let tool = &engine.tool;
    let keep = Keep {
        attach: tool.argv(recipe::attach(engine, name)),
        halt: tool.argv(["kill", name]),
        reconnects: false,
    };
    let mut launch = Launch::of_keeper(keep, tool.env.clone(), site.map(Site::dir));
    let mut command = launcher::command(&tool.guest);
    if let Some(creator) = &tie.0 {
        launch.creator = creator.pid;
        command = std::process::Command::new(&tool.guest);
        command.arg("keep-for").env_clear();
    }
    let launched = launcher::launch(command, &launch).await;
    // If the creator still runs, it is the process that the keeper has found by that pid.
    if tie.0.as_ref().is_some_and(|creator| creator.presence() != Presence::Running) {
        return Err(Error::new(ErrorCode::NotReady, "the sandbox's creator has exited"));
    }
    launched.map_err(|error| diagnosis::explain(engine.kind, "start", error))
}

/// Removes a sandbox's containers, their anonymous volumes, and the images that it alone holds.
async fn remove(
    engine: &Engine,
    id: &SandboxId,
    had_setup: bool,
    was_rolled_back: bool,
) -> Result<()> {
    if had_setup {
        engine.remove(["rm", "--force", "--volumes", &setup_container(id)]).await?;
    }
    engine.remove(["rm", "--force", "--volumes", id.as_str()]).await?;
    if was_rolled_back {
        engine.remove(["rm", "--force", "--volumes", &restart::next_container(id)]).await?;
        restart::release_images(engine, id, None).await?;
    }
    if had_setup {
        engine.remove(["rmi", &setup_image(id)]).await?;
    }
    Ok(())
}
