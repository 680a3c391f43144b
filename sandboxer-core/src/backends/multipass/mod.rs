//! The `multipass` backend: an instance a sandbox, named by its id.

mod driver;
mod plan;
mod snapshots;

use async_trait::async_trait;
use driver::client::Client;
use driver::instance::{DISK_USE, Instance};
use snapshots::Rollback;

use crate::Result;
use crate::backend::kit::launcher;
use crate::backend::kit::remote::{self, RemoteDir};
use crate::backend::{
    Backend, Capability, Created, Plan, Purpose, SandboxContext, Snapshots, Started, StateDir,
};
use crate::profile::Profile;
use crate::state::remove_tree;

const NAME: &str = "multipass";

pub struct Multipass;

#[async_trait]
impl Backend for Multipass {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        use Capability::*;
        &[
            Isolation,
            OwnerExec,
            Images,
            Accounts,
            Limits,
            Gateway,
            Reopen,
            Resume,
            ColdSnapshots,
            WorkspaceDir,
        ]
    }

    async fn plan(&self, profile: &Profile) -> Result<Plan> {
        plan::plan(profile)
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        self.examine(context.state_dir(), context.profile()).await?;
        let instance = Instance::of(context).await?;
        instance.supervise().await?;
        match context.snapshot() {
            Some(storage) => {
                instance.clone_from(&snapshots::held(&instance.client, storage).await?).await?
            }
            None => instance.launch().await?,
        }
        Ok(Created::default())
    }

    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        let turn = remote::turn(context).await?;
        let instance = Instance::of(context).await?;
        // Only a machine that has just been created has no handle, and its supervisor is waiting.
        if !context.handle.is_null() {
            instance.stop().await?;
            instance.recover().await?;
            instance.supervise().await?;
        }
        if let Some(Rollback { source }) = context.handle() {
            instance.replace_with(&source).await?;
        }
        if purpose == Purpose::Work {
            return instance.start().await;
        }
        let (_, plan) = instance.boot().await?;
        let transport = instance.remote.start_for_reading(context, &instance.runner, &plan).await?;
        Ok(transport.holding(turn).into())
    }

    async fn stop(&self, context: &SandboxContext) -> Result<()> {
        let instance = Instance::of(context).await?;
        // A snapshot only reports this, so it must not keep the machine from stopping.
        let _ = instance.note_disk_use().await;
        instance.stop().await
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        if RemoteDir::<()>::of(context)?.is_none() {
            return Ok(());
        }
        let _turn = remote::turn(context).await?;
        let instance = Instance::of(context).await?;
        // In this order, the supervisor has no machine to shut down with care.
        launcher::stop(context).await?;
        instance.client.delete(instance.name).await?;
        instance.forget_previous().await?;
        instance.stop().await?;
        remove_tree(&context.dir().join(DISK_USE))?;
        instance.remote.remove(context, &instance.runner).await
    }

    async fn examine(&self, state: &StateDir, _: &Profile) -> Result<()> {
        Client::new(state)?.run(&["list", "--format=json"]).await.map(drop)
    }

    fn snapshots(&self) -> Option<&dyn Snapshots> {
        Some(self)
    }
}
