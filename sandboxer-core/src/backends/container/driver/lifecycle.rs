//! One sandbox's container: made, started under a shim, stopped and removed.

use sandboxer_guest::plan::launch::ShimPlan;

use super::engine::{self, Engine, LONG};
use super::handle::{Handle, container_of};
use super::recipe::{self, Corrections};
use super::{creation, diagnosis, images, inspection, rollback};
use crate::backend::kit::container::{DEFAULT_IMAGE, enforced, warnings};
use crate::backend::kit::image::{not_pulled, workdir};
use crate::backend::kit::launcher;
use crate::backend::{Backend, Created, SandboxContext, Started, Transport};
use crate::image::AUTHOR;
use crate::profile::NetworkMode;
use crate::profile::Pull;
use crate::state::ProcessStamp;
use crate::{Progress, Result, SandboxId};

/// Where `setup` runs, if it has another network than the sandbox will.
fn setup_container(id: &SandboxId) -> String {
    format!("{id}-setup")
}

/// The image that is committed from that container.
fn setup_image(id: &SandboxId) -> String {
    format!("localhost/sandboxer-setup:{id}")
}

/// Makes the container from the profile's image, which is pulled as the profile says.
pub async fn create(engine: &Engine, context: &SandboxContext) -> Result<Created> {
    let image = context.profile().image.as_deref().unwrap_or(DEFAULT_IMAGE);
    let policy = context.profile().pull;
    if policy == Pull::Always {
        pull(engine, context, image).await?;
    }
    match create_from(engine, context, image).await {
        Err(_) if inspection::image(engine, image).await?.is_none() => {
            if policy == Pull::Never {
                return Err(not_pulled(engine.kind.name(), image));
            }
            pull(engine, context, image).await?;
            create_from(engine, context, image).await
        }
        created => created,
    }
}

pub async fn create_from(
    engine: &Engine,
    context: &SandboxContext,
    image: &str,
) -> Result<Created> {
    let is_for_setup = context.network() != context.profile().network.mode;
    let name = if is_for_setup { setup_container(context.id()) } else { context.id().to_string() };
    let args = recipe::create(engine, context, &name, image, &Corrections::default());
    engine.create_first(context, &args).await?;
    let prepared = creation::prepare(engine, context, &name, image).await?;
    Ok(Created {
        workdir: Some(workdir(context, Some(&prepared.image_workdir))?),
        image_command: prepared.image_command.clone(),
        handle: serde_json::json!(Handle { is_for_setup, ..prepared.into() }),
        ..Created::default()
    })
}

async fn pull(engine: &Engine, context: &SandboxContext, image: &str) -> Result<()> {
    let tell = |status: &str| {
        context.listener.tell(Progress::Pulling { image, status, bytes: 0, total: 0 })
    };
    tell("");
    images::pull(engine, image, &tell).await
}

/// Starts the guest for work, and asks it what holds in there.
pub async fn start(engine: &Engine, context: &SandboxContext) -> Result<Started> {
    let mut handle: Handle = context.handle().unwrap_or_default();
    let mut container = container_of(context);
    if handle.is_for_setup && context.network() == context.profile().network.mode {
        container = leave_setup(engine, context).await?;
        handle.is_for_setup = false;
    } else if handle.shim.is_some() {
        reset(engine, context).await?;
    }
    let (shim, transport) = attach(engine, &container, Some(context)).await?;
    let probe = launcher::probe(context).await?;
    let enforced = enforced(context, &probe)?;
    let guest = probe.pid_scope.as_ref().and_then(ProcessStamp::of_init);
    let image_user = handle.image_user.take();
    let handle =
        Handle { shim: Some(shim), guest: guest.clone(), container: Some(container), ..handle };
    Ok(Started {
        local_guest: guest.clone().filter(|_| context.network() != NetworkMode::Open),
        transport: Some(Transport { shortcut: guest, ..transport }),
        warnings: warnings(context, &enforced),
        enforced,
        handle: serde_json::json!(handle),
        image_user,
        shares_loopback: false,
    })
}

pub async fn read_files(engine: &Engine, context: &SandboxContext) -> Result<Transport> {
    // Two shims on one container would share its stdio.
    let turn = engine::turn(context).await?;
    reset(engine, context).await?;
    let (_, transport) = attach(engine, &container_of(context), None).await?;
    Ok(transport.holding(turn))
}

pub async fn stop(engine: &Engine, context: &SandboxContext) -> Result<()> {
    launcher::stop(context).await?;
    // The container outlives a shim that was killed.
    engine.run(["stop", "-t", "0", &container_of(context)]).await.map(drop)
}

/// Makes a container that has run fit to be started again.
async fn reset(engine: &Engine, context: &SandboxContext) -> Result<()> {
    stop(engine, context).await?;
    // A workload that was root may have replaced the guest.
    engine.copy_guest(context.state_dir(), &container_of(context)).await
}

/// Rootless Podman cannot take a network from a container, so a new one takes over the files. This
/// gives its id.
async fn leave_setup(engine: &Engine, context: &SandboxContext) -> Result<String> {
    let id = context.id();
    let earlier = setup_container(id);
    let image = setup_image(id);
    launcher::stop(context).await?;
    let author = format!("--author={AUTHOR}");
    engine.commit(&[&author, &earlier, &image], |args| engine.make(context, args, LONG)).await?;
    let container = creation::create(engine, context, id.as_str(), &image).await?;
    engine.remove(["rm", "--force", &earlier]).await?;
    Ok(container.id)
}

/// Starts the container under a shim.
async fn attach(
    engine: &Engine,
    name: &str,
    context: Option<&SandboxContext>,
) -> Result<(ProcessStamp, Transport)> {
    let tool = &engine.tool;
    let plan = ShimPlan {
        attach: tool.argv(recipe::attach(engine, name)),
        halt: tool.argv(["kill", name]),
        reconnects: false,
    };
    let started = launcher::start_shim(tool, plan, context).await;
    started.map_err(|error| diagnosis::explain(engine.kind, "start", error))
}

/// Removes a sandbox's containers, their anonymous volumes, and the images that it alone holds.
pub async fn remove(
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
        engine.remove(["rm", "--force", "--volumes", &rollback::next_container(id)]).await?;
        rollback::release_images(engine, id, None).await?;
    }
    if had_setup {
        engine.remove(["rmi", &setup_image(id)]).await?;
    }
    Ok(())
}
