use sandboxer_core::{Result, cancellable};
use tokio::sync::SetOnce;

use crate::guard::block_on;

/// A switch with which one thread cancels the calls of others that were given it.
pub struct sandboxer_cancel(SetOnce<()>);

/// Completes when `cancel` is triggered, and never if there is none.
pub(crate) async fn triggered(cancel: Option<&sandboxer_cancel>) {
    match cancel {
        Some(cancel) => *cancel.0.wait().await,
        None => std::future::pending().await,
    }
}

/// Does work until it is cancelled. A change is settled before this returns.
pub(crate) fn until<T>(
    cancel: Option<&sandboxer_cancel>,
    work: impl IntoFuture<Output = Result<T>>,
) -> Result<T> {
    block_on(cancellable(work, triggered(cancel)))
}

/// A switch that has not been triggered.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_cancel_new() -> Box<sandboxer_cancel> {
    Box::new(sandboxer_cancel(SetOnce::new()))
}

/// Cancels the calls that have it, now and from now on. A call that changes something fails with
/// "cancelled" only if nothing has changed. It is not for use in a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_cancel_trigger(cancel: Option<&sandboxer_cancel>) {
    if let Some(cancel) = cancel {
        let _ = cancel.0.set(());
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn sandboxer_cancel_free(cancel: Option<Box<sandboxer_cancel>>) {
    drop(cancel);
}
