//! The `[kubernetes]` table of a profile, and the plan for a sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::NAME;
use crate::backend::Plan;
use crate::backend::kit::container;
use crate::host::find_program;
use crate::model::unsupported;
use crate::profile::{MainCommand, NetworkMode, Profile, duration_setting};
use crate::{Error, ErrorCode, Result};

/// The user of a restricted pod whose profile names none.
pub const DEFAULT_ID: u32 = 1000;

/// The hint for a pod whose network cannot be closed.
pub const NETWORK_FIX: &str = "closing it takes NET_ADMIN, and so a namespace with no Pod Security level. Or set network.mode \
    to \"open\", and select sandboxer's pods in a NetworkPolicy that you know your cluster to enforce";

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub runtime_class: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<serde_json::Map<String, Value>>,
    pub labels: BTreeMap<String, String>,
    pub pull_secrets: Vec<String>,
    pub helper_image: String,
    pub restricted: bool,
    #[serde(deserialize_with = "duration_setting")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Seconds"))]
    pub timeout: Duration,
    /// How long the pod keeps its files once the workload has ended.
    #[serde(deserialize_with = "duration_setting")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Seconds"))]
    pub retention: Duration,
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

pub fn plan(profile: &Profile) -> Result<Plan> {
    let settings: Settings = profile.settings(NAME)?;
    let network = &profile.network;
    let is_open = |mode| mode == NetworkMode::Open;
    let setup_is_open =
        is_open(network.setup_mode.filter(|_| !profile.setup.is_empty()).unwrap_or(network.mode));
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
        refuse("close the network of a restricted pod", NETWORK_FIX)
    } else if profile.command == Some(MainCommand::Image) {
        refuse("find an image's command", "write out the program and its arguments in `command`")
    } else if !is_open(network.mode) && profile.capabilities.iter().any(|name| name == "NET_ADMIN")
    {
        refuse("close the network of a pod that keeps NET_ADMIN", "take that out of `capabilities`")
    } else if settings.restricted && restricted_id(profile).is_none() {
        Err(profile.mistake("user", "in a restricted pod, it must be a number above 0"))
    } else {
        program()?;
        // Nothing in a restricted pod is root.
        Ok(if settings.restricted { Plan::default() } else { container::plan(profile) })
    }
}

pub fn program() -> Result<PathBuf> {
    find_program("kubectl").ok_or_else(|| {
        Error::new(ErrorCode::BackendUnavailable, "kubectl is not installed: there is none on PATH")
            .with_hint("install it, within one minor release of your cluster")
    })
}

pub fn restricted_id(profile: &Profile) -> Option<u32> {
    profile.user.as_ref().map_or(Some(DEFAULT_ID), |user| user.parse().ok().filter(|id| *id > 0))
}
