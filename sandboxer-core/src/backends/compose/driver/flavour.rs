//! Which Compose the SSH host has.

use serde::{Deserialize, Serialize};

use crate::backend::kit::remote::Runner;
use crate::{Error, ErrorCode, Result};

/// The programs that can bring up a compose file.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum Flavour {
    #[serde(rename = "docker compose")]
    Plugin,
    #[serde(rename = "docker-compose")]
    Standalone,
    #[serde(rename = "podman-compose")]
    Podman,
}

impl Flavour {
    pub fn command(self) -> &'static [&'static str] {
        match self {
            Self::Plugin => &["docker", "compose"],
            Self::Standalone => &["docker-compose"],
            Self::Podman => &["podman-compose"],
        }
    }

    pub fn is_docker(self) -> bool {
        self != Self::Podman
    }

    pub fn engine(self) -> &'static str {
        if self.is_docker() { "docker" } else { "podman" }
    }

    /// The first that the host has, and whose engine answers.
    pub async fn find(runner: &Runner, wanted: Option<Self>) -> Result<Self> {
        let all = [Self::Plugin, Self::Standalone, Self::Podman]
            .into_iter()
            .filter(|it| wanted.is_none_or(|wanted| wanted == *it));
        let mut first_failure = None;
        for flavour in all.clone() {
            let is_there = match flavour.command() {
                [program] => runner.script(r#"command -v "$1""#, [program]).await,
                command => runner.run([command, &["version"]].concat()).await,
            };
            match is_there {
                Err(error) if error.code() == ErrorCode::ConnectionLost => return Err(error),
                Err(_) => continue,
                Ok(_) => {}
            }
            match runner.run([flavour.engine(), "ps", "--quiet", "--last=1"]).await {
                Ok(_) => return Ok(flavour),
                Err(error) => first_failure = first_failure.or(Some((flavour, error))),
            }
        }
        Err(match first_failure {
            Some((flavour, error)) => error
                .reword(ErrorCode::BackendUnavailable, |said| {
                    format!("{} does not work on the SSH host: {said}", flavour.engine())
                })
                .with_hint("start it there, and let the SSH user use it"),
            None => {
                let names: Vec<_> = all.map(|it| format!("`{}`", it.command().join(" "))).collect();
                Error::new(
                    ErrorCode::BackendUnavailable,
                    format!("the SSH host has no Compose: looked for {}", names.join(", ")),
                )
                .with_hint("install one there, on the PATH of a login with no terminal")
            }
        })
    }
}
