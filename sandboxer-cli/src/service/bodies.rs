//! What requests and responses hold. The doc comments go into the OpenAPI document.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxer_core::{Diff, Error, ErrorCode, Identity, Result, SnapKind, Status};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The most that is returned of a file, a patch, or one stream of a command.
pub const MAX_REPLY: u64 = 32 << 20;

/// Declares a request that reaches inside a sandbox, and so repeats its identity.
macro_rules! inside {
    ($(#[$meta:meta])* $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            /// The one that the sandbox was created with.
            #[serde(default)]
            pub identity: Identity,
            $($fields)*
        }
    };
}

/// A sandbox to create.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateRequest {
    /// The name of one of the operator's profiles.
    #[serde(default = "built_in_profile")]
    pub profile: String,
    #[serde(default)]
    pub inputs: Inputs,
    /// What later requests must repeat.
    #[serde(default)]
    pub identity: Identity,
}

fn built_in_profile() -> String {
    "profile.agent-dev".into()
}

/// What the workspace is made from.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Inputs {
    /// The absolute path of a folder under one of the allowed roots.
    pub repo: Option<String>,
}

/// A new sandbox's status, and its secret.
#[derive(Serialize, JsonSchema)]
pub struct Created {
    #[serde(flatten)]
    pub status: Status,
    /// It is shown this once.
    pub token: String,
}

inside! {
    /// A command to run.
    ExecRequest {
        /// The program and its arguments. No shell reads them.
        #[schemars(length(min = 1))]
        pub argv: Vec<String>,
        pub cwd: Option<String>,
        #[serde(default)]
        pub env: BTreeMap<String, String>,
        pub stdin: Option<String>,
        /// In place of `stdin`, for any bytes.
        pub stdin_base64: Option<String>,
        pub timeout: Option<Seconds>,
        /// The bytes to keep of each stream.
        #[schemars(range(max = MAX_REPLY))]
        pub max_output: Option<u64>,
        #[serde(default)]
        pub merge_stderr: bool,
        pub user: Option<String>,
        /// Ids from the profile's catalog. They never hold a credential.
        #[serde(default)]
        pub credential_routes: Vec<String>,
        /// Answer with JSON lines: the output as it comes, and then the result, which keeps none of it
        /// unless `max_output` is given.
        #[serde(default)]
        pub stream: bool,
    }
}

/// Seconds, or text such as `90s` or `1h30m`.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected seconds, or text such as \"90s\"")]
pub enum Seconds {
    Number(f64),
    Text(String),
}

impl Seconds {
    pub fn parse(self) -> Result<Duration> {
        sandboxer_core::parse_duration(&match self {
            Self::Number(seconds) => seconds.to_string(),
            Self::Text(text) => text,
        })
    }
}

inside! {
    /// A new expiry.
    TtlRequest {
        /// Counted from now.
        pub ttl: Seconds,
    }
}

inside! {
    /// A file or a folder.
    PathRequest {
        #[serde(default = "workdir")]
        pub path: String,
    }
}

fn workdir() -> String {
    ".".into()
}

inside! {
    /// A file to read.
    ReadRequest { pub path: String, pub user: Option<String>, }
}

inside! {
    /// A file to write, whole or not at all.
    WriteRequest {
        pub path: String,
        pub content: Option<String>,
        /// In place of `content`, for any bytes.
        pub content_base64: Option<String>,
        #[schemars(range(max = 0o777))]
        pub mode: Option<u32>,
        pub user: Option<String>,
    }
}

inside! {
    /// Something to remove.
    RemoveRequest { pub path: String, #[serde(default)] pub recursive: bool, }
}

inside! {
    /// A comparison.
    DiffRequest {
        /// The id of a snapshot of this sandbox. The default is the repo as it was at the start.
        pub since: Option<String>,
        /// Whether files that git would ignore count.
        #[serde(default)]
        pub ignored: bool,
    }
}

inside! {
    /// A snapshot to take.
    SnapshotRequest { pub kind: Option<SnapKind>, }
}

inside! {
    /// A snapshot to go back to.
    RollbackRequest {
        /// The id of a snapshot of this sandbox.
        pub snapshot: String,
    }
}

inside! {
    /// A fork, which gets the same identity.
    ForkRequest {}
}

/// A rollback that has been made.
#[derive(Serialize, JsonSchema)]
pub struct RolledBack {
    /// The id of a snapshot of what it replaced. A rollback to that undoes it.
    pub replaced: String,
}

/// A file's contents.
#[derive(Serialize, JsonSchema)]
pub struct Contents {
    /// As text, with any bytes that are not UTF-8 replaced.
    pub content: String,
    /// There if the text is not exact.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_base64: Option<String>,
}

/// What has changed.
#[derive(Serialize, JsonSchema)]
pub struct Changes {
    #[serde(flatten)]
    pub diff: Diff,
    /// What `git apply` takes, as text.
    pub patch: String,
    /// There if the text is not exact.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch_base64: Option<String>,
}

/// It is done.
#[derive(Serialize, JsonSchema)]
pub struct Done {}

/// Bytes as text, and in base64 unless that is exact.
pub fn show(bytes: Vec<u8>) -> (String, Option<String>) {
    match String::from_utf8(bytes) {
        Ok(text) => (text, None),
        Err(error) => (
            String::from_utf8_lossy(error.as_bytes()).into(),
            Some(BASE64_STANDARD.encode(error.as_bytes())),
        ),
    }
}

/// The bytes of the field `name` or of its twin in base64.
pub fn bytes(name: &str, text: Option<String>, base64: Option<String>) -> Result<Option<Vec<u8>>> {
    let invalid = |message| Error::new(ErrorCode::InvalidRequest, message);
    match (text, base64) {
        (Some(_), Some(_)) => Err(invalid(format!("give {name} or {name}_base64, not both"))),
        (None, Some(base64)) => BASE64_STANDARD
            .decode(base64)
            .map(Some)
            .map_err(|_| invalid(format!("{name}_base64 is not base64"))),
        (text, None) => Ok(text.map(Into::into)),
    }
}
