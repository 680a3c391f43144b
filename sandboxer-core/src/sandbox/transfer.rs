//! Moving files and trees between the host and a sandbox.

use std::path::{Path, PathBuf};

use sandboxer_guest::tree::Tally;
use sandboxer_guest::wire::{Context, FileAction};
use serde::Serialize;

use super::Sandbox;
use super::files::file_request;
use crate::progress::Listener;
use crate::workspace::{self, Selection};
use crate::{AuditEntry, Progress, Result, lossy};

const MAX_DOWNLOAD: u64 = 16 << 30;

/// A transfer, from [`Sandbox::upload`] or [`Sandbox::download`]. Await it.
///
/// Modes, times and links are kept; set-id bits are not. A new tree appears whole or not at all. A
/// tree that is sent to an existing folder is merged into it, each file whole or not at all.
#[must_use = "nothing happens until it is awaited"]
pub struct Transfer<'a> {
    sandbox: &'a Sandbox,
    inbound: bool,
    path: PathBuf,
    host_path: PathBuf,
    max_bytes: Option<u64>,
    listener: Listener,
}

/// What a transfer moved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TransferReport {
    /// Files and links.
    pub files: u64,
    /// Bytes of content.
    pub bytes: u64,
    /// The pipes, sockets and devices that were left out (the first thousand), relative to the tree.
    #[serde(serialize_with = "lossy::all")]
    pub omitted: Vec<PathBuf>,
    /// The credentials that an upload left out or took out of a file (the first thousand), relative to
    /// the tree.
    #[serde(serialize_with = "lossy::all", skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<PathBuf>,
}

impl TransferReport {
    fn of(Tally { files, bytes, omitted, .. }: Tally) -> Self {
        Self { files, bytes, omitted, withheld: Vec::new() }
    }
}

impl Sandbox {
    /// Copies a file or a tree of the host to exactly `path` inside.
    ///
    /// The credentials in a tree stay behind, as those of a repo do, unless the profile's
    /// `workspace.include` has them. One that `host_path` itself names is copied.
    pub fn upload(&self, host_path: impl AsRef<Path>, path: impl AsRef<Path>) -> Transfer<'_> {
        self.transfer(true, path.as_ref(), host_path.as_ref())
    }

    /// Copies a file or a tree from inside to exactly `host_path`, and never anywhere else. It also
    /// works on a sandbox that has expired or stopped.
    pub fn download(&self, path: impl AsRef<Path>, host_path: impl AsRef<Path>) -> Transfer<'_> {
        self.transfer(false, path.as_ref(), host_path.as_ref())
    }

    fn transfer(&self, inbound: bool, path: &Path, host_path: &Path) -> Transfer<'_> {
        Transfer {
            sandbox: self,
            inbound,
            path: path.into(),
            host_path: host_path.into(),
            max_bytes: None,
            listener: Listener::default(),
        }
    }
}

impl Transfer<'_> {
    /// Fails with `too_large` once it has moved this much. A download's default is 16 GiB.
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes: Some(max_bytes), ..self }
    }

    /// Reports the copy as it goes.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(callback), ..self }
    }

    #[tracing::instrument(name = "transfer", skip_all, fields(sandbox = %self.sandbox.id(), self.inbound))]
    async fn send(self) -> Result<TransferReport> {
        let host_path = std::path::absolute(&self.host_path);
        let pending = self.sandbox.0.folder.begin(AuditEntry {
            path: Some(AuditEntry::text(&self.path)),
            host_path: Some(AuditEntry::text(host_path.as_ref().unwrap_or(&self.host_path))),
            ..self.sandbox.entry(if self.inbound { "upload" } else { "download" })
        })?;
        let moved = async {
            let host_path =
                host_path.context(|| format!("cannot use {:?} on the host", self.host_path))?;
            if self.inbound {
                self.upload(&host_path).await
            } else {
                self.download(host_path).await.map(TransferReport::of)
            }
        };
        pending.end(moved.await)
    }

    async fn upload(&self, host_path: &Path) -> Result<TransferReport> {
        let sandbox = self.sandbox;
        let record = sandbox.admit().await?;
        let channel = sandbox.channel(&record).await?;
        let mut files = Selection::new(host_path, sandbox.0.broker.state_dir());
        if host_path.is_dir() && !names_a_credential(host_path) {
            files = files.without_credentials_but(&record.profile.workspace.include)?;
        }
        let left_out = files.left_out();
        let stream = channel.request(file_request(&self.path, FileAction::Upload, None)?)?;
        let sent = workspace::upload(files, stream, self.listener.clone(), self.max_bytes).await;
        let report = TransferReport::of(sandbox.explained(sent).await?);
        Ok(TransferReport { withheld: left_out.credentials(), ..report })
    }

    async fn download(&self, host_path: PathBuf) -> Result<Tally> {
        let (_, channel, _lease) = self.sandbox.channel_for_reading().await?;
        let stream = channel.request(file_request(&self.path, FileAction::Download, None)?)?;
        self.sandbox
            .explained(
                workspace::download(
                    stream,
                    host_path,
                    self.listener.clone(),
                    self.max_bytes.unwrap_or(MAX_DOWNLOAD),
                )
                .await,
            )
            .await
    }
}

/// Whether `folder` is itself one such as `~/.ssh` or `~/.config/gh`, and not just somewhere in one.
fn names_a_credential(folder: &Path) -> bool {
    workspace::is_credential(folder, true)
        && !folder.parent().is_some_and(|parent| workspace::is_credential(parent, true))
}

crate::awaitable!(Transfer => TransferReport);
