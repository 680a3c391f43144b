//! Requests and replies as JSON. The doc comments go into the OpenAPI document.

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::{DiffOptions, ExecOptions, RemoveOptions, Seconds, WriteFileOptions};
use sandboxer_core::{Diff, Error, ErrorCode, Exec, Identity, Result, Sandbox, SnapKind, Status};
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Deserializer, Serialize};

/// The most that is returned of a file, a patch, or one stream of a command.
pub const MAX_REPLY: u64 = 32 << 20;

/// Declares a request that reaches inside a sandbox, and so repeats its identity.
///
/// A request `with` one of the library's structs of options takes all of its fields. Where a client
/// may set only some, the request lists those itself.
macro_rules! inside {
    ($(#[$meta:meta])* $name:ident $(with $options:ty)? { $($fields:tt)* }) => {
        #[derive(Deserialize, JsonSchema)]
        $(#[$meta])*
        #[serde(deny_unknown_fields)]
        pub struct $name {
            /// The identity that the sandbox was created with.
            #[serde(default)]
            pub identity: Identity,
            $($fields)*
            $(
                #[serde(flatten, deserialize_with = "naming_the_field")]
                pub options: $options,
            )?
        }
    };
}

/// A flattened struct's errors otherwise do not say which field is wrong.
fn naming_the_field<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    from: D,
) -> Result<T, D::Error> {
    serde_path_to_error::deserialize(from).map_err(serde::de::Error::custom)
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
    /// The bearer token for the sandbox, which is shown only this once.
    pub token: String,
}

inside! {
    /// A command to run.
    #[schemars(transform = cap_max_output)]
    ExecRequest with ExecOptions {
        /// The program and its arguments. No shell reads them.
        #[schemars(length(min = 1))]
        pub argv: Vec<String>,
        pub stdin: Option<String>,
        /// In place of `stdin`, for any bytes.
        pub stdin_base64: Option<String>,
        /// Answer with JSON lines: the output as it comes, and then the result, which keeps none of it
        /// unless `max_output` is given.
        #[serde(default)]
        pub stream: bool,
    }
}

fn cap_max_output(request: &mut Schema) {
    if let Some(max_output) = request.pointer_mut("/properties/max_output") {
        max_output["maximum"] = MAX_REPLY.into();
    }
}

impl ExecRequest {
    pub fn into_exec(self, sandbox: &Sandbox) -> Result<Exec<'_>> {
        if self.options.max_output.is_some_and(|bytes| bytes > MAX_REPLY) {
            let error = Error::new(ErrorCode::InvalidRequest, "max_output is at most 32MiB here");
            return Err(error.with_hint("set `stream`"));
        }
        let exec = sandbox.exec(self.argv).with_options(self.options);
        Ok(match bytes("stdin", self.stdin, self.stdin_base64)? {
            Some(stdin) => exec.stdin(stdin),
            None => exec,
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
    /// A stop, which ends every process and keeps the files.
    StopRequest {}
}

inside! {
    /// A new start, on the same files.
    ResumeRequest {
        /// Counted from now, and within a `max_ttl` that counts from the create. The default is the profile's.
        pub ttl: Option<Seconds>,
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
    ReadRequest {
        pub path: String,
        /// The byte to start at.
        pub offset: Option<u64>,
        /// The most bytes to read.
        pub length: Option<u64>,
        pub user: Option<String>,
    }
}

inside! {
    /// A file to write, whole or not at all.
    WriteRequest with WriteFileOptions {
        pub path: String,
        pub content: Option<String>,
        /// In place of `content`, for any bytes.
        pub content_base64: Option<String>,
    }
}

inside! {
    /// Something to remove.
    RemoveRequest with RemoveOptions {
        pub path: String, }
}

inside! {
    /// A comparison. `since` must be the id of a snapshot of this sandbox.
    DiffRequest with DiffOptions {}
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

/// An empty reply: the request has succeeded.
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
