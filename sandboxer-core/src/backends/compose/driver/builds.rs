//! Keeping a build, which runs the repo's code, to the network of `setup`.

use std::path::Path;

use serde_json::Value;

use super::project::{NETWORK_FIX, Project};
use crate::backend::SandboxContext;
use crate::backend::kit::dockerfile::step_with_own_network;
use crate::backends::compose::plan::Settings;
use crate::compose::{MAX_FILE, entries};
use crate::model::printable;
use crate::profile::NetworkMode;
use crate::{Error, ErrorCode, Result};

/// What a build reads if it names no file.
const DOCKERFILES: [&str; 3] = ["Dockerfile", "Containerfile", "dockerfile"];

/// Whether builds get no network. A builder cannot be held to an allowlist, so that counts as none.
pub fn are_offline(context: &SandboxContext) -> bool {
    let network = &context.profile().network;
    network.setup_mode.unwrap_or(network.mode) != NetworkMode::Open
}

impl Project<'_> {
    /// Takes the network from every build, unless `setup` has an open one. Says whether there is one
    /// that it was taken from.
    pub async fn confine_builds(&self, document: &mut Value, settings: &Settings) -> Result<bool> {
        if !are_offline(self.context) {
            return Ok(false);
        }
        let is_trusted = settings.allow_privileged || settings.allow_host_paths;
        let mut has_builds = false;
        for (name, service) in entries(&mut document["services"]) {
            let Some(build) = service.get_mut("build") else { continue };
            has_builds = true;
            // One that names a network has been allowed that as a privilege.
            if build.get("network").is_none() {
                build["network"] = "none".into();
            }
            if !is_trusted && let Some(step) = self.way_out(build).await? {
                let message = format!(
                    "the build of {name:?} could reach the SSH host's network with `{}`",
                    printable(&step)
                );
                return Err(Error::new(ErrorCode::Unsupported, message).with_hint(NETWORK_FIX));
            }
        }
        Ok(has_builds)
    }

    /// The step by which a build could reach a network. Pins `dockerfile` to the file that was read.
    async fn way_out(&self, build: &mut Value) -> Result<Option<String>> {
        if build.get("args").is_some_and(|args| args.to_string().contains("BUILDKIT_SYNTAX")) {
            return Ok(Some("BUILDKIT_SYNTAX".into()));
        }
        if let Some(text) = build.get("dockerfile_inline").and_then(Value::as_str) {
            return Ok(step_with_own_network(text));
        }
        let context = Path::new(build["context"].as_str().unwrap_or_default()).to_owned();
        let named = build.get("dockerfile").and_then(Value::as_str).map(str::to_owned);
        for name in named.map_or(DOCKERFILES.map(String::from).into(), |name| vec![name]) {
            let path = context.join(&name);
            // Podman runs a file of such a name through the host's C preprocessor.
            if name.ends_with(".in") || self.runner.is_link(&path).await? {
                return Ok(Some(name));
            }
            if let Some(text) = self.runner.read(&path, MAX_FILE).await? {
                build["dockerfile"] = name.into();
                return Ok(step_with_own_network(&String::from_utf8_lossy(&text)));
            }
        }
        Err(Error::invalid(format!("the compose file builds {context:?}, which has no Dockerfile")))
    }
}
