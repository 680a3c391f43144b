//! The `[vm-packer]` table of a profile, and the plan for a sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::NAME;
use crate::backend::Plan;
use crate::backend::kit::remote::Ssh;
use crate::backend::kit::vm;
use crate::model::unsupported;
use crate::profile::{Limits, NetworkMode, Profile, duration_setting};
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
        check_login(&settings, profile)?;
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
        (None, None, true) => check_existing(profile),
        (Some(_), None, false) | (None, Some(_), false) => vm::check_limits(NAME, &profile.limits),
        (None, None, false) => {
            Err(Error::new(ErrorCode::BackendUnavailable, "no machine is named to boot or use")
                .with_hint(choices))
        }
        _ => Err(profile.mistake(NAME, format!("{choices}, and no more"))),
    }?;
    Ok(vm::plan())
}

fn check_login(settings: &Settings, profile: &Profile) -> Result<()> {
    let is_key = |key: &String| key.trim().contains(' ') && !key.trim().contains(char::is_control);
    let (key, cause) = match settings {
        Settings { login: Some(name), .. } if !vm::is_login(name) => {
            ("login", "is not the name of an account")
        }
        Settings { host_key: Some(key), .. } if !is_key(key) => {
            ("host_key", "is not a public key, such as \"ssh-ed25519 AAAA...\"")
        }
        Settings { login: None, identity_file: Some(_), .. } => {
            ("identity_file", "needs vm-packer.login")
        }
        _ => return Ok(()),
    };
    Err(profile.mistake(&format!("{NAME}.{key}"), cause))
}

fn check_existing(profile: &Profile) -> Result<()> {
    Ssh::of(profile)?.required_host()?;
    let what = if profile.limits != Limits::default() {
        "enforce limits"
    } else if profile.network.mode.is_filtered()
        || profile.network.setup_mode.is_some_and(NetworkMode::is_filtered)
    {
        "enforce an allowlist or \"internet\""
    } else {
        return Ok(());
    };
    Err(unsupported(NAME, &format!("{what} on a machine that already runs"))
        .with_hint("give an image or a template, for a machine of the sandbox's own"))
}
