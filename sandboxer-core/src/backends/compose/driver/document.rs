//! Turning a vetted compose file into the one that is brought up.

use std::path::Path;

use sandboxer_guest::plan::{CONTAINER_GUEST, WORKDIR};
use serde_json::{Value, json};

use super::flavour::Flavour;
use crate::backend::SandboxContext;
use crate::backend::kit::container::{DEFAULT_IMAGE, guest_args};
use crate::compose::vetting::OPEN_NETWORK;
use crate::compose::{entries, items, yaml};
use crate::model::printable;
use crate::profile::{NetworkMode, REMOTE_PIDS};
use crate::{Error, Result};

pub const OWN_SERVICE: &str = "sandbox";

pub fn parse(text: &[u8]) -> Result<Value> {
    let parsed = yaml::parse(text).and_then(|document| match yaml::has_tags(&document) {
        // What such a tag wraps would go unseen.
        true => Err(Error::invalid("it has a YAML tag, such as !reset")),
        false => Ok(document),
    });
    parsed.map_err(|error| error.because("the compose file cannot be read"))
}

/// The compose file of a repo that has no compose file.
pub fn of_one_service() -> Value {
    json!({ "services": { OWN_SERVICE: { "image": DEFAULT_IMAGE, "hostname": "sandbox" } } })
}

/// The service that commands run in.
pub fn choose(document: &Value, wanted: Option<&str>) -> Result<String> {
    let names: Vec<_> = document["services"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, _)| name.as_str())
        .collect();
    let chosen = match (wanted, &names[..]) {
        (None, [only]) => Some(*only),
        (None, _) => [OWN_SERVICE, "default"].into_iter().find(|name| names.contains(name)),
        (Some(name), _) => names.contains(&name).then_some(name),
    };
    chosen.map(Into::into).ok_or_else(|| {
        let message = format!(
            "which service should commands run in? The compose file has {}",
            printable(&names.join(", "))
        );
        Error::invalid(message).with_hint("name one of them in compose-ssh.service")
    })
}

/// Doubles each `$`, so that Compose takes the text as it is.
pub fn escape(value: &mut Value) {
    match value {
        Value::String(text) => *text = text.replace('$', "$$"),
        Value::Array(items) => items.iter_mut().for_each(escape),
        Value::Object(fields) => fields.values_mut().for_each(escape),
        _ => {}
    }
}

/// Lets no service wait for `ours`, which is started last, by the shim, and has no health to wait for.
fn drop_needs_of(ours: &str, document: &mut Value) {
    let mut aliases = Vec::new();
    for (_, service) in entries(&mut document["services"]) {
        match service.get_mut("depends_on") {
            Some(Value::Object(needs)) => _ = needs.remove(ours),
            Some(Value::Array(needs)) => needs.retain(|need| need != ours),
            _ => {}
        }
        // A link is a dependency too, and may give another name.
        if let Some(Value::Array(links)) = service.get_mut("links") {
            links.retain(|link| {
                let mut parts = link.as_str().unwrap_or_default().split(':');
                let is_ours = parts.next() == Some(ours);
                aliases.extend(parts.next().filter(|_| is_ours).map(Value::from));
                !is_ours
            });
        }
    }
    let service = &mut document["services"][ours];
    if aliases.is_empty() || service.get("network_mode").is_some() {
        return;
    }
    let networks = Some(networks_of(service)).filter(|networks| !networks.is_empty());
    service["networks"] = networks.map_or(json!({ "default": {} }), Into::into);
    for (_, network) in entries(&mut service["networks"]) {
        let own = network["aliases"].as_array().into_iter().flatten();
        network["aliases"] = own.chain(&aliases).cloned().collect();
    }
}

/// Writes each bind that needs an SELinux label in the short form, the only one in which every flavour takes that.
/// The label is always the shared one, since the sandbox has the whole workspace too.
pub fn label_binds(document: &mut Value) {
    for (_, service) in entries(&mut document["services"]) {
        for volume in items(service.get_mut("volumes")) {
            if let (Some(_), Some(source), Some(target)) = (
                volume.pointer("/bind/selinux"),
                volume["source"].as_str(),
                volume["target"].as_str(),
            ) {
                let mode = if volume["read_only"] == true { "ro" } else { "rw" };
                *volume = format!("{source}:{target}:{mode},z").into();
            }
        }
    }
}

/// Puts the guest in place of the service's own program. Gives the user that the service names.
pub fn install_guest(
    document: &mut Value,
    name: &str,
    context: &SandboxContext,
    (workspace, workdir): (&Path, &Path),
    guest: &Path,
) -> Option<String> {
    drop_needs_of(name, document);
    for (other, service) in entries(&mut document["services"]) {
        if service.get("build").is_some() {
            // Under its own name, it would replace an image that others use.
            service["image"] = format!("{}:{other}", built_images(context)).into();
        }
    }
    let service = &mut document["services"][name];
    let profile = context.profile();
    let user = service.get("user").map(|user| user.as_str().map_or(user.to_string(), Into::into));
    let is_in_the_way = |volume: &Value| {
        [WORKDIR, CONTAINER_GUEST, workdir.to_str().unwrap_or_default()]
            .contains(&volume["target"].as_str().unwrap_or_default().trim_end_matches('/'))
    };
    let mut volumes: Vec<_> = service["volumes"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|it| !is_in_the_way(it))
        .cloned()
        .collect();
    let mut own = json!([
        { "type": "bind", "source": workspace, "target": workdir, "bind": { "selinux": "z" } },
        { "type": "bind", "source": guest, "target": CONTAINER_GUEST, "read_only": true, "bind": { "selinux": "z" } },
    ]);
    escape(&mut own);
    volumes.extend(own.as_array().into_iter().flatten().cloned());
    let capabilities: Vec<Value> = context
        .plan()
        .capabilities
        .iter()
        .map(|name| name.as_str().into())
        .chain(service["cap_add"].as_array().into_iter().flatten().cloned())
        .collect();

    let mut changes = json!({
        "entrypoint": [CONTAINER_GUEST], "command": guest_args(context, REMOTE_PIDS),
        "user": "0:0", "working_dir": "/", "init": false, "stdin_open": true, "tty": false, "read_only": false,
        "healthcheck": { "disable": true }, "stop_grace_period": "0s", "logging": { "driver": "none" },
        "cap_drop": ["ALL"], "cap_add": capabilities, "security_opt": Vec::from_iter((!context.plan().setuid).then_some("no-new-privileges:true")), "volumes": volumes,
        "image": profile.image.as_ref().map(|image| image.replace('$', "$$")),
        "mem_limit": profile.limits.memory, "memswap_limit": profile.limits.memory, "shm_size": profile.limits.container_shm(),
        "cpus": profile.limits.cpus, "pids_limit": profile.limits.pids,
    });
    let fields = service.as_object_mut()?;
    fields.extend(
        entries(&mut changes)
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.clone(), value.take())),
    );
    let has_limits = profile.limits.for_kernel() != Default::default();
    fields.retain(|key, value| {
        !(value.is_null()
            || key == "build" && profile.image.is_some()
            || key == "deploy" && has_limits)
    });
    user
}

/// Gives each service but `exempt` the default cap on processes, unless the file has a lower one.
pub fn cap_processes(document: &mut Value, exempt: Option<&str>, flavour: Flavour) {
    for (name, service) in entries(&mut document["services"]) {
        if Some(name.as_str()) == exempt {
            continue;
        }
        // To an engine, 0 and -1 mean no limit.
        let own = ["/pids_limit", "/deploy/resources/limits/pids"]
            .into_iter()
            .filter_map(|pointer| service.pointer(pointer))
            .filter_map(|value| value.as_u64().or_else(|| value.as_str()?.parse().ok()))
            .filter(|pids| *pids > 0);
        let pids = own.fold(u64::from(REMOTE_PIDS), u64::min);
        service["pids_limit"] = pids.into();
        // Compose refuses a service in which the two differ. Its first version knows only the one.
        if let Some(Value::Object(limits)) = service.pointer_mut("/deploy/resources/limits")
            && (flavour != Flavour::Standalone || limits.contains_key("pids"))
        {
            limits.insert("pids".into(), pids.into());
        }
    }
}

pub fn built_images(context: &SandboxContext) -> String {
    format!("localhost/sandboxer-build/{}", context.id())
}

/// Unless the mode is `open` throughout, the project's networks lead nowhere else.
pub fn close_networks(
    document: &mut Value,
    name: &str,
    context: &SandboxContext,
    flavour: Flavour,
) {
    let modes = [context.network(), context.profile().network.mode];
    if modes == [NetworkMode::Open; 2] {
        return;
    }
    let is_ever_open = modes.contains(&NetworkMode::Open);
    if !is_ever_open && entries(&mut document["services"]).count() == 1 {
        document["services"][name]["network_mode"] = "none".into();
        document["services"][name].as_object_mut().map(|fields| fields.remove("networks"));
        document.as_object_mut().map(|top| top.remove("networks"));
        return;
    }

    for (other, service) in entries(&mut document["services"])
        .filter(|(_, service)| service.get("network_mode").is_none())
    {
        let networks = Some(networks_of(service)).filter(|networks| !networks.is_empty());
        if other != name {
            // A raw socket could send to the host's own addresses, through the bridge.
            let mut dropped = service["cap_drop"].as_array().cloned().unwrap_or_default();
            if !dropped.contains(&"NET_RAW".into()) && !asks_for_raw_sockets(service) {
                dropped.push("NET_RAW".into());
            }
            service["cap_drop"] = dropped.into();
        }
        service["networks"] = networks.map_or(json!({ "default": {} }), Into::into);
        if is_ever_open && other == name {
            service["networks"][OPEN_NETWORK] = json!({});
        } else if flavour.is_docker() {
            // Its resolver would otherwise pass names on to the host's, even from an internal network.
            service["dns"] = json!(["0.0.0.0"]);
        }
    }
    document["networks"]["default"] = json!({});
    for (_, network) in entries(&mut document["networks"]) {
        network["internal"] = true.into();
        if flavour.is_docker() {
            // The host would otherwise have an address on it.
            network["driver_opts"] = json!({ "com.docker.network.bridge.inhibit_ipv4": "true" });
        }
    }
    if is_ever_open {
        document["networks"][OPEN_NETWORK] = json!({});
    }
}

/// Whether a service adds `NET_RAW`, which takes `allow_privileged`.
fn asks_for_raw_sockets(service: &Value) -> bool {
    service["cap_add"].to_string().contains("NET_RAW")
}

/// The networks that a service names, whether as a list or as a mapping.
pub fn networks_of(service: &Value) -> serde_json::Map<String, Value> {
    match &service["networks"] {
        Value::Array(names) => {
            names.iter().filter_map(|name| Some((name.as_str()?.into(), json!({})))).collect()
        }
        other => other.as_object().cloned().unwrap_or_default(),
    }
}
