//! Threads for work that blocks.
//!
//! Threads count against a sandbox's limit on processes. So the last one stays, to take work when
//! the workload has left no room for another, and the others go as soon as they are idle.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::error::{Context, Fault, FaultKind};

const MAX_THREADS: usize = 32;
const STACK_SIZE: usize = 2 << 20;
const LINGER: Duration = Duration::from_millis(200);

/// A thread for the guest. Without a size, its stack would obey a `RUST_MIN_STACK` in the image's `ENV`.
pub fn new_thread() -> std::thread::Builder {
    std::thread::Builder::new().stack_size(STACK_SIZE)
}

#[derive(Clone, Default)]
pub struct Workers(Arc<(Mutex<Pool>, Condvar)>);

#[derive(Default)]
struct Pool {
    jobs: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    idle: usize,
}

impl Workers {
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let (tell, result) = oneshot::channel();
        self.submit(Box::new(move || drop(tell.send(work()))))?;
        result.await.map_err(|_| Fault::new(FaultKind::Io, "a thread of the guest failed"))?
    }

    /// Starts the thread that stays, unless there is one.
    pub fn keep_one(&self) -> Result<(), Fault> {
        if self.pool().threads > 0 { Ok(()) } else { self.submit(Box::new(|| ())) }
    }

    /// Runs `job`, with nobody to wait for it.
    pub fn submit(&self, job: Box<dyn FnOnce() + Send>) -> Result<(), Fault> {
        let mut pool = self.pool();
        if pool.idle <= pool.jobs.len() && pool.threads < MAX_THREADS {
            let (this, runtime) = (self.clone(), Handle::current());
            match new_thread().spawn(move || this.work(&runtime)) {
                Ok(_) => pool.threads += 1,
                Err(_) if pool.threads > 0 => {}
                failed => return failed.map(drop).context(|| "cannot start a thread"),
            }
        }
        pool.jobs.push_back(job);
        self.0.1.notify_one();
        Ok(())
    }

    fn work(&self, runtime: &Handle) {
        let _runtime = runtime.enter();
        let mut pool = self.pool();
        loop {
            while let Some(job) = pool.jobs.pop_front() {
                drop(pool);
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(job));
                pool = self.pool();
            }
            let linger = if pool.threads > 1 { LINGER } else { Duration::MAX };
            pool.idle += 1;
            let waited = self.0.1.wait_timeout_while(pool, linger, |pool| pool.jobs.is_empty());
            pool = waited.unwrap_or_else(PoisonError::into_inner).0;
            pool.idle -= 1;
            if pool.jobs.is_empty() && pool.threads > 1 {
                pool.threads -= 1;
                return;
            }
        }
    }

    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
