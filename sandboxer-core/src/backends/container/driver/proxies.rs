//! Keeping the proxies of Docker's `config.json`, and their passwords, out of containers.
//!
//! The client puts them in the environment of every container and build, and has no flag against
//! that. So it is run with another folder: links to all of the user's, but for that one file.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sandboxer_guest::error::Context;
use serde_json::Value;

use crate::Result;
use crate::backend::SandboxContext;
use crate::backend::kit::container::{CONFIG_FILE, without_proxies};
use crate::host::Tool;
use crate::state::remove_tree;

/// In the sandbox's folder, while a container is being created.
const FOLDER: &str = "docker-config";

/// The `docker` to create a container or to build with, if `docker` itself would add proxies. It has its folder
/// in `dir`.
pub fn client_without(docker: &Tool, dir: &Path, may_pull: bool) -> Result<Option<Tool>> {
    let variable = |wanted: &str| {
        docker.env.iter().find(|(name, _)| name == wanted).map(|(_, value)| PathBuf::from(value))
    };
    let home = variable("HOME").or_else(std::env::home_dir).unwrap_or_default();
    let theirs = variable("DOCKER_CONFIG").unwrap_or(home.join(".docker"));
    let config = fs::read(theirs.join(CONFIG_FILE)).unwrap_or_default();
    let Some(mut config) = without_proxies(&config) else { return Ok(None) };
    // A create pulls nothing, and so needs no copy of the logins.
    config.retain(|key, _| may_pull || key.eq_ignore_ascii_case("HttpHeaders"));

    let ours = dir.join(FOLDER);
    remove_tree(&ours)?;
    mirror(&theirs, &ours, config.into()).context(|| format!("cannot write {ours:?}"))?;
    let mut docker = docker.clone();
    docker.env.retain(|(name, _)| name != "DOCKER_CONFIG");
    docker.env.push(("DOCKER_CONFIG".into(), ours.into()));
    Ok(Some(docker))
}

fn mirror(theirs: &Path, ours: &Path, config: Value) -> io::Result<()> {
    fs::create_dir(ours)?;
    for entry in fs::read_dir(std::path::absolute(theirs)?)? {
        let entry = entry?;
        if entry.file_name() != CONFIG_FILE {
            std::os::unix::fs::symlink(entry.path(), ours.join(entry.file_name()))?;
        }
    }
    fs::write(ours.join(CONFIG_FILE), config.to_string())
}

pub fn remove_folder(context: &SandboxContext) -> Result<()> {
    remove_tree(&context.dir().join(FOLDER))
}
