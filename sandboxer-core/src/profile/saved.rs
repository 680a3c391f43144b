//! The profile that a snapshot passes on to the sandboxes that are made from it.

use std::path::PathBuf;

use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::plan::egress::Rule;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::document::KEYS;
use super::origin::Origin;
use super::{MAX_OUTPUT_OF_V1, MainCommand, Override, Profile};
use crate::model::{Capability, format_size, printable};
use crate::{Error, ErrorCode, Result};

/// With these in front, Podman reads an image from the host's own files.
const LOCAL_TRANSPORTS: [&str; 9] = [
    "containers-storage",
    "dir",
    "docker-archive",
    "docker-daemon",
    "oci",
    "oci-archive",
    "ostree",
    "sif",
    "tarball",
];

/// Keys that never name a program or a path of the host, open a network, or give a privilege.
const PORTABLE: [&str; 10] = [
    "backend",
    "image",
    "user",
    "ttl",
    "max_ttl",
    "env",
    "workspace",
    "exec",
    "credentials",
    "limits",
];

/// Whether a variable is one such as `PATH` or `PYTHONPATH`, with nothing but folders in it.
fn is_search_path(name: &str, value: &str) -> bool {
    let is_folder =
        |part: &str| part.chars().all(|c| c.is_alphanumeric() || "/._-+~${} ".contains(c));
    let is_one_secret = name.ends_with("_PATH") && !value.starts_with(['/', '$', '.', '~']);
    name.ends_with("PATH")
        && !is_one_secret
        && !value.contains("://")
        && value.split(':').all(is_folder)
}

/// Whether an engine would read `image` from a path or a URL, and not from a registry.
pub fn is_host_file(image: &str) -> bool {
    image.starts_with(['/', '~'])
        || image.contains("://")
        || image.split_once(':').is_some_and(|(prefix, _)| LOCAL_TRANSPORTS.contains(&prefix))
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedProfile {
    name: String,
    keys: Map<String, Value>,
}

impl SavedProfile {
    pub fn new(name: &str, profile: &Profile) -> Self {
        let keys = serde_json::json!(profile).as_object().cloned().unwrap_or_default();
        Self { name: name.into(), keys }
    }

    /// Migrates a profile that was stored in version 1 of its format.
    pub fn upgrade(&mut self) {
        let old_default = format_size(MAX_OUTPUT_OF_V1);
        if let Some(Value::Object(exec)) = self.keys.get_mut("exec") {
            exec.retain(|key, value| key != "max_output" || *value != old_default);
        }
        // Version 1 took `localhost`, which a program inside takes for the sandbox itself.
        let allow = self.keys.get_mut("network").and_then(|table| table.get_mut("allow"));
        if let Some(Value::Array(allow)) = allow {
            let rule = |text: &Value| Rule::parse(text.as_str()?);
            allow.retain(|text| !rule(text).is_some_and(|rule| rule.is_for_localhost()));
        }
    }

    /// Keeps only the keys that are safe to take from another machine.
    pub fn portable(mut self) -> Self {
        self.keys.retain(|key, _| PORTABLE.contains(&key.as_str()));
        if self.keys.get("image").and_then(Value::as_str).is_some_and(is_host_file) {
            self.keys.shift_remove("image");
        }
        Self { name: printable(&self.name), ..self }
    }

    /// Its `workspace.exclude` or `workspace.include`.
    pub fn workspace_patterns(&self, key: &str) -> Vec<String> {
        let patterns = self.keys.get("workspace").and_then(|table| table.get(key));
        patterns.and_then(|patterns| Deserialize::deserialize(patterns).ok()).unwrap_or_default()
    }

    /// Where its sandbox had the workspace.
    pub fn workdir(&self) -> PathBuf {
        let dir = self.keys.get("workspace").and_then(|table| table.get("dir")?.as_str());
        dir.and_then(|dir| super::as_workdir(dir.as_ref()).ok()).unwrap_or(WORKDIR.into())
    }

    pub fn user(&self) -> Option<&str> {
        self.keys.get("user")?.as_str()
    }

    /// Whether its `image` is one for `backend`, which may know other images by the same names.
    pub fn is_for(&self, backend: &str) -> bool {
        self.keys.get("backend").is_none_or(|own| own == "auto" || own == backend)
    }

    /// The value that its `env` gives to a variable.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.keys.get("env")?.get(name)?.as_str()
    }

    /// Removes the variables that are no search paths, and gives their names.
    pub fn take_secrets(&mut self) -> Vec<String> {
        let mut names = Vec::new();
        if let Some(Value::Object(env)) = self.keys.get_mut("env") {
            env.retain(|name, value| {
                let is_kept = value.as_str().is_some_and(|value| is_search_path(name, value));
                names.extend((!is_kept).then(|| name.clone()));
                is_kept
            });
        }
        names
    }

    /// The profile, less what only the backend of its first sandbox could give. `can` says what the
    /// backend of a profile can do.
    pub fn load(
        &self,
        overrides: Vec<Override>,
        backends: &[&str],
        can: impl Fn(&Profile, Capability) -> bool,
    ) -> Result<Profile> {
        let load = |keys: &Map<String, Value>| {
            let text = toml::to_string(keys).map_err(|error| {
                let message =
                    format!("cannot read the snapshot's profile {:?}: {error}", self.name);
                Error::new(ErrorCode::StateCorrupt, message)
                    .with_hint("name a profile to use instead")
            })?;
            Profile::from_origin(
                Origin { name: self.name.clone(), text, ..Origin::default() },
                overrides.clone(),
                backends,
            )
        };
        let mut keys = self.keys.clone();
        keys.retain(|key, _| KEYS.iter().chain(backends).any(|known| known == key));
        // A list that was for `setup`, or that `set_network` has switched off.
        if let Some(Value::Object(network)) = keys.get_mut("network")
            && network.get("mode").is_some_and(|mode| mode == "none")
        {
            network.shift_remove("allow");
        }
        let workspace = keys.shift_remove("workspace").unwrap_or_default();
        let first = load(&keys)?;

        let mut kept = Map::new();
        if workspace["mode"] == "layered" && can(&first, Capability::Layers) {
            kept.insert("mode".into(), "layered".into());
        }
        // A folder of an image may have no place in the host's system.
        let loses_image = keys.contains_key("image") && !can(&first, Capability::Images);
        if workspace["dir"].is_string() && can(&first, Capability::WorkspaceDir) && !loses_image {
            kept.insert("dir".into(), workspace["dir"].clone());
        }
        keys.insert("workspace".into(), kept.into());
        for (key, need) in [
            ("image", Capability::Images),
            ("ids", Capability::Images),
            ("user", Capability::Accounts),
            ("capabilities", Capability::Accounts),
            ("setuid", Capability::Accounts),
            ("read_only", Capability::HostPaths),
            ("toolchains", Capability::HostPaths),
            ("mounts", Capability::HostPaths),
        ] {
            if !can(&first, need) {
                keys.shift_remove(key);
            }
        }
        if first.command == Some(MainCommand::Image) && !can(&first, Capability::Images) {
            keys.shift_remove("command");
        }
        load(&keys)
    }
}
