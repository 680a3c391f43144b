//! The `[local]` table of a profile, and the plan for a sandbox.

use serde::Deserialize;

use super::NAME;
use crate::Result;
use crate::backend::Plan;
use crate::profile::Profile;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {}

pub fn plan(profile: &Profile) -> Result<Plan> {
    profile.settings::<Settings>(NAME)?;
    Ok(Plan::default())
}
