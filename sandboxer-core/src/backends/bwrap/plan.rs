//! The `[bwrap]` table of a profile, and the plan for a sandbox.

use std::path::PathBuf;

use serde::Deserialize;

use super::NAME;
use crate::backend::Plan;
use crate::backend::kit::process::isolated;
use crate::host::find_program;
use crate::profile::Profile;
use crate::{Error, ErrorCode, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    program: Option<PathBuf>,
}

pub fn plan(profile: &Profile) -> Result<Plan> {
    program(profile)?;
    isolated::plan(NAME, profile)
}

/// The bubblewrap to run.
pub fn program(profile: &Profile) -> Result<PathBuf> {
    let unavailable = |message: &str, hint: &str| {
        Error::new(ErrorCode::BackendUnavailable, message).with_hint(hint)
    };
    match profile.settings::<Settings>(NAME)?.program {
        Some(program) if program.is_absolute() && program.is_file() => Ok(program),
        Some(program) => Err(unavailable(
            &format!("there is no bubblewrap at {program:?}"),
            "set bwrap.program to its absolute path",
        )),
        None => find_program("bwrap").ok_or_else(|| {
            unavailable(
                "bubblewrap is not installed: there is no `bwrap` on PATH",
                "`sandboxer install bwrap`, or use the namespace backend, which needs nothing",
            )
        }),
    }
}
