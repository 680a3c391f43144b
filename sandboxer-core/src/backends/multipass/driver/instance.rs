//! One sandbox's instance: launched or cloned, started under a supervisor, and rolled back.
//!
//! Multipass cannot rename an instance. So a rollback clones the old one aside, and then clones the
//! snapshot in its place.

use sandboxer_guest::plan::launch::ShimPlan;
use sandboxer_guest::plan::remote::Supervisor;

use super::client::{Client, LONG};
use crate::backend::kit::remote::{Link, RemoteDir, Runner, SHORT};
use crate::backend::kit::vm;
use crate::backend::{SandboxContext, Started};
use crate::profile::{Limits, NetworkMode};
use crate::state::remove_tree;
use crate::{Progress, Result};

const DEFAULT_IMAGE: &str = "24.04";
/// In the sandbox's folder, while the clone that was set aside is the one with the sandbox's files.
const MARKER: &str = "set-aside.json";
/// In the sandbox's folder: how many bytes of its disk were in use when it was last stopped.
pub const DISK_USE: &str = "disk-use.json";

pub struct Instance<'a> {
    context: &'a SandboxContext,
    pub name: &'a str,
    pub client: Client,
    pub runner: Runner,
    pub remote: RemoteDir<()>,
}

impl<'a> Instance<'a> {
    /// A sandbox's instance. This makes the folder of its supervisor, if there is none yet.
    pub async fn of(context: &'a SandboxContext) -> Result<Self> {
        let state = context.state_dir();
        let client = Client::new(state)?;
        let runner = Runner::of(context, async { Link::here(state) }).await?;
        let remote = match RemoteDir::of(context)? {
            Some(remote) => remote,
            None => RemoteDir::create(context, &runner, ()).await?,
        };
        Ok(Self { context, name: context.id().as_str(), client, runner, remote })
    }

    /// Starts a supervisor, which shuts the machine down once no shim is left.
    pub async fn supervise(&self) -> Result<()> {
        // The workload can hold up a shutdown.
        let stop = r#"timeout 30 "$0" stop "$1" || "$0" stop --force "$1""#;
        let halt =
            [["sh", "-c", stop].map(Into::into).into(), self.client.argv(&[self.name])].concat();
        self.remote
            .supervise(
                &self.runner,
                &Supervisor { companion: Vec::new(), halt, deadline: 2 * LONG + SHORT },
            )
            .await
    }

    /// Ends the shims, and returns once the supervisor has shut the machine down.
    pub async fn stop(&self) -> Result<()> {
        self.remote.stop_all(self.context, Ok(self.runner.clone())).await
    }

    /// Writes [`DISK_USE`]. Multipass tells that only of an instance that runs.
    pub async fn note_disk_use(&self) -> Result<()> {
        let info = self.client.info(self.name).await?.unwrap_or_default();
        self.context.write_note(DISK_USE, &disk(&info, "used").unwrap_or(0))
    }

    /// Makes the machine from the profile's image. Multipass leaves it running.
    pub async fn launch(&self) -> Result<()> {
        self.context.listener.tell(Progress::Engine { step: "launching the machine" });
        let profile = self.context.profile();
        let options = sizes(&profile.limits).chain([("timeout", LONG.as_secs())]);
        let options: Vec<_> = options.map(|(key, value)| format!("--{key}={value}")).collect();
        let mut args =
            vec!["launch", profile.image.as_deref().unwrap_or(DEFAULT_IMAGE), "--name", self.name];
        args.extend(options.iter().map(String::as_str));
        self.client.run(&args).await.map(drop)
    }

    /// Starts the machine unless it runs, and installs the guest. Gives the login's name, and what starts
    /// that guest.
    pub async fn boot(&self) -> Result<(String, ShimPlan)> {
        self.context.listener.tell(Progress::Engine { step: "starting the machine" });
        self.client.run(&["start", self.name]).await?;
        let login = self.let_ssh_in().await?;
        Ok((login, vm::install(&self.runner, &self.remote.dir).await?))
    }

    /// Starts the guest for work.
    pub async fn start(&self) -> Result<Started> {
        let (login, plan) = self.boot().await?;
        let asked = &self.context.profile().limits;
        let info = self.client.info(self.name).await?.unwrap_or_default();
        let found = Limits {
            memory: info["memory"]["total"].as_u64(),
            cpus: info["cpu_count"].as_str().and_then(|count| count.parse().ok()),
            disk: disk(&info, "total"),
            min_free_disk: Some(0),
            ..Limits::default()
        };
        asked.must_hold(&found)?;
        let shim = self.remote.start(self.context, &self.runner, &plan).await?;
        Ok(vm::started(shim, login, NetworkMode::Open, asked.clone()))
    }

    pub async fn copy_to(&self, name: &str) -> Result<()> {
        self.client.run(&["stop", self.name]).await?;
        self.client.run(&["clone", self.name, "--name", name]).await.map(drop)
    }

    /// Makes it as a copy of `source`, of the size that its profile gives.
    pub async fn clone_from(&self, source: &str) -> Result<()> {
        self.client.run(&["clone", source, "--name", self.name]).await?;
        for (key, value) in sizes(&self.context.profile().limits) {
            self.client.run(&["set", &format!("local.{}.{key}={value}", self.name)]).await?;
        }
        Ok(())
    }

    /// The clone that holds its files during a rollback.
    pub fn previous(&self) -> String {
        format!("{}-previous", self.name)
    }

    /// Puts a clone of `source` in its place. No guest may be running.
    pub async fn replace_with(&self, source: &str) -> Result<()> {
        self.client.delete(&self.previous()).await?;
        self.copy_to(&self.previous()).await?;
        self.context.write_note(MARKER, &true)?;
        self.client.delete(self.name).await?;
        self.clone_from(source).await
    }

    /// Undoes a rollback that failed or was killed. No guest may be running.
    pub async fn recover(&self) -> Result<()> {
        if self.context.read_note::<bool>(MARKER)?.is_some() {
            self.client.delete(self.name).await?;
            self.client.run(&["clone", &self.previous(), "--name", self.name]).await?;
            self.forget_previous().await?;
        }
        Ok(())
    }

    pub async fn forget_previous(&self) -> Result<()> {
        remove_tree(&self.context.dir().join(MARKER))?;
        self.client.delete(&self.previous()).await
    }
}

fn disk(info: &serde_json::Value, field: &str) -> Option<u64> {
    info["disks"].as_object()?.values().next()?[field].as_str()?.parse().ok()
}

/// The machine's size, by the names that `launch` and `set` share.
fn sizes(limits: &Limits) -> impl Iterator<Item = (&str, u64)> {
    let sizes = [
        ("cpus", limits.cpus.map(|cpus| cpus as u64)),
        ("memory", limits.memory),
        ("disk", limits.disk),
    ];
    sizes.into_iter().filter_map(|(key, value)| Some((key, value?)))
}
