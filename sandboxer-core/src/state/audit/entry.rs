//! One entry of the audit log.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::missed::Missed;
use crate::model::{NetworkMode, units};
use crate::{ErrorCode, Identity};

/// Linux takes no longer path.
const MAX_TEXT: usize = 4096;
const MAX_ITEMS: usize = 1024;

/// A request and how it ended. It never holds a variable's value, stdin, output or file contents.
///
/// Bytes of an argument or a path that are not UTF-8 appear as `\xNN`. A path or a name is cut after 4 KiB.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AuditEntry {
    /// When the request came.
    pub time: Timestamp,
    /// What was asked: the name of the method, `setup`, `egress` for a connection of the workload's,
    /// or `missed` for requests that a full disk kept out of the log.
    pub op: String,
    /// The identity that the request gave. An operator's request has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<Identity>,
    /// The member who made it, unless the owner did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<String>,
    /// The command.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub argv: Vec<String>,
    /// The folder that the command was to start in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
    /// The names of the variables that the request set.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env_names: Vec<String>,
    /// The routes that it named.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub credential_routes: Vec<String>,
    /// The account that it named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The path inside.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The path on the host.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_path: Option<String>,
    /// The snapshot that it named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<String>,
    /// The background process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_id: Option<String>,
    /// The member who was granted or revoked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grantee: Option<String>,
    /// Whether the grant was with sudo.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sudo: Option<bool>,
    /// The port inside that was forwarded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The host and port that the workload asked for, or the name that it looked up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// Why that failed, or was refused and how to allow it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
    /// The mode that `set_network` asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<NetworkMode>,
    /// The entries of `network.allow` that it gave or added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow: Option<Vec<String>>,
    /// The entries that it removed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deny: Vec<String>,
    /// The time to live that it asked for.
    #[serde(with = "units::seconds", skip_serializing_if = "Option::is_none")]
    pub ttl: Option<Duration>,
    /// `ok`, a command's outcome, an error's code, or `unfinished`: still going, or its caller died.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub outcome: String,
    /// The command's exit code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// The signal that ended the command, or that a `kill` sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    /// How long the request took.
    #[serde(with = "units::seconds", skip_serializing_if = "Option::is_none")]
    pub duration: Option<Duration>,
    /// How many requests were served, up to this time, with no room to log them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub missed: Option<u64>,
}

impl From<Missed> for AuditEntry {
    fn from(Missed { count, time }: Missed) -> Self {
        let outcome = ErrorCode::NoSpace.as_str().into();
        Self { time, outcome, missed: Some(count), ..Self::new("missed", None) }
    }
}

impl AuditEntry {
    pub(crate) fn new(op: &str, identity: Option<&Identity>) -> Self {
        Self {
            time: Timestamp::now(),
            op: op.into(),
            identity: identity.cloned(),
            ..Self::default()
        }
    }

    /// An argument or a path, as the log holds it.
    pub(crate) fn text(text: impl AsRef<std::ffi::OsStr>) -> String {
        let chunks = text.as_ref().as_encoded_bytes().utf8_chunks();
        chunks.map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
    }

    /// Bounds what a request, which may yet be refused, adds to the log. The argv has its own bound.
    pub(super) fn shorten(&mut self) {
        let Self { cwd, user, path, host_path, snapshot, process_id, grantee, member, .. } = self;
        for text in [cwd, user, path, host_path, snapshot, process_id, grantee, member] {
            text.iter_mut().for_each(shorten);
        }
        let Self { env_names, credential_routes, deny, allow, .. } = self;
        for list in [env_names, credential_routes, deny].into_iter().chain(allow) {
            list.iter_mut().for_each(shorten);
            if list.len() > MAX_ITEMS {
                let more = list.drain(MAX_ITEMS..).len();
                list.push(format!("... ({more} more)"));
            }
        }
    }
}

fn shorten(text: &mut String) {
    if let Some((end, _)) = text.char_indices().find(|(at, _)| *at >= MAX_TEXT) {
        *text = format!("{}... ({} bytes)", &text[..end], text.len());
    }
}
