//! The `[namespace]` table of a profile, and the plan for a sandbox.

use sandboxer_guest::plan::launch::ROOT_CAPABILITIES;
use serde::Deserialize;

use super::NAME;
use crate::Result;
use crate::backend::Plan;
use crate::backend::kit::process::isolated;
use crate::host::ids;
use crate::profile::Profile;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {}

pub fn plan(profile: &Profile) -> Result<Plan> {
    profile.settings::<Settings>(NAME)?;
    isolated::plan(NAME, profile)
}

pub fn on_image(profile: &Profile) -> Result<Plan> {
    let ids = ids::kind_of(&ids::chosen(profile.ids)?);
    let capabilities = ROOT_CAPABILITIES.map(Into::into).into();
    Ok(Plan { ids, capabilities, setuid: true, ..plan(profile)? })
}
