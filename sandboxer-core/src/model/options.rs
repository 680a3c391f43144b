//! The options of each request, declared once.
//!
//! The Rust builders hold these structs, and the C, Python and HTTP interfaces deserialize them, so
//! a new field reaches all three. A field's doc comment goes into the OpenAPI document.

mod forms;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub use forms::{Seconds, Size, parse_moment, refusal};

use super::{Identity, NetworkMode, OutputStream, State};

/// Declares structs of options, in which any field may be left out and an unknown one is refused.
macro_rules! options {
    ($($(#[$meta:meta])* $name:ident { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Default, serde::Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(default, deny_unknown_fields)]
        pub struct $name { $($fields)* }
    )*};
}
#[cfg(feature = "embed")]
pub(crate) use options;

/// Declares the options of exec and of spawn from the fields that they share. `#[serde(flatten)]`
/// cannot do that: nested in the service's own flatten, it no longer refuses unknown fields.
macro_rules! command_options {
    ($($(#[$meta:meta])* pub $field:ident: $type:ty,)*) => {
        options! {
            /// How to run a command.
            ExecOptions {
                $($(#[$meta])* pub $field: $type,)*
                /// How much to keep of each stream.
                #[serde(deserialize_with = "forms::size")]
                #[cfg_attr(feature = "schema", schemars(with = "Option<Size>"))]
                pub max_output: Option<u64>,
            }

            /// How to start a background process.
            SpawnOptions {
                $($(#[$meta])* pub $field: $type,)*
                /// The rows and columns of a terminal for the process.
                pub pty: Option<(u16, u16)>,
            }
        }

        impl From<SpawnOptions> for ExecOptions {
            fn from(spawn: SpawnOptions) -> Self {
                Self { $($field: spawn.$field,)* ..Self::default() }
            }
        }
    };
}

command_options! {
    /// The folder to start in. A relative path starts at the working directory.
    #[serde(deserialize_with = "forms::path")]
    pub cwd: Option<PathBuf>,
    /// Variables to add to the profile's.
    #[serde(deserialize_with = "forms::env", skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "schema", schemars(with = "std::collections::BTreeMap<String, String>"))]
    pub env: Vec<(OsString, OsString)>,
    /// How long the command may run.
    #[serde(deserialize_with = "forms::duration")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<Seconds>"))]
    pub timeout: Option<Duration>,
    /// Sends stderr into stdout.
    pub merge_stderr: bool,
    /// The account to run as, on a backend that has accounts.
    pub user: Option<String>,
    /// Ids from the profile's catalog. They never hold a credential.
    pub credential_routes: Vec<String>,
}

options! {
    /// How to read a file.
    ReadFileOptions {
        /// A larger file is `too_large`.
        #[serde(deserialize_with = "forms::size")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Size>"))]
        pub max_bytes: Option<u64>,
        /// The byte to start at.
        pub offset: Option<u64>,
        /// The most bytes to read.
        pub length: Option<u64>,
        /// The account to read as.
        pub user: Option<String>,
    }

    /// How to write a file.
    WriteFileOptions {
        /// The file's permission bits.
        #[cfg_attr(feature = "schema", schemars(range(max = 0o777)))]
        pub mode: Option<u32>,
        /// The account to write as.
        pub user: Option<String>,
    }

    /// How to remove a path.
    RemoveOptions {
        /// Removes a folder with all that is in it.
        pub recursive: bool,
    }

    /// How to copy between the host and a sandbox.
    TransferOptions {
        /// Lets a download replace the host's own changes.
        pub overwrite: bool,
        /// A larger transfer is `too_large`.
        #[serde(deserialize_with = "forms::size")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Size>"))]
        pub max_bytes: Option<u64>,
        /// The account to act as.
        pub user: Option<String>,
    }

    /// What a diff compares.
    DiffOptions {
        /// A snapshot to compare with. The default is the repo as it was at the start.
        pub since: Option<String>,
        /// Whether files that git would ignore count.
        pub ignored: bool,
        /// Only these files and folders, relative to the workspace.
        #[serde(deserialize_with = "forms::paths")]
        pub paths: Vec<PathBuf>,
    }

    /// How to apply a diff.
    ApplyOptions {
        /// Only checks, and says what would be done.
        pub dry_run: bool,
        /// Merges the files that both sides have changed.
        pub merge: bool,
    }

    /// How to bring the source repo's changes into a sandbox.
    SyncOptions {
        /// Merges the files that both sides have changed.
        pub merge: bool,
    }

    /// How to resume a sandbox.
    ResumeOptions {
        /// How long it is to live from now. The default is the profile's.
        #[serde(deserialize_with = "forms::duration")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Seconds>"))]
        pub ttl: Option<Duration>,
        /// Lets the sandbox outlive the process that resumes it.
        pub detach: bool,
    }

    /// What a sandbox's network becomes.
    NetworkOptions {
        /// The default is the present mode; or `allowlist`, if that is `none` and entries are given.
        pub mode: Option<NetworkMode>,
        /// Replaces `network.allow`.
        pub allow: Option<Vec<String>>,
    }

    /// How to read the output of a background process.
    ReadOptions {
        /// The default is stdout.
        pub stream: Option<OutputStream>,
        /// How long to wait before `wait_timeout`.
        #[serde(deserialize_with = "forms::duration")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Seconds>"))]
        pub timeout: Option<Duration>,
    }

    /// How to wait for a background process.
    WaitOptions {
        /// How long to wait before `wait_timeout`.
        #[serde(deserialize_with = "forms::duration")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Seconds>"))]
        pub timeout: Option<Duration>,
    }

    /// How to forward a port.
    ForwardOptions {
        /// The port on the host. The default is a free one.
        pub host_port: Option<u16>,
        /// Lets other users of the host connect too.
        pub shared: bool,
    }

    /// What a member is granted.
    GrantOptions {
        /// Lets the member act as any account.
        pub sudo: bool,
    }

    /// How to create a sandbox.
    CreateOptions {
        /// A name that no other sandbox of its project has.
        pub name: Option<String>,
        /// A profile's name or path.
        pub profile: Option<PathBuf>,
        /// The folder that the workspace is a copy of.
        pub repo: Option<PathBuf>,
        /// A snapshot to start from, in place of a repo.
        pub snapshot: Option<String>,
        /// Any keys of the profile.
        pub overrides: Option<serde_json::Value>,
        /// Overrides the profile's backend.
        pub backend: Option<String>,
        /// Overrides the profile's image.
        pub image: Option<String>,
        /// The folder of a Dockerfile, whose image takes the place of the profile's.
        pub build: Option<PathBuf>,
        /// Overrides the profile's time to live.
        #[serde(deserialize_with = "forms::duration")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Seconds>"))]
        pub ttl: Option<Duration>,
        /// What later requests must repeat.
        pub identity: Option<Identity>,
        /// Lets the sandbox outlive the process that creates it.
        pub detach: bool,
        /// Consents to a backend that has no isolation.
        pub allow_unisolated: bool,
        /// Where state is kept.
        pub state_dir: Option<PathBuf>,
    }

    /// How to bring up a group.
    UpOptions {
        /// A name that no other group of its project has.
        pub name: Option<String>,
        /// The folder that the compose files' paths start at.
        pub project_dir: Option<PathBuf>,
        /// Values for the compose files' variables.
        pub env: Option<std::collections::BTreeMap<String, String>>,
        /// A profile's name or path.
        pub profile: Option<PathBuf>,
        /// Any keys of the profile.
        pub overrides: Option<serde_json::Value>,
        /// Overrides the profile's time to live.
        #[serde(deserialize_with = "forms::duration")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Seconds>"))]
        pub ttl: Option<Duration>,
        /// What later requests must repeat.
        pub identity: Option<Identity>,
        /// Lets the group outlive the process that brings it up.
        pub detach: bool,
        /// Where state is kept.
        pub state_dir: Option<PathBuf>,
    }

    /// How to fork a sandbox.
    ForkOptions {
        /// The fork's name.
        pub name: Option<String>,
        /// The fork's identity. The default is the original's.
        pub identity: Option<Identity>,
        /// Lets the fork outlive the process that makes it.
        pub detach: bool,
    }

    /// How to export a snapshot or an image.
    ExportOptions {
        /// Also exports credentials.
        pub with_secrets: bool,
    }

    /// How to import a snapshot.
    ImportOptions {
        /// Replaces the label in the file.
        pub label: Option<String>,
        /// Replaces the project in the file.
        pub project: Option<String>,
        /// Takes the label from any snapshot that has it.
        pub replace: bool,
        /// A file that expands to more is `too_large`.
        #[serde(deserialize_with = "forms::size")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Size>"))]
        pub max_bytes: Option<u64>,
    }

    /// How to pull an image.
    PullImageOptions {
        /// An image that expands to more is `too_large`.
        #[serde(deserialize_with = "forms::size")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Size>"))]
        pub max_bytes: Option<u64>,
    }

    /// How to import an image.
    ImportImageOptions {
        /// Replaces the name in the file.
        pub name: Option<String>,
        /// An image that expands to more is `too_large`.
        #[serde(deserialize_with = "forms::size")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Size>"))]
        pub max_bytes: Option<u64>,
    }

    /// How to build an image.
    BuildImageOptions {
        /// The Dockerfile. A relative path starts at the context.
        pub dockerfile: Option<PathBuf>,
        /// The stage to build. The default is the last.
        pub target: Option<String>,
        /// The values of `ARG`s.
        pub args: Option<std::collections::BTreeMap<String, String>>,
        /// A name for the image.
        pub name: Option<String>,
        /// What `RUN` reaches. The default is `internet`.
        pub network: Option<NetworkMode>,
        /// Makes each step anew.
        pub no_cache: bool,
        /// Lets the Dockerfile copy the credentials in its context.
        pub with_secrets: bool,
    }

    /// How to prune images.
    PruneImagesOptions {
        /// Only says what would be removed.
        pub dry_run: bool,
    }

    /// Which sandboxes to list.
    ListOptions {
        /// Only those in this state.
        pub state: Option<State>,
        /// Only those of this project.
        pub project: Option<String>,
    }

    /// Which entries of an audit log to give.
    AuditOptions {
        /// Only the last so many.
        pub tail: Option<usize>,
        /// Only those from this time on.
        #[serde(deserialize_with = "forms::moment")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Seconds>"))]
        pub since: Option<jiff::Timestamp>,
    }

    /// Which backends to try.
    DoctorOptions {
        /// Only this one.
        pub backend: Option<String>,
    }

    /// Which sandboxes `gc` removes.
    GcOptions {
        /// How long ago they must have ended.
        #[serde(deserialize_with = "forms::duration")]
        #[cfg_attr(feature = "schema", schemars(with = "Option<Seconds>"))]
        pub older_than: Option<Duration>,
        /// Only says what would be removed.
        pub dry_run: bool,
        /// Also those whose changes were never applied, pulled or snapshotted.
        pub all: bool,
    }
}
