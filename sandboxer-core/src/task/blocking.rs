//! Work on a thread that may block, which is told when nobody waits for it any more.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Cancel;
use crate::{Error, ErrorCode, Result};

/// Runs its closure when dropped.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `work` on the blocking pool. Its flag is raised when nobody waits for it any more.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce(&AtomicBool) -> Result<T> + Send + 'static,
) -> Result<T> {
    blocking_until(&Cancel::default(), work).await
}

/// Runs `work` as [`blocking`] does. A cancel raises its flag too, and the thread is still waited for.
pub(crate) async fn blocking_until<T: Send + 'static>(
    cancel: &Cancel,
    work: impl FnOnce(&AtomicBool) -> Result<T> + Send + 'static,
) -> Result<T> {
    let unwanted = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&unwanted);
    let span = tracing::Span::current();
    let raise = OnDrop(|| unwanted.store(true, Ordering::Relaxed));
    let mut thread = tokio::task::spawn_blocking(move || span.in_scope(|| work(&flag)));
    let done = tokio::select! {
        done = &mut thread => done,
        () = cancel.wait() => {
            drop(raise);
            thread.await
        }
    };
    let failed =
        |error| Error::new(ErrorCode::Internal, format!("a worker thread failed: {error}"));
    // However it has noticed the flag, the cause is the cancel.
    done.map_err(failed)?.or_else(|error| cancel.check().and(Err(error)))
}
