//! Profiles: what kind of sandbox to make.
//!
//! Callers name a profile and override keys on [`Create`](crate::Create). The types here are what a
//! [`Backend`](crate::backend::Backend) reads.

mod build;
mod capabilities;
mod catalog;
mod check;
mod command;
mod document;
mod lenient;
mod mistake;
mod mounts;
mod network;
mod origin;
mod patterns;
mod saved;
mod spelling;
#[cfg(test)]
mod tests;
mod workdir;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Result;
use crate::model::value;

pub use build::Build;
pub use catalog::ProfileEntry;
pub(crate) use catalog::list;
pub(crate) use check::{is_account, is_route, is_variable_name};
pub use command::MainCommand;
pub(crate) use document::Override;
pub use mounts::{Mount, MountMode, Toolchain};
pub use network::Network;
pub(crate) use network::{as_rules, check_allow};
pub(crate) use patterns::excludes;
pub(crate) use saved::{SavedProfile, is_host_file};
pub(crate) use workdir::as_workdir;

pub use crate::model::{Limit, Limits, NetworkMode};
pub(crate) use crate::model::{REMOTE_PIDS, default_pids};

/// The most that `max_output` may be. Both streams are kept in memory.
pub(crate) const MAX_OUTPUT: u64 = 1 << 30;

/// The `max_output` that nobody chose. Output that is cut to it fails `check`.
pub(crate) const DEFAULT_MAX_OUTPUT: u64 = 16 << 20;

/// Version 1 of each stored format spells out this `max_output` where nobody chose one.
pub(crate) const MAX_OUTPUT_OF_V1: u64 = 1 << 20;

/// A profile with its overrides applied. The default is the built-in `agent-dev`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Profile {
    /// The backend's name, or `auto`.
    #[serde(with = "value")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub backend: String,
    /// The image, on a backend that has images.
    #[serde(with = "value", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub image: Option<String>,
    /// When the image is fetched from its registry.
    pub pull: Pull,
    /// The users that can exist in the image, on `namespace`.
    pub ids: IdsChoice,
    /// The workload's account, on a backend that has accounts.
    #[serde(with = "value", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub user: Option<String>,
    /// What runs in the background once the sandbox is ready.
    #[serde(with = "value", skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Value>"))]
    pub command: Option<MainCommand>,
    /// The Linux capabilities that root is to have besides the usual ones, without `CAP_`.
    pub capabilities: Vec<String>,
    /// Whether set-user-id programs, such as `sudo`, must work.
    pub setuid: bool,
    /// How long the sandbox lives once ready.
    #[serde(with = "value")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Seconds"))]
    pub ttl: Duration,
    /// The longest that it may live once ready, whatever `set_ttl` asks.
    #[serde(with = "value")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Seconds"))]
    pub max_ttl: Duration,
    /// Commands that run once before it is ready.
    #[serde(with = "value")]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<Vec<String>>"))]
    pub setup: Vec<Vec<String>>,
    /// Paths of the host that are shown at the same place.
    pub read_only: Vec<PathBuf>,
    /// The host's programs and package caches that are shown.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub toolchains: Vec<Toolchain>,
    /// `[[mounts]]`
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    /// Variables for every command.
    #[serde(with = "value")]
    #[cfg_attr(feature = "schema", schemars(with = "BTreeMap<String, Value>"))]
    pub env: BTreeMap<String, String>,
    /// `[workspace]`
    pub workspace: Workspace,
    /// `[exec]`
    pub exec: ExecPolicy,
    /// `[credentials]`
    pub credentials: Credentials,
    /// `[limits]`
    pub limits: Limits,
    /// `[network]`
    pub network: Network,
    /// `[build]`. A sandbox's own profile has the image that was built in its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub build: Option<Build>,
    /// `[group]`
    #[serde(skip_serializing_if = "GroupPolicy::is_default")]
    pub group: GroupPolicy,
    /// The tables of backends.
    #[serde(flatten)]
    #[cfg_attr(feature = "schema", schemars(skip))]
    settings: Map<String, Value>,
    /// Where it came from, so that an error can give the line.
    #[serde(skip)]
    origin: Arc<origin::Origin>,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            backend: "auto".into(),
            image: None,
            pull: Pull::default(),
            ids: IdsChoice::default(),
            user: None,
            command: None,
            capabilities: Vec::new(),
            setuid: false,
            ttl: Duration::from_secs(4 * 3600),
            max_ttl: Duration::from_secs(24 * 3600),
            setup: Vec::new(),
            read_only: Vec::new(),
            toolchains: Vec::new(),
            mounts: Vec::new(),
            env: BTreeMap::new(),
            workspace: Workspace::default(),
            exec: ExecPolicy::default(),
            credentials: Credentials::default(),
            limits: Limits::default(),
            network: Network::default(),
            build: None,
            group: GroupPolicy::default(),
            settings: Map::new(),
            origin: Arc::default(),
        }
    }
}

impl Profile {
    /// A backend's own table, or `T`'s reading of an empty one if the profile has none.
    ///
    /// With `#[serde(deny_unknown_fields)]` on `T`, a wrong key gives its line and the nearest one.
    pub fn settings<T: DeserializeOwned>(&self, table: &str) -> Result<T> {
        let empty = Value::Object(Map::new());
        self.origin.read(&[table], self.settings.get(table).unwrap_or(&empty))
    }

    /// The profile as a file would have it, with every key.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).unwrap_or_default()
    }

    pub(crate) fn has_ssh_host(&self) -> bool {
        self.settings.get("ssh").is_some_and(|ssh| ssh.get("host").is_some())
    }

    pub(crate) fn name(&self) -> &str {
        &self.origin.name
    }
}

/// Deserializes a duration in a backend's table.
pub(crate) fn duration_setting<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Duration, D::Error> {
    value::deserialize(deserializer)
}

crate::model::words! {
    /// When an image is fetched from its registry.
    #[derive(Default)]
    Pull {
        /// If it is not here.
        #[default]
        Missing,
        /// At each create. Only what has changed is downloaded.
        Always,
        /// An image that is not here is an error.
        Never,
    }
}

crate::model::words! {
    /// Which users are to exist in an image.
    #[derive(Default)]
    IdsChoice {
        /// A range where this host has one, and else emulated ones.
        #[default]
        Auto,
        /// Any.
        Range,
        /// Any, remembered by a tracer.
        Emulated,
        /// Only the workload's own.
        Single,
    }
}

impl From<crate::model::Ids> for IdsChoice {
    fn from(ids: crate::model::Ids) -> Self {
        use crate::model::Ids;
        match ids {
            Ids::Range => Self::Range,
            Ids::Emulated => Self::Emulated,
            Ids::Single => Self::Single,
        }
    }
}

/// How the workspace is made.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Workspace {
    /// What the workspace is to the source.
    pub mode: WorkspaceMode,
    /// Its path inside, if that is not left to the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dir: Option<PathBuf>,
    /// Gitignore patterns of what is not copied.
    pub exclude: Vec<String>,
    /// Gitignore patterns of credentials that are copied all the same.
    pub include: Vec<String>,
}

crate::model::words! {
    /// What the workspace is to the source.
    #[derive(Default)]
    WorkspaceMode {
        /// A private copy.
        #[default]
        Copy,
        /// Copy-on-write over a frozen base.
        Layered,
        /// The real folder.
        Bind,
    }
}

/// The rules for commands.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ExecPolicy {
    /// The timeout of a request that names none.
    #[serde(with = "value")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Seconds"))]
    pub timeout: Duration,
    /// The bytes kept of each stream, for a request that does not say.
    #[serde(with = "value")]
    #[cfg_attr(feature = "schema", schemars(with = "crate::model::options::Size"))]
    pub max_output: u64,
    /// How many commands may run at once.
    pub max_concurrent: u32,
    /// What happens to a command beyond `max_concurrent`.
    pub when_busy: WhenBusy,
    /// How many background processes may run at once.
    pub max_background: u32,
    /// Patterns of the variables that a request may not set.
    pub deny_env: Vec<String>,
}

impl Default for ExecPolicy {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            max_output: DEFAULT_MAX_OUTPUT,
            max_concurrent: 1,
            when_busy: WhenBusy::Refuse,
            max_background: 16,
            deny_env: ["*TOKEN", "*SECRET*", "*PASSWORD*", "*API_KEY"].map(String::from).into(),
        }
    }
}

crate::model::words! {
    /// What happens to a command when `max_concurrent` are already running.
    WhenBusy {
        /// It is refused as `busy`.
        Refuse,
        /// It waits its turn.
        Wait,
    }
}

/// The credential routes that exist.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Credentials {
    /// The ids that a request may name.
    pub routes: Vec<String>,
}

/// What the compose file of a group may ask of the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GroupPolicy {
    /// Whether it may read files outside its own folder.
    pub allow_host_paths: bool,
    /// What its builds reach. The default is `internet`, or the allowlist if the services have one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub build_network: Option<NetworkMode>,
}

impl GroupPolicy {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}
