//! The `[compose-ssh]` table of a profile, and the plan for a sandbox.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::NAME;
use super::driver::flavour::Flavour;
use crate::Result;
use crate::backend::Plan;
use crate::backend::kit::container;
use crate::backend::kit::remote::Ssh;
use crate::model::unsupported;
use crate::profile::{Profile, duration_setting};

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub file: Option<PathBuf>,
    pub service: Option<String>,
    pub profiles: Vec<String>,
    pub command: Option<Flavour>,
    #[serde(deserialize_with = "duration_setting")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Seconds"))]
    pub timeout: Duration,
    pub allow_privileged: bool,
    pub allow_host_paths: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            file: None,
            service: None,
            profiles: Vec::new(),
            command: None,
            timeout: Duration::from_secs(1800),
            allow_privileged: false,
            allow_host_paths: false,
        }
    }
}

pub fn plan(profile: &Profile) -> Result<Plan> {
    profile.settings::<Settings>(NAME)?;
    Ssh::of(profile)?.required_host()?;
    if profile.limits.disk.is_some() {
        return Err(unsupported(
            NAME,
            "enforce limits.disk: the workspace is a folder of the SSH host",
        )
        .with_hint("give that user a quota, or use podman or docker on XFS"));
    }
    Ssh::program()?;
    Ok(container::plan(profile))
}
