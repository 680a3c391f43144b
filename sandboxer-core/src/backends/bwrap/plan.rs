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
    let unavailable = |message: String| Error::new(ErrorCode::BackendUnavailable, message);
    if let Some(program) = profile.settings::<Settings>(NAME)?.program {
        return match program.is_absolute() && program.is_file() {
            true => Ok(program),
            false => Err(unavailable(format!("there is no bubblewrap at {program:?}"))
                .with_hint("set bwrap.program to its absolute path")),
        };
    }
    find_program("bwrap").ok_or_else(|| {
        unavailable("bubblewrap is not installed: there is no `bwrap` on PATH".into()).with_hint(
            "`sandboxer install bwrap`, or use the namespace backend, which needs nothing",
        )
    })
}
