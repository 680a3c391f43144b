//! The `namespace` backend: the launcher builds the sandbox with nothing but the kernel.

mod plan;

use std::path::PathBuf;

use async_trait::async_trait;
use sandboxer_guest::plan::launch::Isolation;

use crate::backend::kit::launcher;
use crate::backend::kit::process::{self, isolated};
use crate::backend::{Backend, Capability, Created, Plan, Purpose, SandboxContext, Started};
use crate::profile::Profile;
use crate::{Reachability, Result};

const NAME: &str = "namespace";

pub struct Namespace;

#[async_trait]
impl Backend for Namespace {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        isolated::CAPABILITIES
    }

    async fn plan(&self, profile: &Profile) -> Result<Plan> {
        plan::plan(profile)
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        isolated::create(context)
    }

    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        isolated::start(NAME, context, purpose, |layout| Ok(Isolation::Namespace(layout))).await
    }

    async fn stop(&self, context: &SandboxContext) -> Result<()> {
        launcher::kill(context).await
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        self.stop(context).await?;
        process::remove(context).await
    }

    fn reachability(&self, context: &SandboxContext) -> Reachability {
        process::reachability(context)
    }

    fn host_folders(&self, context: &SandboxContext) -> Option<[PathBuf; 4]> {
        process::host_folders(context)
    }
}
