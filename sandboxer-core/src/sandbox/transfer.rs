//! Moving files and trees between the host and a sandbox.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use sandboxer_guest::error::Context;
use sandboxer_guest::tree::{Tally, transfer};
use sandboxer_guest::wire::FileAction;
use serde::Serialize;

use super::Sandbox;
use super::changes::origin_of;
use super::files::{Call, file_request};
use crate::apply::{Pull, refuse_sandbox_links};
use crate::changes::RelPath;
use crate::model::options::TransferOptions;
use crate::model::{Listener, lossy};
use crate::state::Record;
use crate::task::Cancel;
use crate::workspace::{self, LoneLink, Selection};
use crate::{AuditEntry, Error, Progress, Result};

const MAX_DOWNLOAD: u64 = 16 << 30;

/// A transfer, from [`Sandbox::upload`] or [`Sandbox::download`]. Await it.
///
/// Modes, times, links, hard links and holes are kept; set-id bits are not. A tree that is sent to an
/// existing folder is merged into it. Either way it arrives whole or not at all.
#[must_use = "nothing happens until it is awaited"]
pub struct Transfer<'a> {
    sandbox: &'a Sandbox,
    job: Job,
    pub(crate) options: TransferOptions,
}

/// What is copied where, and who hears of the progress.
struct Job {
    is_upload: bool,
    path: PathBuf,
    host_path: PathBuf,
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
    /// What was left out, relative to the tree: pipes, sockets and devices (the first thousand), and each
    /// `.git` of a folder that was pulled over another.
    #[serde(serialize_with = "lossy::all")]
    pub omitted: Vec<PathBuf>,
    /// The credentials that an upload left out or took out of a file (the first thousand), relative to
    /// the tree.
    #[serde(serialize_with = "lossy::all", skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<PathBuf>,
}

impl TransferReport {
    fn of(Tally { files, bytes, hole_bytes, omitted, .. }: Tally) -> Self {
        Self { files, bytes: bytes.saturating_add(hole_bytes), omitted, withheld: Vec::new() }
    }
}

impl Sandbox {
    /// Copies a file or a tree of the host to exactly `path` inside.
    ///
    /// The credentials in a tree stay behind, as those of a repo do, unless the profile's
    /// `workspace.include` has them. One that `host_path` itself names is copied.
    ///
    /// As with `docker cp`, a `host_path` that is a link is copied as a link, unless it ends in `/` or `/.`.
    pub fn upload(&self, host_path: impl AsRef<Path>, path: impl AsRef<Path>) -> Transfer<'_> {
        self.transfer(true, path.as_ref(), host_path.as_ref())
    }

    /// Copies a file or a tree from inside to exactly `host_path`, and never anywhere else. It also
    /// works on a sandbox that has expired or stopped.
    ///
    /// A file replaces any that is there. A tree that would replace the host's own changes is a `conflict`.
    /// [`Broker::undo`](crate::Broker::undo) puts back what was replaced.
    pub fn download(&self, path: impl AsRef<Path>, host_path: impl AsRef<Path>) -> Transfer<'_> {
        self.transfer(false, path.as_ref(), host_path.as_ref())
    }

    fn transfer(&self, is_upload: bool, path: &Path, host_path: &Path) -> Transfer<'_> {
        let job = Job {
            is_upload,
            path: path.into(),
            host_path: host_path.into(),
            listener: Listener::default(),
        };
        Transfer { sandbox: self, job, options: TransferOptions::default() }
    }
}

impl Transfer<'_> {
    /// Fails with `too_large` once this many bytes have been copied. A download's default is 16 GiB.
    pub fn max_bytes(mut self, max_bytes: u64) -> Self {
        self.options.max_bytes = Some(max_bytes);
        self
    }

    /// Lets a download replace the host's own changes too.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.options.overwrite = overwrite;
        self
    }

    /// Writes or reads as this account, on a backend that has accounts.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.options.user = Some(user.into());
        self
    }

    /// Reports the copy as it goes.
    pub fn on_progress(mut self, callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        self.job.listener = Listener::new(callback);
        self
    }

    #[tracing::instrument(name = "transfer", skip_all, fields(sandbox = %self.sandbox.id(), self.job.is_upload))]
    async fn send(self) -> Result<TransferReport> {
        let Self { sandbox, mut job, options } = self;
        // Before the path is made absolute, which drops the `/.` that asks for a link's target.
        let is_link = job.host_path.is_symlink();
        let host_path = std::path::absolute(&job.host_path);
        let entry = AuditEntry {
            path: Some(AuditEntry::text(&job.path)),
            host_path: Some(AuditEntry::text(host_path.as_ref().unwrap_or(&job.host_path))),
            user: options.user.clone(),
            ..sandbox.entry(if job.is_upload { "upload" } else { "download" })
        };
        let moved = sandbox.change(entry, |sandbox, cancel| async move {
            job.host_path =
                host_path.context(|| format!("cannot use {:?} on the host", job.host_path))?;
            if job.is_upload && is_link {
                upload_link(&sandbox, job, options.user, &cancel).await.map(TransferReport::of)
            } else if job.is_upload {
                upload(&sandbox, job, options, &cancel).await
            } else {
                download(&sandbox, job, options, &cancel).await.map(TransferReport::of)
            }
        });
        moved.await
    }
}

async fn upload(
    sandbox: &Sandbox,
    job: Job,
    options: TransferOptions,
    cancel: &Cancel,
) -> Result<TransferReport> {
    let Job { path, host_path, listener, .. } = job;
    refuse_sandbox_links(&host_path)?;
    let record = cancel.or(sandbox.admit()).await?;
    let mut files = Selection::new(&host_path, sandbox.0.manager.state().path());
    if host_path.is_dir() && !names_a_credential(&host_path) {
        files = files.without_credentials_but(&record.profile.workspace.include)?;
    }
    let left_out = files.left_out();
    let call = Call { path, action: FileAction::Upload, user: options.user };
    let stream = Arc::new(cancel.or(sandbox.open(call)).await?);
    let sent = workspace::upload(files, Arc::clone(&stream), listener, options.max_bytes);
    let tally = sandbox.explained(cancel.interrupting(&stream, sent).await).await?;
    Ok(TransferReport { withheld: left_out.credentials(), ..TransferReport::of(tally) })
}

async fn upload_link(
    sandbox: &Sandbox,
    job: Job,
    user: Option<String>,
    cancel: &Cancel,
) -> Result<Tally> {
    let Job { path, host_path, .. } = job;
    refuse_sandbox_links(&host_path)?;
    let Some((folder, name)) = path.parent().zip(path.file_name()) else {
        let message =
            format!("{host_path:?} is a link, which cannot take the place of the folder {path:?}");
        return Err(Error::invalid(message)
            .with_hint("add `/.` to its path to copy the folder that it leads to"));
    };
    let mut link = LoneLink::read(&host_path, name)?;
    let call = Call { path: Path::new(".").join(folder), action: FileAction::Upload, user };
    let stream = Arc::new(cancel.or(sandbox.open(call)).await?);
    let never = Cancel::default();
    let sent = workspace::relayed(Arc::clone(&stream), &never, move |relay, _| {
        let tally = transfer(&mut link, relay, |_| Ok(()))?;
        relay.recv_done()?;
        Ok(tally)
    });
    sandbox.explained(cancel.interrupting(&stream, sent).await).await
}

/// Whether `folder` is itself one such as `~/.ssh` or `~/.config/gh`, and not just somewhere in one.
fn names_a_credential(folder: &Path) -> bool {
    workspace::is_credential(folder, true)
        && !folder.parent().is_some_and(|parent| workspace::is_credential(parent, true))
}

async fn download(
    sandbox: &Sandbox,
    job: Job,
    options: TransferOptions,
    cancel: &Cancel,
) -> Result<Tally> {
    let Job { path, host_path, listener, .. } = job;
    let (record, channel, _lease) = cancel.or(sandbox.channel_for_reading()).await?;
    sandbox.may_name(&record, options.user.as_deref())?;
    let request = file_request(&path, FileAction::Download, options.user)?;
    let base = if Pull::is_over_a_folder(&host_path) {
        cancel.or(sandbox.base(&record)).await?.file()
    } else {
        None
    };
    let pull = Pull {
        state: sandbox.0.manager.state().clone(),
        origin: origin_of(&record, &sandbox.0.folder)?,
        base,
        inside: in_workspace(&record, &path),
        to: host_path,
        overwrite: options.overwrite,
        max_bytes: options.max_bytes.unwrap_or(MAX_DOWNLOAD),
        listener,
    };
    sandbox.explained(pull.run(channel.request(request)?, cancel).await).await
}

/// `path`, relative to the workspace, if it lies there and has no `..`.
fn in_workspace(record: &Record, path: &Path) -> Option<RelPath> {
    let whole = record.plan.workdir.join(path);
    let mut tops = [&record.plan.workdir].into_iter().chain(&record.source);
    let below = tops.find_map(|top| whole.strip_prefix(top).ok())?;
    let is_plain = below.components().all(|part| matches!(part, Component::Normal(_)));
    is_plain.then(|| PathBuf::from_iter(below.components()).into_os_string().into_encoded_bytes())
}

crate::task::awaitable!(Transfer => TransferReport);
