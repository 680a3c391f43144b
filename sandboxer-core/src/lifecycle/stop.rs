//! Stopping a sandbox and keeping its files, and resuming it on those.

use std::fs::{self, File};
use std::io;
use std::time::Duration;

use jiff::Timestamp;
use sandboxer_guest::error::Context;
use sandboxer_guest::wire::{Request, Stream};

use super::{Manager, restart};
use crate::backend::Capability;
use crate::connection::{Channel, IDLE_TIMEOUT, within};
use crate::model::{format_duration, unsupported};
use crate::profile::WorkspaceMode;
use crate::state::{Folder, Location, Lock, Origin, Presence, ProcessStamp, Record};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result, State};

/// How long a stop waits for the guest to end the workload gently. The guest's own grace is shorter.
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(10);
/// The reasons for an end that was asked for, or foreseen.
const ORDERLY: [&str; 3] = ["stopped", "creator_exited", "abandoned"];

/// How a sandbox is to be resumed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Resumption {
    /// The profile's, unless given.
    pub ttl: Option<Duration>,
    pub detach: bool,
    /// Whether `max_ttl` goes on counting from the start before this one.
    pub keeps_max_ttl: bool,
}

impl Manager {
    /// Ends every process, and makes the files durable. Stopping a sandbox that has ended succeeds.
    #[tracing::instrument(skip_all, fields(sandbox = %folder.id()))]
    pub async fn stop(&self, folder: &Folder) -> Result<()> {
        let lock = folder.lock().await?;
        let mut record = self.resumable(folder, "stop a sandbox and keep its files").await?;
        let was_running = record.state == State::Ready;
        // A guest that is stuck, or speaks another version of the protocol, is stopped all the same.
        let terminated = tokio::time::timeout(TERMINATE_TIMEOUT, self.terminate(&record)).await;
        self.backend_for(&record)?.stop(&self.context(&record)).await?;
        let was_dying = terminated
            .is_ok_and(|asked| asked.is_err_and(|error| error.code() == ErrorCode::ConnectionLost));
        if was_running {
            let reason = if was_dying { "guest_killed" } else { "stopped" };
            record.end(State::Stopped, Some(reason), Timestamp::now());
        }
        // After a reboot it is too late for this.
        if !has_rebooted(&record) {
            sync_files(folder, &record).await?;
            record.is_synced = true;
        }
        folder.with_reserve(|| folder.write(&lock, &record))
    }

    /// Starts a sandbox that has stopped or expired. One that runs is left as it is.
    #[tracing::instrument(skip_all, fields(sandbox = %folder.id()))]
    pub async fn resume(&self, folder: &Folder, resumption: Resumption) -> Result<Record> {
        let lock = folder.lock().await?;
        let mut record = self.resumable(folder, "resume a sandbox").await?;
        if record.state == State::Ready {
            return Ok(record);
        }
        let shared_ttl = self.ttl_of_group(&record).await?;
        let ttl =
            ttl_for(&record, Resumption { ttl: resumption.ttl.or(shared_ttl), ..resumption })?;
        let _alone = Lock::on_path(
            &readers(folder).context(|| format!("cannot write in {:?}", folder.path()))?,
        )
        .await?;
        record.unclean_stop = unclean_reason(&record);
        record.creator = match resumption.detach || is_detached(&record) {
            true => None,
            false => Some(ProcessStamp::of(std::process::id()).context(|| "cannot read /proc")?),
        };
        record.origin = Some(Origin::of(folder)?);

        let mut context = self.context(&record);
        let guest = self.start(&mut record, &mut context).await?;
        if let Some(guest) = &guest {
            // In a bound folder, another sandbox may be in the middle of a write.
            if record.unclean_stop.is_some() && record.profile.workspace.mode != WorkspaceMode::Bind
            {
                tidy(&guest.channel).await;
            }
            restart::grant_again(&guest.channel, &mut record.members).await?;
            let warning = self.restart_command(&record, &guest.channel).await;
            record.warn(warning);
        }
        let now = Timestamp::now();
        record.state = State::Ready;
        record.reason = None;
        record.ended_at = None;
        record.is_synced = false;
        record.expires_at = Some(now + ttl);
        if !resumption.keeps_max_ttl {
            record.resumed_at = Some(now);
        }
        // The record first: a guest that is never made ready ends by itself, but one that no record names
        // would run on.
        folder.with_reserve(|| folder.write(&lock, &record))?;
        if let Some(guest) = guest {
            guest.lease.ready(ttl, record.creator.is_none()).await?;
        }
        Ok(record)
    }

    /// The record of a sandbox that runs or has its files. `verb` is what its backend may be unable to do.
    async fn resumable(&self, folder: &Folder, verb: &str) -> Result<Record> {
        let record = self.observe(folder).await?;
        if !self.backend_for(&record)?.capabilities().contains(&Capability::Resume) {
            return Err(unsupported(&record.backend, verb)
                .with_hint("take a snapshot, and create a new sandbox from that"));
        }
        if record.location(folder) == Location::Copied {
            let message = format!("{} is in a copy of its state directory", record.id);
            return Err(Error::new(ErrorCode::Unsupported, message).with_hint(
                "use the original, or take a snapshot here and create a new sandbox from that",
            ));
        }
        let what = match record.state {
            State::Ready | State::Expired | State::Stopped => return Ok(record),
            State::Provisioning => "is still being created",
            State::Failed => "failed to start",
            State::Destroyed => "was destroyed",
        };
        Err(Error::new(ErrorCode::NotReady, format!("{} {what}", record.id)))
    }

    /// Gives the workload `SIGTERM` and a short grace. No command starts while the stream lives.
    async fn terminate(&self, record: &Record) -> Result<Option<Stream>> {
        if record.state != State::Ready || !record.owner_exec {
            return Ok(None);
        }
        let stream = self.connect(record).await?.request(Request::Terminate)?;
        within(TERMINATE_TIMEOUT, stream.recv_done()).await?;
        Ok(Some(stream))
    }
}

/// Removes the unfinished files of the last guest. A failure must not keep the work out of reach.
async fn tidy(channel: &Channel) {
    let tidied = async { within(IDLE_TIMEOUT, channel.request(Request::Tidy)?.recv_done()).await };
    if let Err(error) = tidied.await {
        tracing::warn!("cannot remove unfinished files: {error}");
    }
}

/// The file that each reader of an ended sandbox locks, shared, and that a resume locks alone.
pub(super) fn readers(folder: &Folder) -> io::Result<std::path::PathBuf> {
    let path = folder.changes().join("readers");
    if !path.exists() {
        // Not `create_dir_all`: that would bring back the folder of a sandbox that has just been removed.
        let _ = fs::create_dir(folder.changes());
        File::create(&path)?;
    }
    Ok(path)
}

fn ttl_for(record: &Record, resumption: Resumption) -> Result<Duration> {
    let max_ttl = record.profile.max_ttl;
    let left = if resumption.keeps_max_ttl { record.time_left() } else { max_ttl };
    if left.is_zero() {
        let message =
            format!("{} has used up its max_ttl of {}", record.id, format_duration(max_ttl));
        return Err(Error::new(ErrorCode::Expired, message)
            .with_hint("create a new sandbox from a snapshot of it"));
    }
    match resumption.ttl {
        Some(ttl) => record.check_ttl(ttl, left).map(|()| ttl),
        None => Ok(record.profile.ttl.min(left)),
    }
}

/// Why the last stop may have cut a write short or lost one, if it may.
fn unclean_reason(record: &Record) -> Option<String> {
    match &record.reason {
        Some(reason) if !ORDERLY.contains(&reason.as_str()) => Some(reason.clone()),
        _ if has_rebooted(record) && !record.is_synced => Some("host_restarted".into()),
        _ => None,
    }
}

fn has_rebooted(record: &Record) -> bool {
    let stamp: Option<ProcessStamp> = serde_json::from_value(record.handle.clone()).ok();
    stamp.is_some_and(|stamp| stamp.presence() == Presence::EarlierBoot)
}

fn is_detached(record: &Record) -> bool {
    match &record.creator {
        None => true,
        // A record of version 1 has no origin, and names the creator of a detached sandbox too.
        Some(creator) if record.origin.is_none() => {
            creator.presence() != Presence::Running
                && record.reason.as_deref() != Some("creator_exited")
        }
        Some(_) => false,
    }
}

/// Nothing tells which files were written, so their filesystem is synced as a whole.
async fn sync_files(folder: &Folder, record: &Record) -> Result<()> {
    let mut paths = vec![folder.path().to_owned()];
    if record.profile.workspace.mode == WorkspaceMode::Bind {
        paths.extend(record.source.clone().filter(|folder| folder.exists()));
    }
    blocking(move |_| {
        for path in paths {
            let synced = File::open(&path).and_then(|folder| Ok(rustix::fs::syncfs(folder)?));
            synced.context(|| format!("cannot write {path:?} to the disk"))?;
        }
        Ok(())
    })
    .await
}
