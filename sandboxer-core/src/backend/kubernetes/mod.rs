//! The `kubernetes` backend: a pod a sandbox, through the user's own `kubectl`.
//!
//! ```text
//! caller ─> keeper ─> kubectl exec ─> relay ─> keeper ─> guest
//!           (here)                   (one container)    (another)
//! ```
//!
//! The pod's keeper holds the expiry. It has a container of its own, so that the workload can neither
//! reach its socket nor kill what carries the connection.

mod cluster;
mod manifest;
mod pod;

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use cluster::{Cluster, Place};
use pod::Pod;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Backend, Capability, Condition, Estate, Provisioned, Site, Transport, launcher, remote,
    unsupported,
};
use crate::profile::{NetworkMode, Profile, duration_setting};
use crate::{Reachability, Result, SandboxId};

const NAME: &str = "kubernetes";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    context: Option<String>,
    namespace: Option<String>,
    runtime_class: Option<String>,
    node_selector: BTreeMap<String, String>,
    tolerations: Vec<serde_json::Map<String, Value>>,
    labels: BTreeMap<String, String>,
    pull_secrets: Vec<String>,
    helper_image: String,
    restricted: bool,
    #[serde(deserialize_with = "duration_setting")]
    timeout: Duration,
    /// How long the pod keeps its files once the workload has ended.
    #[serde(deserialize_with = "duration_setting")]
    retention: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            context: None,
            namespace: None,
            runtime_class: None,
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            labels: BTreeMap::new(),
            pull_secrets: Vec::new(),
            helper_image: "docker.io/library/busybox:stable".into(),
            restricted: false,
            timeout: Duration::from_secs(300),
            retention: Duration::from_secs(24 * 3600),
        }
    }
}

pub(super) struct Kubernetes;

#[async_trait]
impl Backend for Kubernetes {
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
            NoNetwork,
            Gateway,
            SetupNetwork,
            PrivateFolders,
            Reopen,
        ]
    }

    async fn preflight(&self, profile: &Profile) -> Result<()> {
        let (settings, network) = (profile.settings::<Settings>(NAME)?, &profile.network);
        let is_open = |mode| mode == NetworkMode::Open;
        let setup_is_open = is_open(
            network.setup_mode.filter(|_| !profile.setup.is_empty()).unwrap_or(network.mode),
        );
        let refuse = |what, hint: &str| Err(unsupported(NAME, what).with_hint(hint));
        if profile.limits.pids.is_some() {
            refuse(
                "enforce limits.pids",
                "a node sets that for all its pods, with the kubelet's podPidsLimit",
            )
        } else if settings.runtime_class.is_some() && profile.limits.min_free_disk > Some(0) {
            // Under another runtime the guest may see neither the node's disk nor who writes to it.
            refuse(
                "enforce limits.min_free_disk under a runtime_class",
                "set limits.disk, which the node holds",
            )
        } else if is_open(network.mode) && !setup_is_open {
            refuse("open a network that was closed for setup", "leave network.setup_mode out")
        } else if settings.restricted && !is_open(network.mode) {
            refuse("close the network of a restricted pod", cluster::NETWORK_FIX)
        } else if settings.restricted && manifest::restricted_id(profile).is_none() {
            Err(profile.mistake("user", "in a restricted pod, it must be a number above 0"))
        } else {
            Cluster::program().map(drop)
        }
    }

    async fn provision(&self, site: &Site) -> Result<Provisioned> {
        let settings: Settings = site.profile().settings(NAME)?;
        let cluster = Cluster::new(&site.estate(), Place::find(&site.estate(), &settings).await?)?;
        let pod = Pod::create(site, cluster, &settings).await?;
        pod.bring_up(settings.timeout).await?;
        pod.attach(&settings).await
    }

    fn reachability(&self, site: &Site) -> Reachability {
        let (engine, name) = (Some(NAME.into()), Some(site.id().to_string()));
        Reachability { engine, name, ..Reachability::default() }
    }

    async fn destroy(&self, site: &Site) -> Result<()> {
        launcher::stop(site, false).await?;
        match Pod::of(site)? {
            Some(pod) => pod.delete().await,
            None => Ok(()),
        }
    }

    async fn connect(&self, site: &Site) -> Result<Transport> {
        launcher::connect(site.dir()).await
    }

    /// The cluster is asked only when the keeper has lost the pod, or cannot say why it ended.
    async fn inspect(&self, site: &Site) -> Condition {
        let known = launcher::inspect(site);
        let is_in_doubt = match &known {
            Condition::Running => launcher::is_adrift(site),
            Condition::Ended { reason, .. } => reason == launcher::GUEST_KILLED,
        };
        match (is_in_doubt, Pod::of(site)) {
            (true, Ok(Some(pod))) => {
                pod.ending().await.map_or(known, |reason| Condition::ended(reason, None))
            }
            _ => known,
        }
    }

    async fn switch_network(&self, site: &Site) -> Result<Provisioned> {
        launcher::stop(site, false).await?;
        let pod = Pod::of(site)?.ok_or_else(|| unsupported(NAME, "find the pod"))?;
        pod.attach(&site.profile().settings(NAME)?).await
    }

    async fn reopen(&self, site: &Site) -> Result<Transport> {
        let turn = remote::turn(site).await?;
        launcher::stop(site, false).await?;
        let pod = Pod::of(site)?.ok_or_else(|| unsupported(NAME, "find the pod"))?;
        Ok(pod.visit(&site.profile().settings(NAME)?).await?.holding(turn))
    }

    async fn sweep(&self, estate: &Estate, dry_run: bool) -> Vec<(SandboxId, Result<()>)> {
        let mut swept = Vec::new();
        for cluster in
            Place::used(estate).into_iter().filter_map(|place| Cluster::new(estate, place).ok())
        {
            for id in pod::strays(&cluster, estate).await {
                let removed = if dry_run { Ok(()) } else { cluster.delete(&id).await };
                swept.push((id, removed));
            }
        }
        swept
    }

    async fn examine(&self, estate: &Estate, profile: &Profile) -> Result<()> {
        let cluster = Cluster::new(estate, Place::find(estate, &profile.settings(NAME)?).await?)?;
        cluster.get("?limit=1").await.map(drop)
    }
}
