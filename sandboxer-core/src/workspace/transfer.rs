//! Moving a tree, on a thread that may block, in a way that dropping the future cancels.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sandboxer_guest::error::{Context, Fault, FaultKind};
use sandboxer_guest::tree::{Relay, Tally, Unpack, transfer};
use sandboxer_guest::wire::Stream;
use tokio::sync::OwnedMutexGuard;

use super::{Selection, pipeline};
use crate::connection::IDLE_TIMEOUT;
use crate::model::{Listener, format_size};
use crate::task::{Cancel, OnDrop, blocking, blocking_until};
use crate::{Progress, Result};

/// How many files, links and folders a download, a diff or a snapshot may have.
pub const MAX_ENTRIES: u64 = 5_000_000;

/// Copies into a folder of this host, for that folder's owner. `writing` is held until the last
/// write, which may come after a cancel.
pub async fn copy(
    from: Selection,
    to: PathBuf,
    listener: Listener,
    writing: OwnedMutexGuard<()>,
) -> Result<Tally> {
    blocking(move |unwanted| {
        let _writing = writing;
        let owner = to.metadata().context(|| format!("cannot write {to:?}"))?;
        let is_ours = owner.uid() == rustix::process::geteuid().as_raw();
        let unpack = || {
            let unpack = Unpack::new(&to)?;
            Ok(if is_ours { unpack } else { unpack.owned_by(owner.uid(), owner.gid()) })
        };
        let observe = observer(&listener, unwanted);
        Ok(pipeline::run(unpack, |sink| transfer(&mut from.copied(), sink, observe))?)
    })
    .await
}

pub async fn upload(
    from: Selection,
    stream: impl Into<Arc<Stream>>,
    listener: Listener,
    max_bytes: Option<u64>,
) -> Result<Tally> {
    relayed(stream, &Cancel::default(), move |relay, unwanted| {
        let bound = bounded("the upload", max_bytes.unwrap_or(u64::MAX), &listener, unwanted);
        let tally = transfer(&mut from.copied(), relay, bound)?;
        relay.recv_done()?;
        Ok(tally)
    })
    .await
}

/// Runs `work` on the blocking pool, with a stream. A cancel, or dropping the future, closes that.
pub(crate) async fn relayed<T: Send + 'static>(
    stream: impl Into<Arc<Stream>>,
    cancel: &Cancel,
    work: impl FnOnce(&mut Relay, &AtomicBool) -> Result<T> + Send + 'static,
) -> Result<T> {
    let stream = stream.into();
    let theirs = Arc::clone(&stream);
    let is_done = AtomicBool::new(false);
    // Closing wakes a thread that is waiting for the guest.
    let _close = OnDrop(|| {
        if !is_done.load(Ordering::Relaxed) {
            stream.close();
        }
    });
    let mut work = pin!(blocking_until(cancel, move |unwanted| {
        work(&mut Relay::new(&theirs, Some(IDLE_TIMEOUT)), unwanted)
    }));
    let done = tokio::select! {
        done = &mut work => done,
        () = cancel.wait() => {
            stream.close();
            work.await
        }
    };
    is_done.store(true, Ordering::Relaxed);
    done
}

pub fn observer(
    listener: &Listener,
    unwanted: &AtomicBool,
) -> impl FnMut(&Tally) -> Result<(), Fault> {
    move |tally| {
        listener.tell(Progress::Copying { files: tally.files, bytes: tally.bytes });
        if unwanted.load(Ordering::Relaxed) { Err(Fault::lost("cancelled")) } else { Ok(()) }
    }
}

/// An [`observer`] that also stops `what` when it has grown too large.
pub fn bounded(
    what: &str,
    max_bytes: u64,
    listener: &Listener,
    unwanted: &AtomicBool,
) -> impl FnMut(&Tally) -> Result<(), Fault> {
    let mut observe = observer(listener, unwanted);
    move |tally| {
        let limit = match tally {
            Tally { bytes, .. } if *bytes > max_bytes => format_size(max_bytes),
            Tally { entries, .. } if *entries > MAX_ENTRIES => format!("{MAX_ENTRIES} entries"),
            _ => return observe(tally),
        };
        Err(Fault::new(FaultKind::TooLarge, format!("{what} has more than its limit of {limit}")))
    }
}
