//! Work on sandboxer's threads, and the descriptor on which Python waits for news of it.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix::event::EventfdFlags;
use sandboxer_core::embed::{Bytes, PerProcess, Taker, chunks_to, runtime};
use sandboxer_core::{Error, ErrorCode, Exec};
use tokio::sync::{Notify, SetOnce};

use crate::outcome::{Outcome, raise};

/// How much output may wait for Python before the command has to wait too.
const MAX_UNTAKEN: usize = 512 << 10;
const CHUNK_COST: usize = 64;

/// What the work and Python share.
pub struct Link {
    /// Readable when there is news.
    bell: OwnedFd,
    news: Mutex<News>,
    emptied: Notify,
    /// Set by Python: whether it has taken the result, or does not want it.
    wanted: SetOnce<bool>,
}

#[derive(Default)]
struct News {
    /// Chunks of stdout (0) and stderr (1), in order.
    output: Vec<(usize, Bytes)>,
    untaken: usize,
    result: Option<sandboxer_core::Result<Outcome>>,
    /// The task has ended, and has undone what had to be.
    settled: bool,
}

impl Link {
    fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self) {
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    /// Hands over the result ahead of the task's end.
    pub fn finish(&self, result: sandboxer_core::Result<Outcome>) {
        self.news().result = Some(result);
        self.ring();
    }

    /// Waits until Python has either taken the result or given up on it, and says which.
    pub async fn is_taken(&self) -> bool {
        *self.wanted.wait().await
    }

    /// Completes when Python gives up.
    pub async fn cancelled(&self) {
        self.is_taken().await;
    }
}

impl Taker for Link {
    fn take(&self, stream: usize, chunk: Bytes) -> Pin<Box<dyn Future<Output = ()> + Send + '_>> {
        let (emptied, mut news) = (self.emptied.notified(), self.news());
        news.untaken += chunk.len() + CHUNK_COST;
        news.output.push((stream, chunk));
        let (was_empty, is_full) = (news.output.len() == 1, news.untaken > MAX_UNTAKEN);
        drop(news);
        if was_empty {
            self.ring();
        }
        if is_full { Box::pin(emptied) } else { Box::pin(async {}) }
    }
}

/// Cancels `work` if Python gives up first. A change is settled before this returns.
pub async fn unless_cancelled<T>(
    link: &Link,
    work: impl IntoFuture<Output = sandboxer_core::Result<T>>,
) -> sandboxer_core::Result<T> {
    sandboxer_core::cancellable(work, link.cancelled()).await
}

/// Hands over a result. Python may give up at that very moment, and it is then taken back.
pub async fn deliver(
    link: &Link,
    outcome: Outcome,
    take_back: impl FnOnce(),
) -> sandboxer_core::Result<Outcome> {
    link.finish(Ok(outcome));
    if !link.is_taken().await {
        take_back();
    }
    Ok(Outcome::none(()))
}

/// `streamed` says, for stdout and for stderr, whether Python has a callback.
pub async fn run_streamed<'a>(
    mut exec: Exec<'a>,
    streamed: [bool; 2],
    link: &'a Link,
) -> sandboxer_core::Result<Outcome> {
    for stream in (0..2).filter(|stream| streamed[*stream]) {
        exec = chunks_to(exec, stream, link);
    }
    exec.cancel_on(link.cancelled()).await.map(Outcome::exec_result)
}

/// Tells Python that the task is over, even if it panicked.
struct Settle(Arc<Link>, Option<sandboxer_core::Result<Outcome>>);

impl Drop for Settle {
    fn drop(&mut self) {
        let mut news = self.0.news();
        let bug = || Err(Error::new(ErrorCode::Internal, "sandboxer panicked; this is a bug"));
        news.result = news.result.take().or(self.1.take()).or_else(|| Some(bug()));
        news.settled = true;
        drop(news);
        self.0.ring();
    }
}

#[pyclass(frozen, generic, module = "sandboxer._native")]
pub struct Call(PerProcess<Arc<Link>>);

impl Call {
    /// Starts work that sees to its own cancellation.
    pub fn start<F>(py: Python, work: impl FnOnce(Arc<Link>) -> F) -> PyResult<Self>
    where
        F: Future<Output = sandboxer_core::Result<Outcome>> + Send + 'static,
    {
        crate::log::install();
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = bell.map_err(|errno| raise(py, &io::Error::from(errno).into()))?;
        let link = Arc::new(Link {
            bell,
            news: Mutex::default(),
            emptied: Notify::new(),
            wanted: SetOnce::new(),
        });
        let (mut settle, work) = (Settle(Arc::clone(&link), None), work(Arc::clone(&link)));
        runtime().map_err(|error| raise(py, &error))?.spawn(async move {
            settle.1 = Some(work.await);
            drop(settle);
        });
        Ok(Self(link.into()))
    }

    /// Starts work that is cancelled as any call of the library is.
    pub fn run(
        py: Python,
        work: impl Future<Output = sandboxer_core::Result<Outcome>> + Send + 'static,
    ) -> PyResult<Self> {
        Self::start(py, |link| async move { unless_cancelled(&link, work).await })
    }

    fn link(&self) -> PyResult<&Link> {
        let link = self.0.get().map(Arc::as_ref);
        link.ok_or_else(|| {
            PyRuntimeError::new_err("this call belongs to the process that was forked")
        })
    }
}

type Runs<'py> = Vec<(usize, Bound<'py, PyBytes>)>;

#[pymethods]
impl Call {
    fn fileno(&self) -> PyResult<i32> {
        Ok(self.link()?.bell.as_raw_fd())
    }

    fn poll<'py>(&self, py: Python<'py>) -> PyResult<(Runs<'py>, bool, bool)> {
        let link = self.link()?;
        let _ = rustix::io::read(&link.bell, &mut [0; 8]);
        let mut news = link.news();
        let output = std::mem::take(&mut news.output);
        news.untaken = 0;
        let (finished, settled) = (news.result.is_some(), news.settled);
        drop(news);
        link.emptied.notify_waiters();
        Ok((
            output.into_iter().map(|(stream, run)| (stream, PyBytes::new(py, &run))).collect(),
            finished,
            settled,
        ))
    }

    fn has_succeeded(&self) -> PyResult<bool> {
        Ok(matches!(self.link()?.news().result, Some(Ok(_))))
    }

    fn result(&self, py: Python) -> PyResult<Py<PyAny>> {
        let link = self.link()?;
        let result = link
            .news()
            .result
            .take()
            .ok_or_else(|| PyRuntimeError::new_err("there is no result"))?;
        let object = result.map_err(|error| raise(py, &error))?.into_object(py)?;
        let _ = link.wanted.set(true);
        Ok(object)
    }

    fn cancel(&self) {
        if let Some(link) = self.0.get() {
            let _ = link.wanted.set(false);
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.cancel();
    }
}
