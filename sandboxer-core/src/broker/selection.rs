//! Which backend a profile gets, and whether that backend can do all that the profile asks.

use crate::backend::{Backend, Capability, Plan};
use crate::model::unsupported;
use crate::profile::{IdsChoice, Limits, MainCommand, NetworkMode, Profile, WorkspaceMode};
use crate::{Error, ErrorCode, Result};

/// The backends to try, in order. A later one is tried only if those before it are unavailable.
pub fn candidates(profile: &Profile) -> Vec<&str> {
    match profile.backend.as_str() {
        "auto" if profile.has_ssh_host() => vec!["compose-ssh"],
        "auto" if profile.image.is_some() => vec!["namespace"],
        "auto" => vec!["namespace", "bwrap"],
        name => vec![name],
    }
}

/// The network while `setup` runs.
pub fn setup_network(profile: &Profile) -> NetworkMode {
    profile.network.setup_mode.filter(|_| !profile.setup.is_empty()).unwrap_or(profile.network.mode)
}

/// Enforce or refuse. Consent to no isolation also waives the network mode, which is part of it.
pub fn check(backend: &dyn Backend, profile: &Profile, allow_unisolated: bool) -> Result<()> {
    let (name, can) = (backend.name(), |capability| backend.capabilities().contains(&capability));
    let isolates = can(Capability::Isolation);
    if !isolates && !allow_unisolated {
        let message =
            format!("the {name} backend has no isolation: its commands run on this host, as you");
        return Err(Error::new(ErrorCode::Unsupported, message).with_hint(
            "choose another backend, or consent with `allow_unisolated` (`--allow-unisolated`)",
        ));
    }

    let modes = [profile.network.mode, setup_network(profile)];
    let mode = profile.workspace.mode;
    let needs = [
        ("image", "run an image", profile.image.is_some(), can(Capability::Images)),
        ("user", "run as another user", profile.user.is_some(), can(Capability::Accounts)),
        ("command", "run commands", profile.command.is_some(), can(Capability::OwnerExec)),
        (
            "command",
            "run an image's command",
            profile.command == Some(MainCommand::Image),
            can(Capability::Images),
        ),
        (
            "workspace.dir",
            "put the workspace in another folder",
            profile.workspace.dir.is_some(),
            can(Capability::WorkspaceDir),
        ),
        ("setup", "run commands", !profile.setup.is_empty(), can(Capability::OwnerExec)),
        (
            "read_only",
            "show host paths read-only",
            !profile.read_only.is_empty(),
            can(Capability::HostPaths),
        ),
        (
            "toolchains",
            "show the host's toolchains",
            !profile.toolchains.is_empty(),
            can(Capability::HostPaths),
        ),
        ("mounts", "mount host paths", !profile.mounts.is_empty(), can(Capability::HostPaths)),
        (
            "workspace.mode",
            "bind a folder of the host",
            mode == WorkspaceMode::Bind,
            can(Capability::BindWorkspace),
        ),
        (
            "workspace.mode",
            "layer a workspace",
            mode == WorkspaceMode::Layered,
            can(Capability::Layers),
        ),
        ("limits", "enforce limits", profile.limits != Limits::default(), can(Capability::Limits)),
        (
            "network.mode",
            "enforce an allowlist",
            modes.contains(&NetworkMode::Allowlist),
            can(Capability::Gateway) && can(Capability::NoNetwork),
        ),
        (
            "network.mode",
            "keep the internet apart from the host and its network",
            modes.contains(&NetworkMode::Internet),
            can(Capability::Gateway) && can(Capability::NoNetwork),
        ),
        (
            "network.ca_files",
            "add certificates",
            !profile.network.ca_files.is_empty(),
            isolates && can(Capability::OwnerExec),
        ),
        (
            "network.mode",
            "switch the network off",
            isolates && modes.contains(&NetworkMode::None),
            can(Capability::NoNetwork),
        ),
        (
            "network.setup_mode",
            "change the network after setup",
            isolates && modes[0] != modes[1],
            can(Capability::SetupNetwork),
        ),
        (
            "network.host_ports",
            "show ports of the host",
            !profile.network.host_ports.is_empty(),
            can(Capability::Gateway),
        ),
    ];
    match needs.iter().find(|(_, _, asked, possible)| *asked && !possible) {
        Some(("network.mode", what, ..)) => Err(unsupported(name, what).with_hint(
            "choose another backend; this one's only `network.mode` is \"open\", which filters nothing",
        )),
        Some((key @ ("read_only" | "toolchains" | "mounts" | "workspace.mode"), what, ..)) if name == "namespace" => {
            Err(unsupported(name, &format!("{what} in an image"))
                .with_hint(format!("change `{key}` in the profile, or leave out `image`")))
        }
        Some(("user", what, ..)) if name == "namespace" => {
            Err(unsupported(name, &format!("{what} with no image"))
                .with_hint("name an `image`, or leave out `user`"))
        }
        Some((key, what, ..)) => Err(unsupported(name, what)
            .with_hint(format!("change `{key}` in the profile, or choose another backend"))),
        None => Ok(()),
    }
}

/// Refuses the privileges that the profile asks for and the backend's plan does not give.
pub fn check_plan(backend: &str, profile: &Profile, plan: &Plan) -> Result<()> {
    let refuse = |key: &str, what: &str| {
        let hint = format!("change `{key}` in the profile, or choose podman or docker");
        Err(unsupported(backend, what).with_hint(hint))
    };
    let is_given = |name: &String| plan.capabilities.iter().any(|it| it == name || it == "ALL");
    if let Some(name) = profile.capabilities.iter().find(|name| !is_given(name)) {
        return refuse("capabilities", &format!("give this sandbox the capability {name}"));
    }
    if profile.ids != IdsChoice::Auto && profile.ids != plan.ids.into() {
        let what = format!("give this sandbox ids = \"{}\"", profile.ids);
        return Err(
            unsupported(backend, &what).with_hint("leave out `ids`, or use an image on namespace")
        );
    }
    if profile.setuid && !plan.setuid {
        return refuse("setuid", "let set-user-id programs work in this sandbox");
    }
    Ok(())
}
