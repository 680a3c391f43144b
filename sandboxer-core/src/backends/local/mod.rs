//! The `local` backend: the guest is a plain process of the caller's, with no isolation.

mod plan;

use std::path::PathBuf;

use async_trait::async_trait;
use sandboxer_guest::plan::launch::Isolation;

use crate::backend::kit::launcher;
use crate::backend::kit::process::{self, Storage};
use crate::backend::{Backend, Capability, Created, Plan, Purpose, SandboxContext, Started};
use crate::profile::Profile;
use crate::{Reachability, Result};

const NAME: &str = "local";

pub struct Local;

#[async_trait]
impl Backend for Local {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        use Capability::*;
        &[OwnerExec, BindWorkspace, Gateway, Reopen, Resume, PrivateFolders]
    }

    async fn plan(&self, profile: &Profile) -> Result<Plan> {
        plan::plan(profile)
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        let created = process::create(context, None)?;
        Ok(Created { workdir: created.host_workspace.clone(), ..created })
    }

    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        if purpose == Purpose::Work && launcher::has_started(context) {
            self.stop(context).await?;
        }
        let Storage { home, tmp, .. } = Storage::of(context);
        let launch = process::launch_of(&[("HOME", &home), ("TMPDIR", &tmp)]);
        let guest = process::start(NAME, context, purpose, launch, || Ok(Isolation::None)).await?;
        let handle = serde_json::json!(guest.process);
        Ok(Started { handle, shares_loopback: true, ..guest.transport.into() })
    }

    async fn stop(&self, context: &SandboxContext) -> Result<()> {
        launcher::stop(context).await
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
