//! The backends under test.

use std::path::PathBuf;

use sandboxer_core::backend::Capability;
use sandboxer_core::{Broker, Create};
use serde_json::json;

const HOST_BACKENDS: [&str; 3] = ["namespace", "bwrap", "local"];

/// What a case can need: a capability, or one of a few other traits of a backend.
pub mod needs {
    pub use sandboxer_core::backend::Capability::*;

    pub use super::Trait::*;
}

pub enum Trait {
    Can(Capability),
    /// The workload is under seccomp and cgroups, and not root of a machine of its own.
    Confinement,
    /// It takes `limits.pids`, and a `limits.disk` is one that a write runs into.
    FineLimits,
    /// It holds limits on memory and processors, if need be with no cgroup. `Limits` means that it has cgroups.
    SomeLimits,
    /// A snapshot of the default kind leaves its processes running.
    LiveSnapshots,
    /// It is `namespace` with an image.
    ImageLayers,
    /// The rig has a registry with the Debian image.
    Registry,
    /// The suite runs as an ordinary user, whose ids inside are a range from /etc/subuid.
    Rootless,
    /// It is `namespace` with an image, and this user can have a range of ids.
    RangeOfIds,
    /// Each member gets an account.
    MembersAccounts,
}

impl From<Capability> for Trait {
    fn from(capability: Capability) -> Self {
        Self::Can(capability)
    }
}

#[derive(Clone)]
pub struct Target {
    pub backend: String,
    pub profile: Option<PathBuf>,
    pub capabilities: Vec<Capability>,
    /// It is `namespace` with an image.
    pub has_layers: bool,
    /// It does not work here, and nobody said that it must.
    pub missing: bool,
}

impl Target {
    pub fn all() -> Vec<Self> {
        static ALL: std::sync::LazyLock<Vec<Target>> = std::sync::LazyLock::new(Target::find);
        ALL.clone()
    }

    fn find() -> Vec<Self> {
        if let Some(profile) = std::env::var_os("SANDBOXER_TEST_PROFILE").map(PathBuf::from) {
            let backend = Broker::new().unwrap().profile(&profile).unwrap().backend;
            return vec![Self { profile: Some(profile), ..Self::named(&backend, true) }];
        }
        match std::env::var("SANDBOXER_TEST_BACKENDS") {
            Ok(names) => names.split(',').map(|name| Self::named(name, true)).collect(),
            Err(_) => HOST_BACKENDS.map(|name| Self::named(name, false)).into(),
        }
    }

    /// For the cases that are about the broker or the command line, and no backend in particular.
    pub fn default_backend() -> Option<Self> {
        Self::all()
            .into_iter()
            .find(|target| target.backend == HOST_BACKENDS[0] && !target.has_layers)
    }

    /// Whether the rig's user has no range of ids.
    pub fn is_emulated(&self) -> bool {
        std::env::var_os("SANDBOXER_TEST_EMULATED").is_some()
    }

    /// Whether the processor is QEMU's.
    pub fn is_slow(&self) -> bool {
        self.backend == "vm-packer" || std::env::var_os("SANDBOXER_TEST_SLOW").is_some()
    }

    pub fn has(&self, need: impl Into<Trait>) -> bool {
        match need.into() {
            Trait::Can(capability) => self.capabilities.contains(&capability),
            Trait::Confinement => {
                self.has(Capability::Isolation)
                    && !matches!(&*self.backend, "multipass" | "vm-packer")
            }
            Trait::FineLimits => self.has(Trait::Confinement) && self.backend != "kubernetes",
            Trait::SomeLimits => {
                self.has(Capability::Limits) || matches!(&*self.backend, "namespace" | "bwrap")
            }
            Trait::ImageLayers => self.has_layers,
            Trait::Registry => {
                self.has_layers && std::env::var_os("SANDBOXER_TEST_REGISTRY").is_some()
            }
            Trait::Rootless => {
                !rustix::process::geteuid().is_root()
                    && (self.has(Trait::RangeOfIds) || self.backend == "podman")
            }
            Trait::MembersAccounts => self.has(Capability::Accounts) && !self.is_emulated(),
            Trait::RangeOfIds => self.has_layers && !self.is_emulated(),
            Trait::LiveSnapshots => !self.has(Capability::ColdSnapshots),
        }
    }

    fn named(name: &str, required: bool) -> Self {
        let state = tempfile::tempdir().unwrap();
        let broker = Broker::builder().state_dir(&state).build().unwrap();
        let has_layers = std::env::var_os("SANDBOXER_TEST_STORE").is_some();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let diagnosis =
            runtime.block_on(broker.doctor().backend(name).into_future()).unwrap().remove(0);
        let limited = async {
            let create = broker
                .create()
                .backend(name)
                .overrides(json!({"limits": {"memory": "64MiB", "cpus": 1, "pids": 64}}));
            let sandbox = std::env::var_os("SANDBOXER_TEST_PROFILE")
                .into_iter()
                .fold(create, Create::profile)
                .await?;
            let has_cgroups = sandbox.status().await?.enforced.polled.is_empty();
            sandbox.destroy().await.map(|()| has_cgroups)
        };
        let mut capabilities = diagnosis.capabilities;
        if has_layers {
            use Capability::*;
            capabilities
                .retain(|capability| ![HostPaths, BindWorkspace, Layers].contains(capability));
            capabilities.extend([Images, Accounts]);
        }
        if std::env::var_os("SANDBOXER_TEST_LIMITS").is_none()
            && !runtime.block_on(limited).unwrap_or(false)
        {
            capabilities.retain(|capability| *capability != Capability::Limits);
        }
        // An ordinary user's bubblewrap has overlays from its release 0.11 on.
        if name == "bwrap" && !rustix::process::geteuid().is_root() {
            let help = std::process::Command::new("bwrap").arg("--help").output();
            if !help.is_ok_and(|help| String::from_utf8_lossy(&help.stdout).contains("--overlay")) {
                capabilities.retain(|capability| *capability != Capability::Layers);
            }
        }
        Self {
            backend: name.into(),
            profile: None,
            capabilities,
            has_layers,
            missing: !required && !diagnosis.ok,
        }
    }
}
