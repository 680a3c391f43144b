//! One sandbox's Compose project on its host: brought up, with the guest started last.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandboxer_guest::plan::launch::ShimPlan;
use sandboxer_guest::plan::remote::Supervisor;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;

use super::document;
use super::flavour::Flavour;
use crate::backend::kit::container::{enforced, warnings};
use crate::backend::kit::launcher;
use crate::backend::kit::remote::{RemoteDir, Runner, SHORT};
use crate::backend::{SandboxContext, Started};
use crate::compose::MAX_FILE;
use crate::compose::vetting::OPEN_NETWORK;
use crate::profile::NetworkMode;
use crate::{Error, ErrorCode, Progress, Result};

/// Every flavour puts these labels on what it makes, while the names that they give differ.
pub const PROJECT_LABEL: &str = "com.docker.compose.project";
const SERVICE_LABEL: &str = "com.docker.compose.service";

/// The hint for a build that fails, or is refused, for want of a network.
pub const NETWORK_FIX: &str = "a build has no network unless network.setup_mode is \"open\", which gives the repo's code the SSH host's";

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

/// What is known of the file that is to be brought up.
pub struct Written {
    /// The service that commands run in.
    pub service: String,
    pub has_offline_builds: bool,
    pub warnings: Vec<String>,
}

pub struct Project<'a> {
    pub context: &'a SandboxContext,
    pub runner: Runner,
    pub remote: RemoteDir<Facts>,
}

pub fn words(words: &[&str]) -> Vec<OsString> {
    words.iter().map(Into::into).collect()
}

/// The service of a container, as the engine describes it.
pub fn service_of(container: &Value) -> &str {
    container["Config"]["Labels"][SERVICE_LABEL].as_str().unwrap_or_default()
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

    /// The guest that the service mounts. A container's mounts are fixed, so each start puts its own
    /// release's guest at this one path.
    pub fn guest(&self) -> PathBuf {
        self.remote.dir.join("guest")
    }

    pub async fn copy_guest(&self) -> Result<()> {
        let copy = r#"cp "$1" "$2.new" && chmod 755 "$2.new" && mv -f "$2.new" "$2""#;
        self.runner.script(copy, [self.runner.guest(), self.guest()]).await.map(drop)
    }

    /// Starts the supervisor, which kills the services if no guest has started within `limit`.
    pub async fn supervise(&self, limit: Duration) -> Result<()> {
        let halt = r#"running=$("$1" ps --quiet "$2") && [ -n "$running" ] && "$1" kill $running"#;
        let halt = words(&["sh", "-c", halt, "sh", self.flavour().engine(), &self.ours()]);
        let plan = Supervisor { companion: Vec::new(), halt, deadline: limit + SHORT };
        self.remote.supervise(&self.runner, &plan).await
    }

    /// Makes every container, starts all but the guest's, and waits until they are healthy.
    pub async fn bring_up(&mut self, written: &Written, limit: Duration) -> Result<()> {
        let service = written.service.as_str();
        self.supervise(limit).await?;
        self.copy_guest().await?;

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
                return Err(error.with_hint(NETWORK_FIX));
            }
            return Err(error);
        }
        let containers = self.containers().await?;
        // Some releases of podman-compose succeed whatever happens.
        let own = containers.iter().find(|container| service_of(container) == service);
        let own = own.ok_or_else(|| {
            Error::new(
                ErrorCode::BackendFailed,
                format!("Compose made no container for {service:?}"),
            )
        })?;

        self.note_facts(own).await?;
        self.join_networks(service, own).await?;

        let others: Vec<_> =
            containers.iter().map(service_of).filter(|name| *name != service).collect();
        if !others.is_empty() {
            let args = [&["up", "-d", "--no-recreate", "--"], &others[..]].concat();
            let started = up(self, "starting the services", &args).await;
            self.wait_for_health(service, deadline, limit, started).await?;
        }

        if self.context.network() != NetworkMode::Open
            && self.context.profile().network.mode == NetworkMode::Open
        {
            self.set_open(false).await?;
        }
        Ok(())
    }

    /// The one of `containers` in which commands run.
    pub fn own<'c>(&self, containers: &'c [Value]) -> Option<&'c Value> {
        let name_of = |it: &'c Value| Some(it["Name"].as_str()?.trim_start_matches('/'));
        containers.iter().find(|it| name_of(it) == Some(&self.remote.facts.container))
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

    /// Ends the guest of `setup`, if there is one, and changes the network. The other services go on.
    pub async fn leave_setup(&self) -> Result<()> {
        if !launcher::has_started(self.context) {
            return Ok(());
        }
        self.remote.stop_guest(&self.runner).await?;
        launcher::stop(self.context).await?;
        let network = &self.context.profile().network;
        if [network.setup_mode, Some(network.mode)].contains(&Some(NetworkMode::Open)) {
            self.set_open(network.mode == NetworkMode::Open).await?;
        }
        Ok(())
    }

    /// Starts the guest.
    pub async fn start(&self) -> Result<Started> {
        let context = self.context;
        let Facts { container, user, .. } = &self.remote.facts;
        let plan =
            self.attached(words(&["start", "--attach", "--interactive", container]), container);
        let (shim, transport) = self.remote.start(context, &self.runner, &plan).await?;
        let enforced = enforced(context, &launcher::probe(context).await?)?;
        Ok(Started {
            warnings: if context.plan().setuid { warnings(context, &enforced) } else { Vec::new() },
            enforced,
            handle: serde_json::json!(shim),
            image_user: Some(user.clone()),
            ..transport.into()
        })
    }
}
