//! The `[podman]` or `[docker]` table of a profile, and the plan for a sandbox.

use std::path::PathBuf;

use serde::Deserialize;

use super::Container;
use super::driver::diagnosis;
use crate::backend::kit::container;
use crate::backend::{Backend, Plan};
use crate::host::find_program;
use crate::profile::Profile;
use crate::{Error, ErrorCode, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    program: Option<PathBuf>,
}

pub fn plan(kind: Container, profile: &Profile) -> Result<Plan> {
    program(kind, profile)?;
    diagnosis::check_rootless(kind)?;
    Ok(container::plan(profile))
}

/// The engine's command.
pub fn program(kind: Container, profile: &Profile) -> Result<PathBuf> {
    let name = kind.name();
    let code = ErrorCode::BackendUnavailable;
    match profile.settings::<Settings>(name)?.program {
        Some(program) if program.is_absolute() && program.is_file() => Ok(program),
        Some(program) => Err(Error::new(code, format!("there is no {name} at {program:?}"))
            .with_hint(format!("set {name}.program to its absolute path"))),
        None => find_program(name).ok_or_else(|| {
            Error::new(code, format!("{name} is not installed: there is no `{name}` on PATH"))
                .with_hint(format!("`sandboxer install {name}`"))
        }),
    }
}
