//! Waiting until a project's services are healthy, and saying why one is not.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::project::{Project, service_of};
use crate::model::{format_duration, printable};
use crate::{Error, ErrorCode, Result};

impl Project<'_> {
    pub async fn containers(&self) -> Result<Vec<Value>> {
        let ids = self.engine(&["ps", "--all", "--quiet", &self.ours()]).await?;
        if ids.trim().is_empty() {
            return Ok(Vec::new());
        }
        let args: Vec<_> =
            ["container", "inspect"].into_iter().chain(ids.split_whitespace()).collect();
        let json = self.engine(&args).await?;
        serde_json::from_str(&json).map_err(|_| {
            Error::new(
                ErrorCode::BackendFailed,
                "cannot read what the engine says of its containers",
            )
        })
    }

    /// Waits for every service but `own`. If `started` is a failure, a service's own error is preferred.
    pub async fn wait_for_health(
        &self,
        own: &str,
        deadline: Instant,
        limit: Duration,
        started: Result<String>,
    ) -> Result<()> {
        loop {
            let mut waiting = None;
            for container in self.containers().await? {
                let state = &container["State"];
                let id = container["Id"].as_str().unwrap_or_default();
                let name = service_of(&container);
                let health =
                    state.get("Health").or(state.get("Healthcheck")).unwrap_or(&Value::Null);
                let problem = match (
                    state["Status"].as_str(),
                    health["Status"].as_str(),
                    state["ExitCode"].as_i64(),
                ) {
                    _ if name == own => continue,
                    (Some("exited"), _, Some(code @ 1..)) => {
                        format!("exited with {code}: {}", self.last_output(id).await)
                    }
                    (Some("running"), Some("unhealthy"), _) => {
                        let last =
                            health["Log"].as_array().and_then(|log| log.last()?["Output"].as_str());
                        format!("is unhealthy: {}", last.unwrap_or_default().trim())
                    }
                    (Some("exited"), ..) | (Some("running"), None | Some("" | "healthy"), _) => {
                        continue;
                    }
                    _ => {
                        // Podman leaves this to systemd, which a host may not have.
                        if !self.flavour().is_docker() {
                            let _ = self.engine(&["healthcheck", "run", id]).await;
                        }
                        waiting = Some(name.to_owned());
                        continue;
                    }
                };
                return Err(Error::new(
                    ErrorCode::BackendFailed,
                    printable(&format!("the service {name:?} {problem}")),
                ));
            }
            match (waiting, &started) {
                (Some(_), Ok(_)) if Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(250)).await
                }
                (Some(name), Ok(_)) => {
                    let message = format!(
                        "the service {name:?} was not healthy within {}",
                        format_duration(limit)
                    );
                    return Err(Error::new(ErrorCode::BackendFailed, message)
                        .with_hint("raise compose-ssh.timeout"));
                }
                _ => {
                    return started
                        .map(drop)
                        .map_err(|error| error.because("the services did not start"));
                }
            }
        }
    }

    async fn last_output(&self, container: &str) -> String {
        let said = self
            .runner
            .script(r#""$1" logs --tail=3 "$2" 2>&1"#, [self.flavour().engine(), container])
            .await;
        said.unwrap_or_default().trim().replace('\n', "; ")
    }
}
