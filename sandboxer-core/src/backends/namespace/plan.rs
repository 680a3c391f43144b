//! The `[namespace]` table of a profile, and the plan for a sandbox.

use sandboxer_guest::plan::launch::ROOT_CAPABILITIES;
use serde::Deserialize;

use super::NAME;
use crate::Result;
use crate::backend::kit::process::isolated;
use crate::backend::{Ids, Plan};
use crate::host::ids;
use crate::profile::{IdsChoice, Profile};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {}

pub fn plan(profile: &Profile) -> Result<Plan> {
    profile.settings::<Settings>(NAME)?;
    isolated::plan(NAME, profile)
}

pub fn on_image(profile: &Profile) -> Result<Plan> {
    let ids = match profile.ids {
        IdsChoice::Auto => ids::range().map_or(Ids::Single, |_| Ids::Range),
        IdsChoice::Range => ids::range().map(|_| Ids::Range)?,
        IdsChoice::Single => Ids::Single,
    };
    let capabilities = ROOT_CAPABILITIES.map(Into::into).into();
    Ok(Plan { ids, capabilities, setuid: true, ..plan(profile)? })
}
