//! The `[vm-packer]` table of a profile, and the plan for a sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::NAME;
use super::driver::{existing, login};
use crate::backend::Plan;
use crate::backend::kit::remote::Ssh;
use crate::backend::kit::vm;
use crate::profile::{Profile, duration_setting};
use crate::{Error, ErrorCode, Result};

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub template: Option<PathBuf>,
    pub variables: BTreeMap<String, String>,
    pub existing: bool,
    pub login: Option<String>,
    pub identity_file: Option<PathBuf>,
    pub host_key: Option<String>,
    pub emulate: bool,
    pub qemu_args: Vec<String>,
    #[serde(deserialize_with = "duration_setting")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Seconds"))]
    pub build_timeout: Duration,
    #[serde(deserialize_with = "duration_setting")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Seconds"))]
    pub boot_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            template: None,
            variables: BTreeMap::new(),
            existing: false,
            login: None,
            identity_file: None,
            host_key: None,
            emulate: false,
            qemu_args: Vec::new(),
            build_timeout: Duration::from_secs(3600),
            boot_timeout: Duration::from_secs(300),
        }
    }
}

impl Settings {
    pub fn of(profile: &Profile) -> Result<Self> {
        let mut settings: Self = profile.settings(NAME)?;
        for (key, path) in
            [("template", &mut settings.template), ("identity_file", &mut settings.identity_file)]
        {
            let resolve = |path| profile.host_path(&format!("{NAME}.{key}"), path);
            *path = path.as_deref().map(resolve).transpose()?;
        }
        login::check(&settings, profile)?;
        Ok(settings)
    }
}

pub fn plan(profile: &Profile) -> Result<Plan> {
    let settings = Settings::of(profile)?;
    Ssh::of(profile)?;
    Ssh::program()?;
    let choices = "give one of image, vm-packer.template and vm-packer.existing";
    match (&profile.image, &settings.template, settings.existing) {
        // Its sandboxes share one filesystem, in which only a mount gives each its own workspace.
        (None, None, true) if profile.workspace.dir.is_some() => {
            Err(profile
                .mistake("workspace.dir", "an existing machine has the workspace in /workspace"))
        }
        (None, None, true) => existing::check(profile),
        (Some(_), None, false) | (None, Some(_), false) => vm::check_limits(NAME, &profile.limits),
        (None, None, false) => {
            Err(Error::new(ErrorCode::BackendUnavailable, "no machine is named to boot or use")
                .with_hint(choices))
        }
        _ => Err(profile.mistake(NAME, format!("{choices}, and no more"))),
    }?;
    Ok(vm::plan())
}
