//! One sandbox's pod: made, brought up, reached, and found to have ended.

use std::fs;
use std::time::Duration;

use sandboxer_guest::launch::{Keep, Launch};
use sandboxer_guest::remote::POD_KEEPER;
use sandboxer_guest::wire::Context;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::Instant;

use super::Settings;
use super::cluster::{Cluster, Place, explain};
use super::manifest::{self, ESTATE_LABEL, GUEST, INSTALLER, KEEPER, SANDBOX, VANTAGE_LABEL};
use crate::backend::container::WORKDIR;
use crate::backend::remote::check_machine;
use crate::backend::{Estate, Provisioned, Site, Transport, launcher};
use crate::error::printable;
use crate::profile::{Limits, NetworkMode};
use crate::state::remove_tree;
use crate::units::format_duration;
use crate::{Enforced, Error, ErrorCode, Progress, Result, SandboxId};

/// In the sandbox's folder, for as long as the cluster may hold its pod.
const NOTE: &str = "pod.json";

#[derive(Serialize, Deserialize)]
struct Note<P> {
    place: P,
    uid: Value,
}

pub struct Pod<'a> {
    site: &'a Site,
    cluster: Cluster,
    /// What tells it from another of its name.
    uid: Value,
}

fn failed(message: String) -> Error {
    Error::new(ErrorCode::BackendFailed, printable(&message))
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    let list = |key| pod["status"][key].as_array().into_iter().flatten();
    list("initContainerStatuses").chain(list("containerStatuses"))
}

fn state<'a>(pod: &'a Value, container: &str) -> &'a Value {
    containers(pod).find(|it| it["name"] == container).map_or(&Value::Null, |it| &it["state"])
}

fn condition<'a>(pod: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

fn words(value: &Value) -> String {
    ["reason", "message"]
        .iter()
        .filter_map(|key| value[key].as_str())
        .map(str::trim)
        .collect::<Vec<_>>()
        .join(": ")
}

/// Why the pod of this event will never start.
fn trouble(event: &Value) -> Option<Error> {
    let pod = &event["object"];
    let of_a_container = containers(pod).find_map(|container| {
        let (waiting, ended) = (&container["state"]["waiting"], &container["state"]["terminated"]);
        match (waiting["reason"].as_str().unwrap_or_default(), ended["exitCode"].as_i64()) {
            // The node limits its own rate of pulls, and tries again.
            _ if words(waiting).contains("QPS") => None,
            (reason, _) if reason.contains("Image") => Some(
                failed(format!("cannot pull {}: {}", container["image"], words(waiting)))
                    .with_hint("check image, kubernetes.helper_image and kubernetes.pull_secrets"),
            ),
            (reason, _) if reason.ends_with("Error") => {
                Some(failed(format!("the pod cannot start: {}", words(waiting))))
            }
            (_, Some(1..)) => Some(failed(format!(
                "the pod's container {} has failed: {}",
                container["name"],
                words(ended)
            ))),
            _ => None,
        }
    });
    let has_ended = event["type"] == "DELETED" || pod["status"]["phase"] == "Failed";
    of_a_container.or_else(|| {
        has_ended.then(|| {
            failed(format!("the pod ended as it started {}", words(&pod["status"])).trim().into())
        })
    })
}

impl<'a> Pod<'a> {
    pub async fn create(site: &'a Site, cluster: Cluster, settings: &Settings) -> Result<Self> {
        let mut pod = Self { site, cluster, uid: Value::Null };
        pod.cluster.place.note_use(&site.estate())?;
        pod.note()?;
        match pod.cluster.create(&manifest::pod(site, settings)).await {
            Ok(made) => pod.uid = made["metadata"]["uid"].clone(),
            // Asking again could only fail again. If there is a pod after all, `gc` finds its label.
            Err(error) => return remove_tree(&site.dir().join(NOTE)).and(Err(error)),
        }
        pod.note().map(|()| pod)
    }

    fn note(&self) -> Result<()> {
        self.site.write_note(NOTE, &Note { place: &self.cluster.place, uid: self.uid.clone() })
    }

    pub fn of(site: &'a Site) -> Result<Option<Self>> {
        let Some(Note::<Place> { place, uid }) = site.read_note(NOTE)? else { return Ok(None) };
        Ok(Some(Self { site, cluster: Cluster::new(&site.estate(), place)?, uid }))
    }

    /// Copies the guest in through the first container, which is the only one that needs a shell.
    pub async fn bring_up(&self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        self.site.listener.tell(Progress::Engine { step: "waiting for a node" });
        self.wait_for(&[INSTALLER], deadline, limit).await?;
        let path = self.site.estate().guest_program()?;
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
                &self.cluster.exec_args(self.site.id(), INSTALLER, &["sh", "-c", &copy, GUEST]),
                &guest,
            )
            .await?;
        check_machine(&machine, &guest)?;
        self.site.listener.tell(Progress::Engine { step: "starting the pod" });
        self.wait_for(&[KEEPER, SANDBOX], deadline, limit).await
    }

    async fn wait_for(&self, names: &[&str], deadline: Instant, limit: Duration) -> Result<()> {
        let all_run = |event: &Value| {
            names.iter().all(|name| state(&event["object"], name).get("running").is_some())
        };
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            let event = self
                .cluster
                .watch(self.site.id(), left, |event| all_run(event) || trouble(event).is_some())
                .await;
            let event = match event {
                Err(error) if error.code() == ErrorCode::ResourceExhausted && !left.is_zero() => {
                    Value::Null
                }
                event => event?,
            };
            if let Some(error) = trouble(&event) {
                return Err(error);
            } else if all_run(&event) {
                return Ok(());
            } else if Instant::now() < deadline {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            let (scheduled, limit) =
                (condition(&event["object"], "PodScheduled"), format_duration(limit));
            return Err(match scheduled["status"] == "False" {
                true => Error::new(ErrorCode::ResourceExhausted, printable(&format!("no node took the pod within {limit}: {}", words(scheduled))))
                    .with_hint("check limits, kubernetes.node_selector and tolerations; to wait for a new node, raise kubernetes.timeout"),
                false => failed(format!("the pod did not start within {limit}")).with_hint("if its image is large, raise kubernetes.timeout"),
            });
        }
    }

    /// Starts a keeper here for the pod's, and checks what the cluster has made of the pod.
    pub async fn attach(&self, settings: &Settings) -> Result<Provisioned> {
        let (site, tool) = (self.site, &self.cluster.tool);
        let attach =
            tool.argv(self.cluster.exec_args(site.id(), KEEPER, &[GUEST, "relay", POD_KEEPER]));
        let launch = Launch::of_keeper(
            Keep { attach, halt: Vec::new(), reconnects: true },
            tool.env.clone(),
            Some(site.dir()),
        );
        let (keeper, transport) =
            launcher::launch(launcher::command(&tool.guest), &launch).await.map_err(explain)?;

        let survey = launcher::survey(site).await?;
        if site.network() != NetworkMode::Open && !survey.is_offline {
            return Err(Error::new(
                ErrorCode::Unsupported,
                "the pod's network could not be closed for good",
            )
            .with_hint(super::cluster::NETWORK_FIX));
        }
        let asked = &site.profile().limits;
        // Another runtime holds memory and processors outside what the guest can see.
        let found =
            if settings.runtime_class.is_some() { asked.for_kernel() } else { survey.limits };
        let limits = Limits { shm: survey.shm, ..asked.as_found(found, asked.disk) };
        let enforced = Enforced {
            isolation: "container".into(),
            network: site.network(),
            seccomp: true,
            guest_protected: survey.is_protected,
            limits,
        };
        let image_user = match survey.neighbour {
            Some((0, _)) | None => "root".into(),
            Some((uid, gid)) => format!("{uid}:{gid}"),
        };
        Ok(Provisioned {
            handle: serde_json::json!(keeper),
            transport: Some(transport),
            image_user: Some(image_user).filter(|_| !settings.restricted),
            ..Provisioned::new(WORKDIR, enforced)
        })
    }

    /// A connection to a guest on the files of a pod whose sandbox has ended.
    pub async fn visit(&self, settings: &Settings) -> Result<Transport> {
        let id = self.site.id();
        let pod = self.cluster.get(&format!("/{id}")).await?.unwrap_or_default();
        let is_running = |container| state(&pod, container).get("running").is_some();
        if pod["metadata"]["uid"] != self.uid || !is_running(KEEPER) || !is_running(SANDBOX) {
            let retention = format_duration(settings.retention);
            let message = format!("the pod of {id} has ended, and its files with it");
            return Err(Error::new(ErrorCode::NotReady, message).with_hint(format!(
                "unless the cluster ends it, a pod keeps them for kubernetes.retention ({retention})"
            )));
        }
        let tool = &self.cluster.tool;
        let attach = tool.argv(self.cluster.exec_args(id, KEEPER, &[GUEST, "pod-visit"]));
        let keep = Keep { attach, halt: Vec::new(), reconnects: false };
        let launch = Launch::of_keeper(keep, tool.env.clone(), None);
        let launched = launcher::launch(launcher::command(&tool.guest), &launch).await;
        launched.map(|(_, transport)| transport).map_err(explain)
    }

    /// Why it has ended, if the cluster says that it has.
    pub async fn ending(&self) -> Option<&'static str> {
        let Some(pod) = self.cluster.get(&format!("/{}", self.site.id())).await.ok()? else {
            return Some("pod_deleted");
        };
        let (disruption, ended) =
            (condition(&pod, "DisruptionTarget"), &state(&pod, SANDBOX)["terminated"]);
        Some(match () {
            () if pod["metadata"]["uid"] != self.uid => "pod_replaced",
            () if disruption["reason"] == "DeletionByTaintManager" => "node_lost",
            () if pod["status"]["reason"] == "Evicted" || disruption["status"] == "True" => {
                "evicted"
            }
            () if pod["metadata"].get("deletionTimestamp").is_some() => "pod_deleted",
            () if ended["reason"] == "OOMKilled" => "out_of_memory",
            () if !ended.is_null()
                || state(&pod, KEEPER).get("terminated").is_some()
                || pod["status"]["phase"] == "Failed" =>
            {
                launcher::GUEST_KILLED
            }
            () => return None,
        })
    }

    pub async fn delete(&self) -> Result<()> {
        self.cluster.delete(self.site.id()).await?;
        launcher::tidy(self.site.dir())?;
        remove_tree(&self.site.dir().join(NOTE))
    }
}

/// The sandboxes that have a pod with the estate's mark, and that it does not hold. Copies of one machine
/// can have the same mark, so a pod that has not ended counts only if it was made from this very boot.
pub async fn strays(cluster: &Cluster, estate: &Estate) -> Vec<SandboxId> {
    let (mut strays, mut next) = (Vec::new(), String::new());
    loop {
        let query =
            format!("?limit=200&labelSelector={ESTATE_LABEL}%3D{}&continue={next}", estate.mark());
        let Ok(Some(page)) = cluster.get(&query).await else { return strays };
        let is_ours = |pod: &&Value| {
            matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
                || pod["metadata"]["labels"][VANTAGE_LABEL] == manifest::vantage()
        };
        let pods = page["items"].as_array().into_iter().flatten().filter(is_ours);
        strays.extend(
            pods.filter_map(|pod| pod["metadata"]["name"].as_str()?.parse().ok())
                .filter(|id| !estate.holds(id)),
        );
        match page["metadata"]["continue"].as_str() {
            Some(token) if !token.is_empty() => next = token.into(),
            _ => return strays,
        }
    }
}
