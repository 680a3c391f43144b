//! The `kubernetes` backend: a pod a sandbox, through the user's own `kubectl`.
//!
//! ```text
//! caller ─> shim ─> kubectl exec ─> relay ─> shim ─> guest
//!           (here)                   (one container)    (another)
//! ```
//!
//! The pod's shim holds the expiry. It has a container of its own, so that the workload can neither
//! reach its socket nor kill what carries the connection.

mod driver;
mod plan;

use async_trait::async_trait;
use driver::cluster::{Cluster, Place};
use driver::pod::{self, Pod};
pub use plan::Settings;

use crate::backend::kit::{image, launcher, remote};
use crate::backend::{
    Backend, Capability, Condition, Created, Plan, Purpose, SandboxContext, Started, StateDir,
    Swept,
};
use crate::model::unsupported;
use crate::profile::Profile;
use crate::{Error, Result};

const NAME: &str = "kubernetes";

pub struct Kubernetes;

#[async_trait]
impl Backend for Kubernetes {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        use Capability::*;
        // Not `Resume`: a pod's containers are never started again, and its deadline cannot be put off.
        &[
            Isolation,
            OwnerExec,
            Images,
            Accounts,
            Limits,
            NoNetwork,
            Gateway,
            SetupNetwork,
            Reopen,
            PrivateFolders,
            WorkspaceDir,
        ]
    }

    async fn plan(&self, profile: &Profile) -> Result<Plan> {
        plan::plan(profile)
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        let settings: Settings = context.profile().settings(NAME)?;
        let state = context.state_dir();
        let cluster = Cluster::new(state, Place::find(state, &settings).await?)?;
        let pod = Pod::create(context, cluster, &settings).await?;
        pod.bring_up(settings.timeout).await?;
        // Nothing in a restricted pod could write to a folder of the image.
        let asks = !settings.restricted
            && context.source().is_none()
            && context.profile().workspace.dir.is_none();
        let own = if asks { Some(pod.image_workdir().await?) } else { None };
        Ok(Created {
            workdir: Some(image::workdir(context, own.as_deref())?),
            ..Created::default()
        })
    }

    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        let settings = context.profile().settings(NAME)?;
        let turn = remote::turn(context).await?;
        self.stop(context).await?;
        let pod = Pod::of(context)?.ok_or_else(|| unsupported(NAME, "find the pod"))?;
        match purpose {
            Purpose::Work => pod.attach(&settings).await,
            Purpose::ReadFiles => Ok(pod.read_files(&settings).await?.holding(turn).into()),
        }
    }

    /// The shim here passes the end on to the pod's.
    async fn stop(&self, context: &SandboxContext) -> Result<()> {
        launcher::stop(context).await
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        self.stop(context).await?;
        match Pod::of(context)? {
            Some(pod) => pod.delete().await,
            None => Ok(()),
        }
    }

    /// The cluster is asked only when the shim has lost the pod, or cannot say why it ended.
    async fn inspect(&self, context: &SandboxContext) -> Condition {
        let known = launcher::inspect(context);
        let is_in_doubt = match &known {
            Condition::Running => launcher::is_disconnected(context),
            Condition::Ended { reason, .. } => reason == launcher::GUEST_KILLED,
        };
        match (is_in_doubt, Pod::of(context)) {
            (true, Ok(Some(pod))) => {
                pod.ending().await.map_or(known, |reason| Condition::ended(reason, None))
            }
            _ => known,
        }
    }

    async fn sweep(&self, state: &StateDir, dry_run: bool) -> Swept {
        let mut swept = Swept::default();
        for place in Place::used(state) {
            let cause = format!("cannot look for stray pods in {place}");
            let look = async {
                let cluster = Cluster::new(state, place)?;
                Ok::<_, Error>((pod::strays(&cluster, state).await?, cluster))
            };
            match look.await {
                Ok((strays, cluster)) => {
                    for id in strays {
                        let removed = if dry_run { Ok(()) } else { cluster.delete(&id).await };
                        swept.strays.push((id, removed));
                    }
                }
                Err(error) => swept.unchecked.push(error.because(&cause)),
            }
        }
        swept
    }

    async fn examine(&self, state: &StateDir, profile: &Profile) -> Result<()> {
        let cluster = Cluster::new(state, Place::find(state, &profile.settings(NAME)?).await?)?;
        cluster.get("?limit=1").await.map(drop)
    }
}
