//! Which instance of an engine a sandbox or a snapshot is in.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::backends::container::Container;
use crate::backends::container::plan::program;
use crate::profile::Profile;

/// The variables that choose a daemon or a store.
const DOCKER_VARIABLES: &[&str] = &[
    "DOCKER_HOST",
    "DOCKER_CONTEXT",
    "DOCKER_CONFIG",
    "DOCKER_CERT_PATH",
    "DOCKER_TLS",
    "DOCKER_TLS_VERIFY",
    "HOME",
];
const PODMAN_VARIABLES: &[&str] = &[
    "CONTAINER_HOST",
    "CONTAINER_CONNECTION",
    "CONTAINERS_CONF",
    "CONTAINERS_CONF_OVERRIDE",
    "CONTAINERS_STORAGE_CONF",
    "STORAGE_DRIVER",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_RUNTIME_DIR",
    "HOME",
];

/// Where the creator's engine was. A process with other settings would find no container, and take
/// that for a finished destroy.
#[derive(Serialize, Deserialize)]
pub struct Address {
    pub program: PathBuf,
    pub variables: BTreeMap<String, Option<String>>,
}

impl Address {
    /// The address that this process's environment chooses.
    pub fn chosen(kind: Container, profile: &Profile) -> Result<Self> {
        let program = program(kind, profile)?;
        let names = if kind == Container::Docker { DOCKER_VARIABLES } else { PODMAN_VARIABLES };
        let value = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mut variables: BTreeMap<_, _> =
            names.iter().map(|name| (name.to_string(), value(name))).collect();
        if kind == Container::Docker && value("DOCKER_HOST").or(value("DOCKER_CONTEXT")).is_none() {
            variables.insert("DOCKER_CONTEXT".into(), Some(current_docker_context()));
        }
        Ok(Self { program, variables })
    }
}

/// What `docker context use` has chosen.
fn current_docker_context() -> String {
    let chosen = || {
        let default = || Some(std::env::home_dir()?.join(".docker"));
        let dir = std::env::var_os("DOCKER_CONFIG")
            .filter(|dir| !dir.is_empty())
            .map(PathBuf::from)
            .or_else(default)?;
        let config: serde_json::Value =
            serde_json::from_slice(&fs::read(dir.join("config.json")).ok()?).ok()?;
        Some(config["currentContext"].as_str()?.to_owned()).filter(|name| !name.is_empty())
    };
    chosen().unwrap_or_else(|| "default".into())
}
