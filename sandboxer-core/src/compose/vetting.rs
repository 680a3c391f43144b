//! What a compose file may ask for. A key that is not known to be harmless counts as privilege.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::forms::{absolute, long_volume};
use super::{entries, items};
use crate::model::printable;
use crate::{Error, ErrorCode, Result};

/// On `compose-ssh`: the network with a way out, for a sandbox that is open only during or only after its `setup`.
pub const OPEN_NETWORK: &str = "sandboxer-open";

const HARMLESS: &str = "attach build cap_drop command configs cpu_count cpu_percent cpu_period cpu_quota cpu_shares cpus \
    depends_on deploy dns dns_opt dns_search domainname entrypoint env_file environment expose extra_hosts group_add \
    healthcheck hostname init labels links mem_limit mem_reservation memswap_limit networks pids_limit platform \
    profiles pull_policy read_only secrets shm_size stdin_open stop_grace_period stop_signal tmpfs tty ulimits user \
    volumes working_dir";
const HARMLESS_IN_A_BUILD: &str =
    "args context dockerfile dockerfile_inline labels no_cache pull shm_size target";

/// These would clash with another sandbox, outlast this one, or show it to the host's network.
const DROPPED: [&str; 5] = ["container_name", "develop", "logging", "ports", "restart"];

/// What these could do to an engine's host, they cannot in a group. It reads them itself, and refuses what it
/// cannot honour.
const LEFT_TO_A_GROUP: &str =
    "cap_add container_name deploy image ipam network_mode networks restart";

/// What is to run the file, and what the profile grants it there.
#[derive(Clone, Copy)]
pub enum Runner {
    /// Compose, on the SSH host.
    Engine { allows_privilege: bool, allows_host_paths: bool },
    /// A group, which has no privilege to give.
    Group { allows_host_paths: bool },
}

/// A folder or a file of the workspace that a service has mounted.
struct Bind {
    /// `None` for a secret or a config, which any may have.
    service: Option<String>,
    path: PathBuf,
    is_writable: bool,
}

pub struct Vetting<'a> {
    runner: Runner,
    /// The folder that the file may read.
    pub workspace: &'a Path,
    /// The folder of the compose file.
    base: &'a Path,
    /// Paths in the workspace, on the way to which there must be no link.
    pub paths: Vec<PathBuf>,
    binds: Vec<Bind>,
    pub warnings: Vec<String>,
}

fn is_one_of(list: &str, key: &str) -> bool {
    key.starts_with("x-") && !key.starts_with("x-podman")
        || list.split_whitespace().any(|word| word == key)
}

pub fn is_nothing(value: &Value) -> bool {
    matches!(value, Value::Null | Value::Bool(false))
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(Map::is_empty)
}

/// The error for a key that a group does not have.
pub fn not_honoured(what: &str) -> Error {
    Error::new(ErrorCode::Unsupported, format!("a group cannot honour {}", printable(what)))
        .with_hint("take that out of the compose file, or run it on the compose-ssh backend")
}

fn refuse(what: String, key: &str, host: &str) -> Error {
    Error::new(ErrorCode::Unsupported, format!("the compose file asks for {}", printable(&what)))
        .with_hint(format!("take that out, or set {key} = true if you trust the file with {host}"))
}

impl<'a> Vetting<'a> {
    pub fn new(runner: Runner, workspace: &'a Path, base: &'a Path) -> Self {
        Self { runner, workspace, base, paths: Vec::new(), binds: Vec::new(), warnings: Vec::new() }
    }

    fn is_for_a_group(&self) -> bool {
        matches!(self.runner, Runner::Group { .. })
    }

    fn is_left_to_a_group(&self, key: &str) -> bool {
        self.is_for_a_group() && is_one_of(LEFT_TO_A_GROUP, key)
    }

    fn privilege(&mut self, what: String) -> Result<()> {
        match self.runner {
            Runner::Group { .. } => return Err(not_honoured(&what)),
            Runner::Engine { allows_privilege: false, .. } => {
                let what = format!("privilege: {what}");
                return Err(refuse(what, "compose-ssh.allow_privileged", "the SSH host"));
            }
            Runner::Engine { .. } => {}
        }
        self.warnings.push(format!(
            "isolation and the network mode may not hold: the compose file has {}",
            printable(&what)
        ));
        Ok(())
    }

    pub fn host_path(&self, what: String) -> Result<()> {
        match self.runner {
            Runner::Engine { allows_host_paths: false, .. } => {
                Err(refuse(what, "compose-ssh.allow_host_paths", "the SSH host"))
            }
            Runner::Group { allows_host_paths: false } => {
                Err(refuse(what, "group.allow_host_paths", "your files"))
            }
            _ => Ok(()),
        }
    }

    /// Makes `value` an absolute path, and gives that if it is in the workspace.
    fn path(&mut self, value: &mut Value, base: &Path) -> Result<Option<PathBuf>> {
        let text = value.as_str().unwrap_or("$");
        let path = absolute(base, text);
        // Compose gives these a meaning.
        let is_unclear = text.starts_with('~') || text.contains(['$', ':']);
        if is_unclear && !self.is_for_a_group() || !path.starts_with(self.workspace) {
            let place = if self.is_for_a_group() { "its folder" } else { "the workspace" };
            return self.host_path(format!("a path outside {place}: {value}")).map(|()| None);
        }
        *value = path.to_string_lossy().into();
        self.paths.push(path.clone());
        Ok(Some(path))
    }

    /// Checks the file as it is written. Compose reads these paths as it resolves it, and leaves no trace.
    pub fn written(&mut self, document: &mut Value) -> Result<()> {
        self.keys(document)?;
        self.path(&mut ".env".into(), self.base)?;
        if document.get("include").is_some() {
            self.host_path("another file, with `include`".into())?;
        }
        for (name, service) in document.get_mut("services").into_iter().flat_map(entries) {
            if service.get("extends").is_some_and(|extends| extends.get("file").is_some()) {
                self.host_path(format!("another file, with `extends` in {name:?}"))?;
            }
            self.files_of(service)?;
        }
        Ok(())
    }

    /// Podman's Compose expands variables in keys too, so such a one could become any other.
    fn keys(&mut self, value: &Value) -> Result<()> {
        let fields = value.as_object().into_iter().flatten();
        for (key, _) in fields.clone().filter(|(key, _)| key.contains('$') || *key == OPEN_NETWORK)
        {
            self.privilege(format!("the key {key:?}"))?;
        }
        let items = value.as_array().into_iter().flatten();
        fields.map(|(_, value)| value).chain(items).try_for_each(|value| self.keys(value))
    }

    fn files_of(&mut self, service: &mut Value) -> Result<()> {
        for key in ["env_file", "label_file"] {
            for item in items(service.get_mut(key)) {
                self.path(
                    if item.get("path").is_some() { &mut item["path"] } else { item },
                    self.base,
                )?;
            }
        }
        Ok(())
    }

    /// Checks and normalises the file as Compose has resolved it.
    pub fn resolved(&mut self, document: &mut Value) -> Result<()> {
        if !self.is_for_a_group() {
            self.keys(document)?;
        }
        if let Some(top) = document.as_object_mut() {
            top.retain(|key, _| !key.starts_with("x-") && key != "name" && key != "version");
        }
        for (section, members) in entries(document) {
            for (name, member) in entries(members) {
                let mut fields = std::mem::take(member).as_object().cloned().unwrap_or_default();
                fields.retain(|_, value| !is_nothing(value) || value.is_array());
                match section.as_str() {
                    "services" => self.service(name, &mut fields)?,
                    "networks" | "volumes" | "secrets" | "configs" => {
                        self.resource(section, name, &mut fields)?
                    }
                    _ => self.privilege(format!("`{section}`"))?,
                }
                *member = fields.into();
                self.files_of(member)?;
            }
        }
        Ok(())
    }

    fn resource(
        &mut self,
        section: &str,
        name: &str,
        fields: &mut Map<String, Value>,
    ) -> Result<()> {
        if !fields.contains_key("external") {
            // Compose then names it after our project.
            fields.remove("name");
        }
        fields.remove("labels");
        for (key, value) in fields {
            match key.as_str() {
                "file" => {
                    if let Some(path) = self.path(value, self.base)? {
                        self.binds.push(Bind { service: None, path, is_writable: false });
                    }
                }
                "driver" if *value == "bridge" || *value == "local" => {}
                key if is_one_of("attachable content internal", key)
                    || self.is_left_to_a_group(key) => {}
                _ => self.privilege(format!("`{key}` in {section}.{name}"))?,
            }
        }
        Ok(())
    }

    fn service(&mut self, name: &str, fields: &mut Map<String, Value>) -> Result<()> {
        if fields.contains_key("ports") {
            let reached =
                if self.is_for_a_group() { "them" } else { "those of the sandbox's own service" };
            self.warnings.push(format!(
                "the ports of {name:?} are not published: `forward` reaches {reached}"
            ));
        }
        fields.retain(|key, _| !DROPPED.contains(&key.as_str()) || self.is_left_to_a_group(key));
        // With no value, one would be taken from the environment of the SSH login.
        let drop_unset = |variables: &mut Value| match variables {
            Value::Object(variables) => variables.retain(|_, value| !value.is_null()),
            Value::Array(variables) => {
                variables.retain(|it| it.as_str().is_some_and(|it| it.contains('=')))
            }
            _ => {}
        };
        for (key, value) in fields.iter_mut() {
            let text = value.as_str().unwrap_or_default();
            match key.as_str() {
                key if self.is_left_to_a_group(key) => {}
                "environment" => drop_unset(value),
                // Podman would take anything else for a flag.
                "image" if text.starts_with(|c: char| c.is_ascii_alphanumeric()) => {}
                "networks" if value.to_string().contains(OPEN_NETWORK) => {
                    self.privilege(format!("the network {OPEN_NETWORK} in {name:?}"))?
                }
                "labels" => *value = Value::Object(Map::new()),
                "network_mode" if text == "none" || text.starts_with("service:") => {}
                "security_opt"
                    if items(Some(value)).iter().all(|it| {
                        it.as_str().is_some_and(|it| it.starts_with("no-new-privileges"))
                    }) => {}
                "deploy" if value.pointer("/resources/reservations/devices").is_some() => {
                    self.privilege(format!("devices in {name:?}"))?
                }
                "deploy" => {
                    *value = serde_json::json!({ "resources": value.get("resources").cloned().unwrap_or(Map::new().into()) })
                }
                "volumes" => items(Some(value))
                    .iter_mut()
                    .try_for_each(|volume| self.volume(name, volume))?,
                "build" => {
                    self.build(name, value)?;
                    value.get_mut("args").into_iter().for_each(drop_unset);
                }
                key if is_one_of(HARMLESS, key) || is_nothing(value) => {}
                _ => self.privilege(format!("`{key}` in {name:?}"))?,
            }
        }
        Ok(())
    }

    fn build(&mut self, name: &str, build: &mut Value) -> Result<()> {
        if !build.is_object() {
            *build = serde_json::json!({ "context": build });
        }
        let mut context = build.get("context").cloned().unwrap_or(".".into());
        let folder = self.path(&mut context, self.base)?.unwrap_or_default();
        let mut dockerfile = build.get("dockerfile").cloned().unwrap_or("Dockerfile".into());
        let vetted = self.path(&mut dockerfile, &folder)?;
        build["context"] = context;
        let is_for_a_group = self.is_for_a_group();
        // Past a link, `..` would lead elsewhere than to what was vetted.
        if let Some(path) = vetted.filter(|_| is_for_a_group && build.get("dockerfile").is_some()) {
            self.paths.push(format!("{}.dockerignore", path.display()).into());
            build["dockerfile"] =
                path.strip_prefix(&folder).unwrap_or(&path).to_string_lossy().into();
        }
        entries(build)
            .filter(|(key, _)| {
                !(is_one_of(HARMLESS_IN_A_BUILD, key) || is_for_a_group && *key == "network")
            })
            .try_for_each(|(key, _)| self.privilege(format!("`build.{key}` in {name:?}")))
    }

    /// Checks a service's volume, and brings it into the long form.
    fn volume(&mut self, service: &str, volume: &mut Value) -> Result<()> {
        if let Some(text) = volume.as_str() {
            *volume = long_volume(text);
        }
        let is_name = |source: &Value| {
            source.as_str().is_some_and(|it| {
                it.starts_with(char::is_alphanumeric) && !it.contains(['/', '$', ','])
            })
        };
        let is_plain = |(key, value): (&String, &mut Value)| match key.as_str() {
            "bind" | "volume" | "tmpfs" => entries(value).all(|(key, value)| {
                is_one_of("create_host_path nocopy selinux size mode", key)
                    && !value.to_string().contains(',')
            }),
            key => is_one_of("type source target read_only consistency", key),
        };
        if !entries(volume).all(is_plain)
            || volume
                .get("target")
                .and_then(Value::as_str)
                .is_none_or(|target| target.contains([',', ':']))
        {
            return self.privilege(format!("an unusual volume in {service:?}"));
        }
        match volume["type"].as_str() {
            Some("bind") => {
                let is_writable = volume["read_only"] != true;
                if let Some(path) = self.path(&mut volume["source"], self.base)? {
                    self.binds.push(Bind { service: Some(service.into()), path, is_writable });
                }
                Ok(())
            }
            Some("volume" | "tmpfs") if volume.get("source").is_none_or(is_name) => Ok(()),
            _ => self.privilege(format!("an unusual volume in {service:?}")),
        }
    }

    /// A path is resolved when its service starts. By then, another that can write above it could have
    /// put a link to anywhere in its place. `ours` runs nothing until all have started, unless it `restarts`.
    pub fn no_bind_can_be_swapped(&self, ours: &str, restarts: bool) -> Result<()> {
        for inner in &self.binds {
            let is_above = |outer: &&Bind| {
                outer.is_writable
                    && outer.service.as_deref() != Some(ours)
                    && outer.path != inner.path
                    && inner.path.starts_with(&outer.path)
            };
            let writer =
                self.binds.iter().find(is_above).and_then(|outer| outer.service.as_deref());
            let is_ours = inner.service.as_deref().is_none_or(|service| service == ours);
            let writer =
                writer.or((restarts && is_ours && inner.path != self.workspace).then_some(ours));
            if let Some(writer) = writer {
                let below = inner.path.strip_prefix(self.workspace).unwrap_or(&inner.path);
                self.host_path(format!("a mount of {below:?}, which {writer:?} could replace with a link to any path of the host"))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vet(yaml: &str) -> Result<Value> {
        let runner = Runner::Engine { allows_privilege: false, allows_host_paths: false };
        let mut vetting = Vetting::new(runner, "/w".as_ref(), "/w".as_ref());
        let mut document = crate::compose::yaml::parse(yaml.as_bytes())?;
        vetting.written(&mut document.clone())?;
        vetting.resolved(&mut document)?;
        vetting.no_bind_can_be_swapped("a", false).map(|()| document)
    }

    #[test]
    fn each_way_to_the_host_is_refused() {
        let services = "privileged: true|cap_add: [SYS_ADMIN]|pid: host|network_mode: host|network_mode: 'container:x'|devices: [/dev/kvm]|\
            security_opt: ['seccomp:unconfined']|volumes_from: ['container:x']|from_the_future: 1|<<: {privileged: true}|\
            volumes: ['/:/host']|volumes: ['./../x:/x']|volumes: ['~/.ssh:/x']|volumes: ['${A:-/}:/x']|volumes: [{type: bind, source: /etc, target: /x}]|\
            volumes: [{type: volume, source: /etc, target: /x}]|env_file: /etc/shadow|env_file: [{path: ../x}]|extends: {file: x.yml, service: b}|\
            build: /|build: {context: ., dockerfile: /etc/shadow}|build: {context: ., network: host}|build: 'https://a.org/x.git'|\
            image: --privileged|'x-$${U:-podman.rootfs}': /|volumes: [{type: volume, source: v, target: /x, _vol: {}}]|\
            networks: [sandboxer-open]";
        let others = "include: [x.yml]|volumes: {v: {driver_opts: {device: /}}}|networks: {n: {external: true}}|networks: {n: {driver: macvlan}}|\
            secrets: {s: {file: /etc/shadow}}|secrets: {s: {environment: HOME}}|services: {b: {volumes: ['.:/app']}, c: {volumes: ['./data:/data']}}|\
            <<: {<<: {include: [x.yml]}}|{services: {b: {volumes: ['.:/app']}}, secrets: {s: {file: s}}}";
        let in_a_service =
            services.split('|').map(|fields| format!("services: {{a: {{{fields}}}}}"));
        for yaml in in_a_service.chain(others.split('|').map(Into::into)) {
            assert_eq!(vet(&yaml).expect_err(&yaml).code(), ErrorCode::Unsupported, "{yaml}");
        }
    }

    #[test]
    fn an_ordinary_file_passes_with_absolute_paths() {
        let yaml = "{name: n, volumes: {data: {name: shared}}, services: {\
            a: {build: ., volumes: ['.:/app'], container_name: c, privileged: false, environment: {SET: x, UNSET: null}}, \
            b: {image: db, ports: ['1:1'], restart: always, volumes: ['data:/data', './init:/init:ro']}}}";
        let expected = serde_json::json!({"volumes": {"data": {}}, "services": {
            "a": {"build": {"context": "/w"}, "environment": {"SET": "x"},
                  "volumes": [{"type": "bind", "source": "/w", "target": "/app", "read_only": false}]},
            "b": {"image": "db", "volumes": [{"type": "volume", "source": "data", "target": "/data", "read_only": false},
                                             {"type": "bind", "source": "/w/init", "target": "/init", "read_only": true}]}}});
        assert_eq!(vet(yaml).unwrap(), expected);
    }
}
