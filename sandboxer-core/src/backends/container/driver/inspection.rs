//! Checking what an engine made. Its configuration can add to a container, and it can drop a flag
//! with no more than a warning.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Deserialize;

use super::diagnosis;
use super::engine::Engine;
use super::recipe::{self, STATE_LABEL};
use crate::backend::kit::container::OWN_VARIABLES;
use crate::backends::container::Container;
use crate::state::{ImageCommand, StateDir};
use crate::{Error, ErrorCode, Result, SandboxId};

const MAX_RETRIES: usize = 5;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Config {
    user: String,
    env: Option<Vec<String>>,
    working_dir: String,
    /// An image has a list. Podman gives a container's as one text.
    entrypoint: serde_json::Value,
    cmd: Option<Vec<String>>,
    volumes: Option<serde_json::Map<String, serde_json::Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Inspected {
    pub id: String,
    pub size: u64,
    name: String,
    /// The id of a container's image.
    pub image: String,
    pub repo_tags: Option<Vec<String>>,
    config: Option<Config>,
    /// Only an image has one.
    architecture: Option<String>,
    mounts: Vec<Mount>,
    host_config: HostConfig,
    #[serde(rename = "OCIRuntime")]
    podman_runtime: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Mount {
    r#type: String,
    source: String,
    destination: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct HostConfig {
    network_mode: String,
    pids_limit: Option<i64>,
    /// Only Podman has one.
    cgroup_manager: String,
}

impl Inspected {
    pub fn name(&self) -> &str {
        self.name.trim_start_matches('/')
    }

    pub fn user(&self) -> String {
        let user = self.config.as_ref().map(|config| config.user.as_str());
        user.filter(|user| !user.is_empty()).unwrap_or("root").into()
    }

    pub fn workdir(&self) -> &str {
        self.config.as_ref().map_or("", |config| &config.working_dir)
    }

    pub fn command(&self) -> Option<ImageCommand> {
        let Config { entrypoint, cmd, working_dir, .. } = self.config.as_ref()?;
        let entrypoint = Vec::deserialize(entrypoint).unwrap_or_default();
        ImageCommand::new(&entrypoint, cmd.as_deref().unwrap_or_default(), Some(working_dir))
    }

    fn env(&self) -> impl Iterator<Item = &String> {
        self.config.iter().flat_map(|config| config.env.iter().flatten())
    }

    fn variables(&self) -> impl Iterator<Item = &str> {
        self.env().map(|entry| entry.split_once('=').map_or(entry.as_str(), |(name, _)| name))
    }

    /// The names of the variables that the engine's configuration has added to those of `image`.
    pub fn variables_beyond<'a>(&'a self, image: &'a Self) -> impl Iterator<Item = &'a str> {
        self.variables().filter(|name| {
            !OWN_VARIABLES.contains(name) && image.variables().all(|known| known != *name)
        })
    }

    /// The absolute path of each `VOLUME`.
    pub fn volumes(&self) -> Vec<String> {
        let volumes = self.config.iter().flat_map(|config| config.volumes.iter().flatten());
        volumes.map(|(path, _)| format!("/{}", path.trim_start_matches('/'))).collect()
    }

    pub fn has_host_network(&self) -> bool {
        self.host_config.network_mode == "host"
    }

    pub fn limits_pids_without_systemd(&self) -> bool {
        self.host_config.pids_limit > Some(0) && self.host_config.cgroup_manager != "systemd"
    }

    /// The host's path of a folder or a volume that is mounted in it.
    pub fn first_mount(&self) -> Option<&str> {
        let is_stored = |mount: &&Mount| matches!(mount.r#type.as_str(), "bind" | "volume");
        self.mounts.iter().find(is_stored).map(|mount| mount.source.as_str())
    }

    /// The paths in it that a commit leaves out.
    pub fn mount_points(self) -> Vec<PathBuf> {
        let paths: BTreeSet<_> = self.mounts.into_iter().map(|mount| mount.destination).collect();
        paths.into_iter().collect()
    }
}

async fn inspect<const N: usize>(engine: &Engine, args: &[&str]) -> Result<[Inspected; N]> {
    let listed = serde_json::from_str::<Vec<Inspected>>(&engine.run(args).await?);
    listed.ok().and_then(|listed| listed.try_into().ok()).ok_or_else(|| {
        Error::new(
            ErrorCode::BackendFailed,
            format!("cannot read what the engine says to {args:?}"),
        )
    })
}

/// Describes an image, if the engine has it.
pub async fn image(engine: &Engine, name: &str) -> Result<Option<Inspected>> {
    match inspect(engine, &["image", "inspect", name]).await {
        Err(error) if diagnosis::is_missing(&error) => Ok(None),
        inspected => inspected.map(|[image]| Some(image)),
    }
}

pub async fn container(engine: &Engine, name: &str) -> Result<Inspected> {
    inspect(engine, &["container", "inspect", name]).await.map(|[container]| container)
}

/// The tags that the engine has in a repository.
pub async fn tags(engine: &Engine, repository: &str) -> Result<BTreeSet<String>> {
    let mut retries = 0..MAX_RETRIES;
    let names = loop {
        match engine.run(["images", "--format={{.Repository}}:{{.Tag}}", repository]).await {
            // Podman fails if an image is removed while it lists them.
            Err(error) if diagnosis::is_missing(&error) && retries.next().is_some() => {}
            listed => break listed?,
        }
    };
    // Podman also lists the other names of those images.
    let tags = names.lines().filter_map(|name| name.strip_prefix(repository)?.strip_prefix(':'));
    Ok(tags.map(Into::into).collect())
}

/// A new container and its image, unless either cannot be used at all.
pub async fn with_image(
    engine: &Engine,
    name: &str,
    image: &str,
) -> Result<(Inspected, Inspected)> {
    // In one command, since Podman takes long to start. Then a container can hide an image's name.
    let [container, mut inspected] = inspect(engine, &["inspect", name, image]).await?;
    if inspected.architecture.is_none() {
        [inspected] = inspect(engine, &["image", "inspect", image]).await?;
    }
    // Podman fills in such an entry from its own environment, which is the caller's (CVE-2026-57231).
    if let Some(name) = inspected.env().find(|entry| !entry.contains('=')) {
        let message = format!("the image asks for {name:?} from the host's environment");
        return Err(Error::new(ErrorCode::Unsupported, message)
            .with_hint("give every ENV of the image a value"));
    }
    if engine.kind == Container::Docker && container.podman_runtime.is_some() {
        let message = "this `docker` is Podman under another name, which needs other flags";
        return Err(
            Error::new(ErrorCode::BackendUnavailable, message).with_hint("use the podman backend")
        );
    }
    Ok((container, inspected))
}

/// The sandboxes that have a container with the state directory's label, and that it does not hold.
///
/// Copies of one machine, as in CI, can have the same label and share an engine. So a container that
/// has not stopped counts only if it was made from this very boot and pid namespace.
pub async fn strays(engine: &Engine, state: &StateDir) -> BTreeSet<SandboxId> {
    let ours = format!("--filter=label={STATE_LABEL}={}", state.label());
    let list = async |narrower: &[&str]| -> BTreeSet<SandboxId> {
        let names =
            engine.run([&["ps", "--all", "--format={{.Names}}", &ours], narrower].concat()).await;
        // A container that someone made from an image of ours has the labels too, but not the name.
        let names = names.iter().flat_map(|names| names.lines());
        let ids = names.filter_map(|name| {
            name.strip_suffix("-setup").or(name.strip_suffix("-next")).unwrap_or(name).parse().ok()
        });
        ids.filter(|id| !state.has_sandbox(id)).collect()
    };
    if list(&[]).await.is_empty() {
        return BTreeSet::new();
    }
    let from_here = format!("--filter=label={}", recipe::pid_scope_label());
    &list(&["--filter=status=exited"]).await | &list(&[&from_here]).await
}
