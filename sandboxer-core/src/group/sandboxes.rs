//! From what is known of a service to the create of its sandbox.

use std::path::Path;

use sandboxer_guest::plan::WORKDIR;
use serde_json::{Value, json};

use super::images::ServiceImage;
use super::spec::ServiceSpec;
use super::volumes::Storage;
use super::wiring::Wiring;
use crate::model::format_duration;
use crate::profile::{Limits, NetworkMode, Profile, Pull, WorkspaceMode};
use crate::state::{CommandOptions, Service};
use crate::{Error, ErrorCode, Result};

/// Fails if a group's profile has a key that only a compose file can set for its services.
pub fn check_profile(profile: &Profile) -> Result<()> {
    let keys = [
        (
            "backend",
            !matches!(profile.backend.as_str(), "auto" | "namespace") || profile.has_ssh_host(),
        ),
        ("image", profile.image.is_some()),
        ("build", profile.build.is_some()),
        ("command", profile.command.is_some()),
        ("user", profile.user.is_some()),
        ("setup", !profile.setup.is_empty()),
        ("workspace.dir", profile.workspace.dir.is_some()),
        ("workspace.mode", profile.workspace.mode != WorkspaceMode::Copy),
    ];
    match keys.into_iter().find(|(_, is_set)| *is_set) {
        Some((key @ "backend", _)) => Err(profile
            .mistake(key, "a group runs on the namespace backend")
            .with_hint("compose-ssh runs a compose file on an engine")),
        Some((key, _)) => Err(profile.mistake(key, "is for the compose file to say, in a group")),
        None => Ok(()),
    }
}

/// Fails unless the profile grants what a service asks of the host.
pub fn check_grants(service: &ServiceSpec, profile: &Profile) -> Result<()> {
    if !service.networking.is_the_hosts || profile.network.mode == NetworkMode::Open {
        return Ok(());
    }
    let message = format!(
        "the compose file asks for the host's network, with `network_mode` in {:?}",
        service.name
    );
    Err(Error::new(ErrorCode::Unsupported, message)
        .with_hint("take that out, and list what it needs of the host in network.host_ports"))
}

/// All that goes into one service's sandbox.
pub struct Parts<'a> {
    pub number: usize,
    pub spec: &'a ServiceSpec,
    pub image: &'a ServiceImage,
    pub wiring: &'a Wiring,
    pub storage: &'a Storage,
}

impl Parts<'_> {
    pub fn service(&self, group: &str) -> Service {
        let Self { number, spec, image, wiring, storage } = self;
        Service {
            group: group.into(),
            name: spec.name.clone(),
            number: *number as u32,
            hostname: spec.networking.hostname.clone(),
            addresses: wiring.addresses.clone(),
            peers: wiring.peers.clone(),
            hosts: wiring.hosts.clone(),
            volumes: storage.volumes.clone(),
            folders: storage.folders.clone(),
            command: CommandOptions {
                cwd: image.workdir.clone(),
                has_stdin: spec.has_stdin,
                has_terminal: spec.has_terminal,
                restart: spec.restart,
            },
        }
    }

    /// What the service changes in the group's profile.
    pub fn overrides(&self, profile: &Profile) -> Value {
        let Self { spec, image, .. } = self;
        let workspace = Some(image.workdir.as_path()).filter(|dir| dir.parent().is_some());
        let workspace = workspace.unwrap_or(WORKDIR.as_ref());
        // What is mounted over a part of the repo takes that part's place.
        let covered = spec
            .mounts
            .iter()
            .filter_map(|mount| Path::new(&mount.target).strip_prefix(workspace).ok());
        let covered =
            covered.filter(|below| !below.as_os_str().is_empty() && self.storage.repo.is_some());
        let covered = covered
            .map(|below| format!("/{}", crate::build::Wanted::literal(&below.to_string_lossy())));
        let exclude: Vec<_> = profile.workspace.exclude.iter().cloned().chain(covered).collect();
        json!({
            "image": image.digest,
            "pull": Pull::Never,
            "user": spec.user,
            "command": image.argv,
            "env": spec.env,
            "capabilities": ([&profile.capabilities[..], &spec.capabilities].concat()),
            // Its own time starts once the whole group is up.
            "ttl": format_duration(profile.max_ttl),
            "workspace": { "dir": workspace, "exclude": exclude },
            "limits": lowest(&spec.limits, &profile.limits),
            "network": self.network(profile),
        })
    }

    fn network(&self, profile: &Profile) -> Value {
        match profile.network.mode {
            _ if self.spec.networking.is_the_hosts => json!({}),
            _ if !self.wiring.has_way_out => {
                json!({ "mode": NetworkMode::None, "allow": [], "host_ports": [] })
            }
            // Its peers reach it only in a network of its own.
            NetworkMode::Open => json!({ "mode": NetworkMode::Internet }),
            _ => json!({}),
        }
    }
}

/// The profile's limits hold for each service, whatever that asks.
fn lowest(asked: &Limits, most: &Limits) -> Limits {
    Limits {
        memory: asked.memory.into_iter().chain(most.memory).min(),
        cpus: asked.cpus.into_iter().chain(most.cpus).reduce(f64::min),
        pids: asked.pids.into_iter().chain(most.pids).min(),
        shm: asked.shm.into_iter().chain(most.shm).min(),
        ..most.clone()
    }
}
