//! One sandbox's pod: made, brought up, reached, and found to have ended.

use std::fs;
use std::time::Duration;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::ShimPlan;
use sandboxer_guest::plan::remote::POD_SHIM;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;

use super::cluster::{Cluster, Place, explain, is_passing};
use super::manifest::{self, GUEST, INSTALLER, PID_SCOPE_LABEL, SANDBOX, SHIM, STATE_LABEL};
use super::status::{condition, failed, pull_failure, start_failure, state, words};
use crate::backend::kit::remote::check_machine;
use crate::backend::kit::{container, launcher};
use crate::backend::{SandboxContext, Started};
use crate::backends::kubernetes::plan::{NETWORK_FIX, Settings};
use crate::connection::Transport;
use crate::model::{format_duration, printable};
use crate::profile::{Limits, NetworkMode};
use crate::state::{StateDir, remove_tree};
use crate::{Enforced, Error, ErrorCode, Progress, Result, SandboxId};

/// In the sandbox's folder, for as long as the cluster may hold its pod.
const NOTE: &str = "pod.json";

#[derive(Serialize, Deserialize)]
struct Note<P> {
    place: P,
    uid: Value,
}

pub struct Pod<'a> {
    context: &'a SandboxContext,
    cluster: Cluster,
    /// What tells it from another of its name.
    uid: Value,
}

impl<'a> Pod<'a> {
    pub async fn create(
        context: &'a SandboxContext,
        cluster: Cluster,
        settings: &Settings,
    ) -> Result<Self> {
        let mut pod = Self { context, cluster, uid: Value::Null };
        pod.cluster.place.note_use(context.state_dir())?;
        pod.note()?;
        match pod.cluster.create(&manifest::pod(context, settings)).await {
            Ok(made) => pod.uid = made["metadata"]["uid"].clone(),
            // Asking again could only fail again. If there is a pod after all, `gc` finds its label.
            Err(error) => return remove_tree(&context.dir().join(NOTE)).and(Err(error)),
        }
        pod.note()?;
        Ok(pod)
    }

    fn note(&self) -> Result<()> {
        self.context.write_note(NOTE, &Note { place: &self.cluster.place, uid: self.uid.clone() })
    }

    pub fn of(context: &'a SandboxContext) -> Result<Option<Self>> {
        let Some(Note::<Place> { place, uid }) = context.read_note(NOTE)? else { return Ok(None) };
        Ok(Some(Self { context, cluster: Cluster::new(context.state_dir(), place)?, uid }))
    }

    /// Copies the guest in through the first container, which is the only one that needs a shell.
    pub async fn bring_up(&self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        self.context.listener.tell(Progress::Engine { step: "waiting for a node" });
        self.wait_for(&[INSTALLER], deadline, limit).await?;
        let path = self.context.state_dir().guest_program()?;
        let guest = fs::read(&path).context(|| format!("cannot read the guest {path:?}"))?;
        // The container ends, and takes this command along, once the guest has its name. So that comes after.
        let copy = format!(
            "uname -sm && cd ${{0%/*}} && head -c {0} >new && test $(wc -c <new) -eq {0} && chmod 555 new && \
             ( (sleep 0.1; mv new $0) </dev/null >/dev/null 2>&1 & )",
            guest.len()
        );
        let machine = self
            .cluster
            .run(
                &self.cluster.exec_args(self.context.id(), INSTALLER, &["sh", "-c", &copy, GUEST]),
                &guest,
            )
            .await?;
        check_machine(&machine, &guest)?;
        self.context.listener.tell(Progress::Engine { step: "starting the pod" });
        self.wait_for(&[SHIM, SANDBOX], deadline, limit).await
    }

    pub async fn image_workdir(&self) -> Result<String> {
        let ask = self.cluster.exec_args(self.context.id(), SANDBOX, &[GUEST, "pod-workdir"]);
        Ok(self.cluster.run(&ask, &[]).await?.trim_end_matches('\n').into())
    }

    async fn wait_for(&self, names: &[&str], deadline: Instant, limit: Duration) -> Result<()> {
        let all_run = |event: &Value| {
            names.iter().all(|name| state(&event["object"], name).get("running").is_some())
        };
        let mut last = Value::Null;
        let mut failed_pull = None;
        loop {
            let is_news = |event: &Value| failed_pull.is_none() && pull_failure(event).is_some();
            let enough =
                |event: &Value| all_run(event) || start_failure(event).is_some() || is_news(event);
            let left = deadline.saturating_duration_since(Instant::now());
            match self.cluster.watch(self.context.id(), left, enough).await {
                Ok(event) if event["object"]["kind"] == "Pod" => last = event,
                Err(error) if !is_passing(&error) || left.is_zero() => return Err(error),
                _ => {}
            }
            if let Some(error) = start_failure(&last) {
                return Err(error);
            } else if all_run(&last) {
                return Ok(());
            }
            // The first says why. A later one may only say that the kubelet is waiting.
            failed_pull = failed_pull.or(pull_failure(&last));
            if Instant::now() < deadline {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            } else if let Some(error) = failed_pull {
                return Err(error);
            }
            let scheduled = condition(&last["object"], "PodScheduled");
            let limit = format_duration(limit);
            if scheduled["status"] != "False" {
                return Err(failed(format!("the pod did not start within {limit}"))
                    .with_hint("if its image is large, raise kubernetes.timeout"));
            }
            let message = format!("no node took the pod within {limit}: {}", words(scheduled));
            return Err(Error::new(ErrorCode::ResourceExhausted, printable(&message)).with_hint(
                "check limits, kubernetes.node_selector and tolerations; to wait for a new node, raise kubernetes.timeout",
            ));
        }
    }

    /// Starts a shim here for the pod's, and checks what the cluster has made of the pod.
    pub async fn attach(&self, settings: &Settings) -> Result<Started> {
        let context = self.context;
        let tool = &self.cluster.tool;
        let attach =
            tool.argv(self.cluster.exec_args(context.id(), SHIM, &[GUEST, "relay", POD_SHIM]));
        let plan = ShimPlan { attach, halt: Vec::new(), reconnects: true };
        let (shim, transport) =
            launcher::start_shim(tool, plan, Some(context)).await.map_err(explain)?;

        let probe = launcher::probe(context).await?;
        if context.network() != NetworkMode::Open && !probe.is_offline {
            return Err(Error::new(
                ErrorCode::Unsupported,
                "the pod's network could not be closed for good",
            )
            .with_hint(NETWORK_FIX));
        }
        let asked = &context.profile().limits;
        // Another runtime holds memory and processors outside what the guest can see.
        let found =
            if settings.runtime_class.is_some() { asked.for_kernel() } else { probe.limits };
        let limits = Limits { shm: probe.shm, ..asked.as_found(found, asked.disk) };
        let enforced = Enforced {
            isolation: "container".into(),
            network: context.network(),
            seccomp: probe.has_seccomp || !context.plan().setuid,
            guest_protected: probe.is_protected && !context.plan().setuid,
            limits,
            ..Enforced::default()
        };
        let image_user = match probe.neighbour {
            Some((0, _)) | None => "root".into(),
            Some((uid, gid)) => format!("{uid}:{gid}"),
        };
        Ok(Started {
            warnings: container::warnings(context, &enforced),
            enforced,
            handle: serde_json::json!(shim),
            image_user: Some(image_user).filter(|_| !settings.restricted),
            ..transport.into()
        })
    }

    /// A connection to a guest on the files of a pod whose sandbox has ended.
    pub async fn read_files(&self, settings: &Settings) -> Result<Transport> {
        let id = self.context.id();
        let pod = self.cluster.get(&format!("/{id}")).await?.unwrap_or_default();
        let is_running = |container| state(&pod, container).get("running").is_some();
        if pod["metadata"]["uid"] != self.uid || !is_running(SHIM) || !is_running(SANDBOX) {
            let retention = format_duration(settings.retention);
            let message = format!("the pod of {id} has ended, and its files with it");
            return Err(Error::new(ErrorCode::NotReady, message).with_hint(format!(
                "unless the cluster ends it, a pod keeps them for kubernetes.retention ({retention})"
            )));
        }
        let tool = &self.cluster.tool;
        let attach = tool.argv(self.cluster.exec_args(id, SHIM, &[GUEST, "pod-visit"]));
        let plan = ShimPlan { attach, halt: Vec::new(), reconnects: false };
        let launched = launcher::start_shim(tool, plan, None).await;
        launched.map(|(_, transport)| transport).map_err(explain)
    }

    /// Why it has ended, if the cluster says that it has.
    pub async fn ending(&self) -> Option<&'static str> {
        let Some(pod) = self.cluster.get(&format!("/{}", self.context.id())).await.ok()? else {
            return Some("pod_deleted");
        };
        let disruption = condition(&pod, "DisruptionTarget");
        let ended = &state(&pod, SANDBOX)["terminated"];
        Some(match () {
            () if pod["metadata"]["uid"] != self.uid => "pod_replaced",
            () if disruption["reason"] == "DeletionByTaintManager" => "node_lost",
            () if pod["status"]["reason"] == "Evicted" || disruption["status"] == "True" => {
                "evicted"
            }
            () if pod["metadata"].get("deletionTimestamp").is_some() => "pod_deleted",
            () if ended["reason"] == "OOMKilled" => "out_of_memory",
            () if !ended.is_null()
                || state(&pod, SHIM).get("terminated").is_some()
                || pod["status"]["phase"] == "Failed" =>
            {
                launcher::GUEST_KILLED
            }
            () => return None,
        })
    }

    pub async fn delete(&self) -> Result<()> {
        self.cluster.delete(self.context.id()).await?;
        launcher::tidy(self.context.dir())?;
        remove_tree(&self.context.dir().join(NOTE))
    }
}

/// The sandboxes that have a pod with the state directory's label, and that it does not hold. Copies of one machine
/// can have the same label, so a pod that has not ended counts only if it was made from this very boot.
pub async fn strays(cluster: &Cluster, state: &StateDir) -> Result<Vec<SandboxId>> {
    let mut strays = Vec::new();
    let mut next = String::new();
    loop {
        let query =
            format!("?limit=200&labelSelector={STATE_LABEL}%3D{}&continue={next}", state.label());
        let Some(page) = cluster.get(&query).await? else { return Ok(strays) };
        let is_ours = |pod: &&Value| {
            matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
                || pod["metadata"]["labels"][PID_SCOPE_LABEL] == manifest::pid_scope()
        };
        let pods = page["items"].as_array().into_iter().flatten().filter(is_ours);
        strays.extend(
            pods.filter_map(|pod| pod["metadata"]["name"].as_str()?.parse().ok())
                .filter(|id| !state.has_sandbox(id)),
        );
        match page["metadata"]["continue"].as_str() {
            Some(token) if !token.is_empty() => next = token.into(),
            _ => return Ok(strays),
        }
    }
}
