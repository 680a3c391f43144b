//! The `namespace` backend: the launcher builds the sandbox with nothing but the kernel.

mod driver;
mod plan;
mod snapshots;

use std::path::PathBuf;

use async_trait::async_trait;
use sandboxer_guest::plan::launch::Isolation;

use crate::backend::kit::IMAGE_BACKEND;
use crate::backend::kit::process::{self, isolated};
use crate::backend::{Backend, Capability, Created, Plan, Purpose, SandboxContext, Started};
use crate::backend::{Layered, Snapshots};
use crate::profile::Profile;
use crate::{Reachability, Result};

const NAME: &str = "namespace";

/// On the host's system.
pub struct Namespace;

/// On an image.
pub struct OnImage;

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
        process::kill(context).await
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        process::kill_and_remove(context).await
    }

    fn reachability(&self, context: &SandboxContext) -> Reachability {
        process::reachability(context)
    }

    fn host_folders(&self, context: &SandboxContext) -> Option<[PathBuf; 4]> {
        process::host_folders(context)
    }

    fn with_image(&self) -> Option<&dyn Backend> {
        Some(&OnImage)
    }
}

#[async_trait]
impl Backend for OnImage {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        IMAGE_BACKEND
    }

    async fn plan(&self, profile: &Profile) -> Result<Plan> {
        plan::on_image(profile)
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        driver::create(context).await
    }

    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        driver::start(context, purpose).await
    }

    async fn stop(&self, context: &SandboxContext) -> Result<()> {
        process::kill(context).await
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        process::kill_and_remove(context).await
    }

    /// Root inside could make any path to the workspace lead elsewhere on the host, so none is given.
    fn reachability(&self, context: &SandboxContext) -> Reachability {
        Reachability { workspace_dir: None, ..process::reachability(context) }
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(self)
    }

    fn layered(&self) -> Option<&dyn Layered> {
        Some(self)
    }
}
