//! Starting the containers of a project again, once all of them have stopped.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;
use tokio::time::Instant;

use super::flavour::Flavour;
use super::project::{Project, service_of};
use crate::backend::Started;
use crate::backends::compose::plan::Settings;
use crate::{Error, ErrorCode, Result};

const WAY_OUT: &str = "take a snapshot, and create a new sandbox from that";

impl Project<'_> {
    pub async fn resume(&self, settings: &Settings) -> Result<Started> {
        let containers = self.containers().await?;
        let Some(own) = self.own(&containers) else {
            let message = format!("the container of {} has been removed", self.context.id());
            return Err(Error::new(ErrorCode::BackendFailed, message).with_hint(WAY_OUT));
        };
        if !bind_sources(own).any(|source| source == self.guest()) {
            let message = format!("{} has the guest of an earlier release", self.context.id());
            return Err(Error::new(ErrorCode::Unsupported, message).with_hint(WAY_OUT));
        }
        if !settings.allow_host_paths {
            self.no_mount_is_a_link(&containers).await?;
        }
        self.remove_images(&self.ended_image()).await?;
        self.copy_guest().await?;
        self.supervise(settings.timeout).await?;

        let service = service_of(own);
        let started = async {
            self.start_services(&containers, service, settings).await?;
            self.start().await
        };
        let started = started.await;
        if started.is_err() {
            let _ = self.remote.stop_all(self.context, Ok(self.runner.clone())).await;
        }
        started
    }

    /// Starts every service but `own`, in the order of their `depends_on`, and waits for their health.
    async fn start_services(
        &self,
        containers: &[Value],
        own: &str,
        settings: &Settings,
    ) -> Result<()> {
        let others: Vec<_> = containers.iter().map(service_of).filter(|it| *it != own).collect();
        if others.is_empty() {
            return Ok(());
        }
        let deadline = Instant::now() + settings.timeout;
        // Not `up`, which would read files of the workspace.
        let verb: &[&str] = match self.flavour() {
            // Its `start` has no options, and would take `--` for a service.
            Flavour::Standalone => &["start"],
            _ => &["start", "--"],
        };
        let start = self.compose(&self.file(), &[verb, &others[..]].concat());
        let started = self.runner.run_with(start, None, settings.timeout).await;
        self.wait_for_health(own, deadline, settings.timeout, started).await
    }

    /// An engine resolves a mount's source at each start, and the workload may have put a link there.
    /// Nothing runs now that could put one there after this check.
    async fn no_mount_is_a_link(&self, containers: &[Value]) -> Result<()> {
        let workspace = self.remote.workspace();
        let steps: BTreeSet<_> =
            containers.iter().flat_map(bind_sources).flat_map(Path::ancestors).collect();
        for step in steps {
            if let Ok(below) = step.strip_prefix(&workspace)
                && self.runner.is_link(step).await?
            {
                let message = format!("a service mounts {below:?}, which has become a link");
                return Err(Error::new(ErrorCode::Unsupported, message).with_hint(
                    "`diff`, `apply` and `pull` still give its files; mend that path, and create a new sandbox",
                ));
            }
        }
        Ok(())
    }
}

fn bind_sources(container: &Value) -> impl Iterator<Item = &Path> {
    let mounts = container["Mounts"].as_array().into_iter().flatten();
    let binds = mounts.filter(|mount| mount["Type"] == "bind");
    binds.filter_map(|mount| mount["Source"].as_str().map(Path::new))
}
