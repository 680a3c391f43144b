//! Making a container with nothing in it but its image and the guest.
//!
//! An engine's configuration and an image can each add to a container, and no flag rules out all of
//! that in advance. So the container is inspected before it starts, and made again if need be.

use super::engine::Engine;
use super::inspection::{self, Inspected};
use super::recipe::{self, Corrections};
use super::volumes;
use crate::backend::{ImageCommand, SandboxContext};
use crate::backends::container::Container;
use crate::{Error, ErrorCode, Result};

/// A container that is fit to be started.
pub struct Prepared {
    /// The engine's id for it.
    pub id: String,
    pub image_user: String,
    pub image_workdir: String,
    pub image_command: Option<ImageCommand>,
}

/// Creates the container `name`, for a sandbox that the engine already holds something of.
pub async fn create(
    engine: &Engine,
    context: &SandboxContext,
    name: &str,
    image: &str,
) -> Result<Prepared> {
    engine
        .create(context, &recipe::create(engine, context, name, image, &Corrections::default()))
        .await?;
    prepare(engine, context, name, image).await
}

/// Copies the guest into a container that has just been created, and checks what the engine made.
pub async fn prepare(
    engine: &Engine,
    context: &SandboxContext,
    name: &str,
    image: &str,
) -> Result<Prepared> {
    let (mut container, source) = install_guest(engine, context, name, image).await?;
    let corrections = corrections(engine, context, &container, &source);
    if corrections != Corrections::default() {
        engine.remove(["rm", "--force", "--volumes", name]).await?;
        let mut image = image.to_owned();
        if engine.kind == Container::Docker && !corrections.folders.is_empty() {
            image = volumes::image_without(engine, context, &source.id).await?;
        }
        engine
            .create(context, &recipe::create(engine, context, name, &image, &corrections))
            .await?;
        (container, _) = install_guest(engine, context, name, &image).await?;
    }
    must_be_plain(&container, &source)?;
    Ok(Prepared {
        id: container.id,
        image_user: source.user(),
        image_workdir: source.workdir().into(),
        image_command: source.command(),
    })
}

/// Gives the container and its image, as the engine describes them.
async fn install_guest(
    engine: &Engine,
    context: &SandboxContext,
    name: &str,
    image: &str,
) -> Result<(Inspected, Inspected)> {
    let state = context.state_dir();
    let (copied, inspected) =
        tokio::join!(engine.copy_guest(state, name), inspection::with_image(engine, name, image));
    let inspected = inspected?;
    copied?;
    Ok(inspected)
}

fn corrections(
    engine: &Engine,
    context: &SandboxContext,
    container: &Inspected,
    image: &Inspected,
) -> Corrections {
    let mut flags = Vec::new();
    // These undo what `containers.conf` has added.
    if engine.kind == Container::Podman {
        flags.extend(container.variables_beyond(image).map(|name| format!("--unsetenv={name}")));
        if container.has_host_network() {
            flags.push("--network=private".into());
        }
    }
    // Docker drops a limit that it has no cgroup for, and so does rootless Podman on cgroup v1. On
    // version 2 that keeps it, and then cannot start the container unless systemd makes its cgroup.
    let lacks_cgroup = context.profile().limits.pids.is_none()
        && engine.may_be_rootless_podman()
        && container.limits_pids_without_systemd();
    Corrections { flags, folders: image.volumes(), lacks_cgroup }
}

fn must_be_plain(container: &Inspected, image: &Inspected) -> Result<()> {
    let (addition, hint) = if let Some(source) = container.first_mount() {
        (
            format!("mount the host's {source:?} in the sandbox"),
            "take it out of `volumes` or `mounts` in containers.conf, or name another file in CONTAINERS_CONF",
        )
    } else if let Some(name) = container.variables_beyond(image).next() {
        (
            format!("set {name:?} in the sandbox"),
            "take it out of `env` in containers.conf, or `proxies` in Docker's config.json",
        )
    } else if container.has_host_network() {
        ("give the sandbox the host's network".into(), "take `netns` out of containers.conf")
    } else {
        return Ok(());
    };
    let message = format!("the engine's configuration would {addition}");
    Err(Error::new(ErrorCode::Unsupported, message).with_hint(hint))
}
