//! Cancelling a call that changes something.
//!
//! Such a call cannot just be dropped: the guest, or a thread, might still make the change, on top of a
//! later one. So it is asked to stop, and is then run until it is settled: done, or not done.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;

use sandboxer_guest::error::Fault;
use sandboxer_guest::wire::Stream;
use tokio::sync::{SetOnce, watch};
use tracing::Instrument;

use super::BoxFuture;
use crate::{Error, ErrorCode, Result};

/// How long a request waits for the changes that were dropped before it.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(300);

tokio::task_local! {
    /// Set within [`cancellable`].
    static SCOPE: Arc<Scope>;
    /// Set while a change that was dropped is being settled.
    static IS_ABANDONED: ();
}

#[derive(Default)]
struct Scope {
    cancel: Cancel,
    /// How many changes are under way in it.
    changes: AtomicUsize,
}

/// Runs `call`, and cancels it when `signal` completes.
///
/// Unlike dropping the future, this tells how a change ended. A write, a removal, a transfer, a snapshot,
/// a rollback or an apply gives its result if it was made all the same, and `cancelled` only if nothing
/// has changed.
///
/// ```
/// # async fn example(sandbox: sandboxer_core::Sandbox) -> sandboxer_core::Result<()> {
/// let deadline = tokio::time::sleep(std::time::Duration::from_secs(5));
/// sandboxer_core::cancellable(sandbox.rollback("start"), deadline).await?;
/// # Ok(()) }
/// ```
pub async fn cancellable<T>(
    call: impl IntoFuture<Output = Result<T>>,
    signal: impl Future<Output = ()>,
) -> Result<T> {
    let scope = Arc::<Scope>::default();
    let mut call = pin!(SCOPE.scope(Arc::clone(&scope), call.into_future()));
    tokio::select! {
        biased;
        () = signal => scope.cancel.set(),
        result = &mut call => return result,
    }
    let is_settled = || scope.changes.load(Ordering::SeqCst) == 0;
    std::future::poll_fn(|cx| {
        if !is_settled()
            && let poll = call.as_mut().poll(cx)
            && (poll.is_ready() || !is_settled())
        {
            return poll;
        }
        Poll::Ready(Err(Error::new(ErrorCode::Cancelled, "the call was cancelled")))
    })
    .await
}

/// The caller's wish that a change should stop.
#[derive(Clone, Default)]
pub(crate) struct Cancel(Arc<SetOnce<()>>);

impl Cancel {
    fn set(&self) {
        let _ = self.0.set(());
    }

    pub async fn wait(&self) {
        self.0.wait().await;
    }

    /// Fails if the caller has cancelled. Call it at the last moment at which nothing has changed.
    pub fn check(&self) -> Result<()> {
        if self.0.initialized() { Err(Fault::cancelled().into()) } else { Ok(()) }
    }

    /// Runs a step that changes nothing, and so can be dropped on a cancel.
    pub async fn or<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.wait() => Err(Fault::cancelled().into()),
            done = step => done,
        }
    }

    /// Runs an exchange in which the guest makes a change. On a cancel it is interrupted, and still
    /// awaited, for the guest's word on how it ended.
    pub async fn interrupting<T>(&self, stream: &Stream, exchange: impl Future<Output = T>) -> T {
        let mut exchange = pin!(exchange);
        tokio::select! {
            biased;
            () = self.wait() => stream.interrupt(),
            done = &mut exchange => return done,
        }
        exchange.await
    }
}

/// The changes of one handle whose futures were dropped, and that are not yet settled.
#[derive(Clone, Default)]
pub(crate) struct Abandoned(watch::Sender<usize>);

impl Abandoned {
    /// Returns once every dropped change is settled.
    pub async fn settled(&self) {
        if *self.0.borrow() > 0 && IS_ABANDONED.try_get().is_err() {
            // The runtime that has to finish them may no longer be driven.
            let mut count = self.0.subscribe();
            let _ = tokio::time::timeout(SETTLE_TIMEOUT, count.wait_for(|count| *count == 0)).await;
        }
    }
}

/// Runs a change. If the future is dropped, the change is cancelled and finished in the background, and
/// counts among `abandoned` meanwhile.
pub(crate) async fn settle<T: 'static, F>(
    abandoned: Abandoned,
    change: impl FnOnce(Cancel) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>> + Send + 'static,
{
    let cancel = Cancel::default();
    let scope = SCOPE.try_get().unwrap_or_default();
    scope.changes.fetch_add(1, Ordering::SeqCst);
    let work: BoxFuture<_> = Box::pin(change(cancel.clone()));
    let mut running = Running { work: Some(work), cancel, scope: Arc::clone(&scope), abandoned };
    tokio::select! {
        biased;
        () = scope.cancel.wait() => running.cancel.set(),
        result = &mut running => return result,
    }
    running.await
}

struct Running<T: 'static> {
    /// `None` once it has ended.
    work: Option<BoxFuture<'static, Result<T>>>,
    cancel: Cancel,
    scope: Arc<Scope>,
    abandoned: Abandoned,
}

impl<T> Future for Running<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut std::task::Context) -> Poll<Result<T>> {
        // Taken meanwhile, so that work which panics is not run again when this is dropped.
        let Some(mut work) = self.work.take() else { return Poll::Pending };
        let poll = work.as_mut().poll(cx);
        self.work = poll.is_pending().then_some(work);
        poll
    }
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.scope.changes.fetch_sub(1, Ordering::SeqCst);
        let (Some(work), Ok(runtime)) = (self.work.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        self.cancel.set();
        let counted = Counted::new(self.abandoned.clone());
        let finish = async move {
            let _counted = counted;
            let _ = IS_ABANDONED.scope((), work).await;
        };
        runtime.spawn(finish.in_current_span());
    }
}

/// Counts among the [`Abandoned`] until it is dropped.
struct Counted(Abandoned);

impl Counted {
    fn new(abandoned: Abandoned) -> Self {
        abandoned.0.send_modify(|count| *count += 1);
        Self(abandoned)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.0.send_modify(|count| *count -= 1);
    }
}
