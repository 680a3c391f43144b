//! What callers are told of a sandbox.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Limits, NetworkMode};
use crate::{Identity, SandboxId};

super::words! {
    /// Where a sandbox is in its life.
    State {
        /// The sandbox is being created.
        Provisioning,
        /// The sandbox takes requests.
        Ready,
        /// The sandbox's time ran out. It keeps its files, and can be resumed.
        Expired,
        /// The sandbox ended for another reason. It keeps its files, and can be resumed.
        Stopped,
        /// The sandbox never became ready, or its record cannot be read.
        Failed,
        /// Only the sandbox's record and audit log are left.
        Destroyed,
    }
}

/// A sandbox, as of one moment.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Status {
    /// The sandbox's id.
    pub sandbox_id: SandboxId,
    /// The sandbox's name, if it was given one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The id of its group, if it is a service of one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// Its name in that group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// For a service: where its command starts. Unlike `workdir`, it may be `/`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub working_dir: Option<String>,
    /// Its state.
    pub state: State,
    /// Why the sandbox is in that state, such as `creator_exited` or `host_restarted`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// After a resume: how it had ended, such as `guest_killed` or `host_restarted`, if that was no clean stop.
    /// Its last writes may then be missing or cut short.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unclean_stop: Option<String>,
    /// The folder of this host that it, or its first ancestor, was created on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repo: Option<PathBuf>,
    /// The sandbox that it was forked from, or whose snapshot it was created from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<SandboxId>,
    /// The name of its profile.
    pub profile: String,
    /// The backend that runs the sandbox.
    pub backend: String,
    /// The identity that requests must repeat.
    pub identity: Identity,
    /// When the sandbox's creation began, to the second.
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("format" = "date-time")))]
    pub created_at: Timestamp,
    /// When the sandbox stops by itself, to the second. `None` until it is ready.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>", extend("format" = "date-time")))]
    pub expires_at: Option<Timestamp>,
    /// Where commands start, inside.
    pub workdir: PathBuf,
    /// Where the sandbox is.
    pub reachability: Reachability,
    /// How commands get to the sandbox.
    pub execution: Execution,
    /// The isolation and the limits that are really in force.
    pub enforced: Enforced,
    /// What will not work inside, each with its fix.
    pub warnings: Vec<String>,
    /// The credentials that were left out of the copy of the repo, relative to it.
    pub withheld: Vec<String>,
    /// The sandbox's machine, if that is another one which shares this state directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

/// Where a sandbox is. Which fields are set depends on the backend.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Reachability {
    /// The guest's process on this host: evidence, not a way in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u32>,
    /// The workspace on this host: evidence, not a way in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace_dir: Option<PathBuf>,
    /// The engine that runs the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
    /// The sandbox's name in that engine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The SSH destination of the sandbox's machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ssh: Option<String>,
    /// The workspace on that machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_dir: Option<PathBuf>,
    /// A line to paste into a shell, which lands inside the sandbox.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ssh_command: Option<String>,
    /// The profile's `ssh.tunnel`, as it was given. It is for the harness, and is never opened.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<serde_json::Value>,
}

super::words! {
    /// The way in that a harness should expect.
    ExecutionMode {
        /// Through the broker alone.
        #[serde(rename = "owner-mediated")]
        #[strum(serialize = "owner-mediated")]
        OwnerMediated,
        /// Over SSH, as [`Reachability`] says.
        Ssh,
    }
}

/// How commands get to a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Execution {
    /// The way in.
    pub mode: ExecutionMode,
    /// Whether the broker runs commands in the sandbox.
    pub owner_exec: bool,
}

/// The isolation and the limits that are really in force in a sandbox. The default claims nothing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Enforced {
    /// What stands between the workload and the host: `namespace`, `container`, `vm` or `none`.
    pub isolation: String,
    /// The network that the workload has.
    pub network: NetworkMode,
    /// The entries of `network.allow` that are in force.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow: Vec<String>,
    /// Whether only programs that use `http_proxy` and `https_proxy` reach that network.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub proxy_only: bool,
    /// Whether the workload's system calls are filtered.
    pub seccomp: bool,
    /// Whether the workload is unable to kill, trace or impersonate the guest.
    pub guest_protected: bool,
    /// The limits in force: the profile's, and those that hold where it names none.
    pub limits: Limits,
    /// Those of `memory` and `cpus` that no cgroup holds. The guest holds them by polling.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub polled: Vec<String>,
    /// In an image or a machine: the users that can exist inside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ids: Option<Ids>,
    /// The digest of the image that it runs, if that is in the state directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

super::words! {
    /// The users that can exist in a sandbox.
    #[derive(Default)]
    Ids {
        /// Only the workload's own. Commands run as the guest does.
        #[default]
        Single,
        /// Any. The guest is root, and runs each command as the account that it names.
        Range,
        /// Any, as far as ordinary programs can tell. All are one user of the host.
        Emulated,
    }
}

impl Enforced {
    /// The limits that are left to the guest.
    pub(crate) fn for_polling(&self) -> sandboxer_guest::cgroup::Limits {
        let all = self.limits.for_kernel();
        let is_polled = |key: &str| self.polled.iter().any(|polled| polled == key);
        sandboxer_guest::cgroup::Limits {
            memory: all.memory.filter(|_| is_polled("memory")),
            millicpus: all.millicpus.filter(|_| is_polled("cpus")),
            pids: None,
        }
    }
}

impl Default for Enforced {
    fn default() -> Self {
        Self {
            isolation: "none".into(),
            network: NetworkMode::Open,
            allow: Vec::new(),
            proxy_only: false,
            seccomp: false,
            guest_protected: false,
            limits: Limits::default(),
            polled: Vec::new(),
            ids: None,
            image: None,
        }
    }
}

/// The part of a [`Status`] that says how to reach the sandbox.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct ReachabilityReport {
    /// The sandbox's id.
    pub sandbox_id: SandboxId,
    /// The sandbox's state.
    pub state: State,
    /// Where the sandbox is.
    pub reachability: Reachability,
    /// How commands get to the sandbox.
    pub execution: Execution,
}

/// Picks from `status` what a harness needs in order to reach the sandbox.
pub fn build_reachability_report(status: &Status) -> ReachabilityReport {
    ReachabilityReport {
        sandbox_id: status.sandbox_id.clone(),
        state: status.state,
        reachability: status.reachability.clone(),
        execution: status.execution.clone(),
    }
}
