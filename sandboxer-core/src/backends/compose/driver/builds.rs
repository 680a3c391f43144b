//! Keeping a build, which runs the repo's code, to the network of `setup`.

use std::path::Path;

use serde_json::Value;

use super::project::{MAX_FILE, Project};
use super::vetting::entries;
use crate::backend::SandboxContext;
use crate::backends::compose::plan::Settings;
use crate::model::printable;
use crate::profile::NetworkMode;
use crate::{Error, ErrorCode, Result};

pub const NETWORK_FIX: &str = "a build has no network unless network.setup_mode is \"open\", which gives the repo's code the SSH host's";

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

/// The first step of a Dockerfile that the builder would give a network whatever it is told.
///
/// Builders differ over escapes and here-documents, so any line is taken for the start of a step.
fn step_with_own_network(dockerfile: &str) -> Option<String> {
    let dockerfile = dockerfile.trim_start_matches('\u{feff}');
    if let Some(line) = dockerfile.lines().find(|line| names_another_frontend(line)) {
        return Some(line.trim().into());
    }
    let mut joined = String::new();
    let mut starts = Vec::new();
    for line in dockerfile.lines().map(str::trim_end) {
        if line.is_empty() || line.trim_start().starts_with('#') {
            continue;
        }
        starts.push(joined.len());
        match line.strip_suffix(['\\', '`']) {
            Some(continued) => joined.push_str(continued),
            None => joined.extend([line, "\n"]),
        }
    }
    let mut steps = starts.into_iter().filter_map(|start| joined[start..].lines().next());
    steps.find(|step| has_own_network(step)).map(|step| step.trim().chars().take(80).collect())
}

/// A frontend is a program, and chooses each step's network.
fn names_another_frontend(line: &str) -> bool {
    let line = line.split_whitespace().collect::<String>().to_lowercase();
    let directive = line.strip_prefix("#syntax=").or(line.strip_prefix("//syntax="));
    let is_dockers = |image: &str| {
        let rest = image.trim_start_matches("docker.io/").strip_prefix("docker/dockerfile");
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with([':', '@']))
    };
    directive.is_some_and(|image| !is_dockers(image))
}

fn has_own_network(step: &str) -> bool {
    let mut words = step.split_whitespace().skip_while(|word| word.eq_ignore_ascii_case("onbuild"));
    let is_flag = |word: &&str| word.starts_with("--");
    match words.next().unwrap_or_default().to_uppercase().as_str() {
        // The engine itself fetches an address. A variable or an escape could hide one.
        "ADD" => {
            let mut paths: Vec<_> =
                words.skip_while(is_flag).flat_map(|word| word.split(',')).collect();
            paths.retain(|path| !matches!(*path, "" | "]"));
            paths.pop();
            paths.iter().any(|source| source.contains([':', '$', '\\']))
        }
        "RUN" => words.take_while(is_flag).any(|flag| {
            let is_mount = flag.starts_with("--mount=") && !flag.contains(['"', '\'', '\\']);
            !is_mount && flag != "--network=none"
        }),
        _ => false,
    }
}

#[test]
fn only_steps_that_bring_their_own_network_are_found() {
    for step in [
        "ADD http://example.invalid/x /x",
        "add --chmod=1 [\"git@example.invalid:x\",\"/x\"]",
        "ADD $ADDRESS /x",
        "A\\\n# a comment\nDD http://example.invalid/x /x",
        "RUN true \\\nADD http://example.invalid/x /x",
        "ONBUILD RUN --mount=type=tmpfs,target=/t --network=host true",
        "# Syntax = example.invalid/frontend",
    ] {
        assert!(step_with_own_network(&format!("FROM a\n{step}\n")).is_some(), "{step}");
    }
    let ordinary = "# syntax=docker/dockerfile:1\nFROM a\nADD --chown=1:1 app.tar $HOME\n\
        RUN --mount=type=cache,target=/c make \\\n  --network=x http://example.invalid\n";
    assert_eq!(step_with_own_network(ordinary), None);
}
