//! One sandbox's Compose project on its host: brought up, with the guest started last.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandboxer_guest::plan::launch::ShimPlan;
use sandboxer_guest::plan::remote::Supervisor;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;

use super::builds;
use super::document::{self, OPEN_NETWORK};
use super::file::Written;
use super::flavour::Flavour;
use crate::backend::kit::container::enforced;
use crate::backend::kit::launcher;
use crate::backend::kit::remote::{RemoteDir, Runner, SHORT};
use crate::backend::{SandboxContext, Started};
use crate::profile::NetworkMode;
use crate::{Error, ErrorCode, Progress, Result};

pub const MAX_FILE: u64 = 1 << 20;

/// Every flavour puts these labels on what it makes, while the names that they give differ.
pub const PROJECT_LABEL: &str = "com.docker.compose.project";
pub const SERVICE_LABEL: &str = "com.docker.compose.service";

/// What is stored of a project. All but the flavour are empty until its containers have been made.
#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub flavour: Flavour,
    /// The container of the service in which commands run.
    pub container: String,
    pub image: String,
    pub user: String,
}

impl Facts {
    pub fn new(flavour: Flavour) -> Self {
        Self { flavour, container: String::new(), image: String::new(), user: String::new() }
    }
}

pub struct Project<'a> {
    pub context: &'a SandboxContext,
    pub runner: Runner,
    pub remote: RemoteDir<Facts>,
}

pub fn words(words: &[&str]) -> Vec<OsString> {
    words.iter().map(Into::into).collect()
}

impl Project<'_> {
    pub fn flavour(&self) -> Flavour {
        self.remote.facts.flavour
    }

    pub fn file(&self) -> PathBuf {
        self.remote.dir.join("compose.json")
    }

    pub fn ours(&self) -> String {
        format!("--filter=label={PROJECT_LABEL}={}", self.context.id())
    }

    pub fn compose(&self, file: &Path, args: &[&str]) -> Vec<OsString> {
        [
            words(self.flavour().command()),
            words(&["-p", self.context.id().as_str(), "-f"]),
            vec![file.into()],
            words(args),
        ]
        .concat()
    }

    pub async fn engine(&self, args: &[&str]) -> Result<String> {
        let ran = self.runner.run([&[self.flavour().engine()], args].concat()).await;
        ran.map_err(|error| {
            error.because(&format!(
                "`{} {}` failed on the SSH host",
                self.flavour().engine(),
                args[0]
            ))
        })
    }

    /// Makes every container, starts all but the guest's, and waits until they are healthy.
    pub async fn bring_up(&mut self, written: &Written, limit: Duration) -> Result<()> {
        let service = written.service.as_str();
        let halt = r#"running=$("$1" ps --quiet "$2") && [ -n "$running" ] && "$1" kill $running"#;
        let halt = words(&["sh", "-c", halt, "sh", self.flavour().engine(), &self.ours()]);
        self.remote
            .supervise(
                &self.runner,
                &Supervisor { companion: Vec::new(), halt, deadline: limit + SHORT },
            )
            .await?;

        let deadline = Instant::now() + limit;
        let compose = self.compose_for_services().await?;
        let up = async |this: &Self, step: &str, args: &[&str]| {
            this.context.listener.tell(Progress::Engine { step });
            let left = Duration::from_secs(
                deadline.saturating_duration_since(Instant::now()).as_secs() + 1,
            );
            this.runner.run_with([compose.clone(), words(args)].concat(), None, left).await
        };
        if let Err(error) = up(self, "pulling and building", &["up", "--no-start"]).await {
            let error = error.because("the services could not be pulled, built or created");
            if written.has_offline_builds {
                return Err(error.with_hint(builds::NETWORK_FIX));
            }
            return Err(error);
        }
        let containers = self.containers().await?;
        let name_of = |container: &Value| {
            container["Config"]["Labels"][SERVICE_LABEL].as_str().unwrap_or_default().to_owned()
        };
        // Some releases of podman-compose succeed whatever happens.
        let own = containers.iter().find(|container| name_of(container) == service);
        let own = own.ok_or_else(|| {
            Error::new(
                ErrorCode::BackendFailed,
                format!("Compose made no container for {service:?}"),
            )
        })?;

        self.note_facts(own).await?;
        self.join_networks(service, own).await?;

        let others: Vec<_> =
            containers.iter().map(name_of).filter(|name| name != service).collect();
        if !others.is_empty() {
            let args = ["up", "-d", "--no-recreate", "--"]
                .into_iter()
                .chain(others.iter().map(String::as_str))
                .collect::<Vec<_>>();
            let started = up(self, "starting the services", &args).await;
            self.wait_for_health(
                service,
                if started.is_ok() { deadline } else { Instant::now() },
                limit,
                started,
            )
            .await?;
        }

        if self.context.network() != NetworkMode::Open
            && self.context.profile().network.mode == NetworkMode::Open
        {
            self.set_open(false).await?;
        }
        Ok(())
    }

    /// Stores the [`Facts`] before any service starts: a teardown needs the image to wipe their files.
    async fn note_facts(&mut self, own: &Value) -> Result<()> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let container = text(&own["Name"]).trim_start_matches('/').to_owned();
        let image = text(&own["Image"]);
        let images_user =
            self.engine(&["image", "inspect", "--format={{.Config.User}}", &image]).await?;
        let facts = &mut self.remote.facts;
        let user = [facts.user.as_str(), images_user.trim(), "root"]
            .into_iter()
            .find(|user| !user.is_empty())
            .unwrap_or_default()
            .into();
        *facts = Facts { flavour: facts.flavour, container, image, user };
        self.remote.note(self.context)
    }

    /// Connects the guest's container to its networks. Compose 1 does that only when it starts one.
    async fn join_networks(&self, service: &str, container: &Value) -> Result<()> {
        if self.flavour() != Flavour::Standalone {
            return Ok(());
        }
        let document = document::parse(
            &self.runner.read(&self.file(), 16 * MAX_FILE).await?.unwrap_or_default(),
        )?;
        for key in document::networks_of(&document["services"][service]).keys() {
            let name = document["networks"][key]["name"]
                .as_str()
                .map_or(format!("{}_{key}", self.context.id()), Into::into);
            if container["NetworkSettings"]["Networks"].get(&name).is_none() {
                let id = container["Id"].as_str().unwrap_or_default();
                self.engine(&["network", "connect", "--alias", service, "--", &name, id]).await?;
            }
        }
        Ok(())
    }

    async fn set_open(&self, is_open: bool) -> Result<()> {
        let network = format!("{}_{OPEN_NETWORK}", self.context.id());
        self.engine(&[
            "network",
            if is_open { "connect" } else { "disconnect" },
            &network,
            &self.remote.facts.container,
        ])
        .await
        .map(drop)
    }

    pub fn attached(&self, mut attach: Vec<OsString>, container: &str) -> ShimPlan {
        if !self.flavour().is_docker() {
            // It looks for its detach keys even when there is no terminal.
            attach.splice(1..1, words(&["--detach-keys=", "--sig-proxy=false"]));
        }
        let engine = self.flavour().engine();
        ShimPlan {
            attach: [words(&[engine]), attach].concat(),
            halt: words(&[engine, "kill", container]),
            reconnects: false,
        }
    }

    /// Starts the guest. The other services go on if it replaces an earlier one.
    pub async fn start(&self) -> Result<Started> {
        let context = self.context;
        if launcher::has_started(context) {
            self.remote.stop_guest(&self.runner).await?;
            launcher::stop(context).await?;
            let network = &context.profile().network;
            if [network.setup_mode, Some(network.mode)].contains(&Some(NetworkMode::Open)) {
                self.set_open(network.mode == NetworkMode::Open).await?;
            }
        }
        let Facts { container, user, .. } = &self.remote.facts;
        let plan =
            self.attached(words(&["start", "--attach", "--interactive", container]), container);
        let (shim, transport) = self.remote.start(context, &self.runner, &plan).await?;
        Ok(Started {
            enforced: enforced(context, &launcher::probe(context).await?)?,
            handle: serde_json::json!(shim),
            image_user: Some(user.clone()),
            ..transport.into()
        })
    }
}
