//! The plan for a sandbox. This backend has no table in a profile.

use super::NAME;
use super::driver::client::Client;
use crate::Result;
use crate::backend::Plan;
use crate::backend::kit::remote::Ssh;
use crate::backend::kit::vm;
use crate::profile::Profile;

pub fn plan(profile: &Profile) -> Result<Plan> {
    vm::check_limits(NAME, &profile.limits)?;
    Client::program()?;
    Ssh::program()?;
    Ok(vm::plan())
}
