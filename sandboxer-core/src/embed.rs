//! What the Python and C bindings share. It is no part of the public API, and may change at any time.

use std::sync::OnceLock;

use sandboxer_guest::error::Context;
use tokio::runtime::{Builder, Runtime};

use crate::Result;

pub use bytes::Bytes;

pub use crate::connection::exec::Taker;
pub use crate::model::{failure, output_text};
pub use crate::sandbox::chunks_to;
pub use crate::task::{PerProcess, blocking};

/// The work is waiting, and copying bytes between sockets. More threads would only sit idle.
const MAX_WORKERS: usize = 4;

/// A runtime for a host that has none. It is started on first use, again in a forked child, and
/// never shut down: nothing waits for its threads when the process exits.
pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: PerProcess<OnceLock<Runtime>> = PerProcess::new();
    let slot = RUNTIME.get_or_init(OnceLock::new);
    if let Some(runtime) = slot.get() {
        return Ok(runtime);
    }
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS);
    let built = Builder::new_multi_thread()
        .worker_threads(workers)
        .thread_name("sandboxer")
        .enable_all()
        .build();
    if let Err(spare) = slot.set(built.context(|| "cannot start sandboxer's threads")?) {
        spare.shutdown_background();
    }
    runtime()
}
