//! Progress reports from long calls.

use std::sync::Arc;

/// What a long call is doing. It is reported often, from any thread, so a listener should be quick.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Progress<'a> {
    /// Files are being copied; this much is done.
    #[non_exhaustive]
    Copying {
        /// Files and links so far.
        files: u64,
        /// Bytes so far.
        bytes: u64,
    },
    /// An image is being fetched.
    #[non_exhaustive]
    Pulling {
        /// The image's name.
        image: &'a str,
        /// What is being done, or the engine's latest line about the pull.
        status: &'a str,
        /// How much of its layers is here.
        bytes: u64,
        /// The size of its layers, or 0 if that is not known.
        total: u64,
    },
    /// An engine is doing something long, and does not say how far it is.
    #[non_exhaustive]
    Engine {
        /// The step, such as `saving the image`.
        step: &'a str,
    },
    /// A step of a build is starting.
    #[non_exhaustive]
    Building {
        /// The instruction, as far as its first line.
        instruction: &'a str,
        /// Its line in the Dockerfile.
        line: usize,
        /// Its number among all of the Dockerfile's steps, from 1.
        step: usize,
        /// How many there are. Those of a stage that is not needed are passed over.
        steps: usize,
        /// Whether an earlier build has made its layer.
        is_cached: bool,
    },
    /// A step of a build has written to stdout or stderr.
    #[non_exhaustive]
    BuildOutput {
        /// What it wrote.
        bytes: &'a [u8],
    },
    /// A group is waiting for one of its services.
    #[non_exhaustive]
    Waiting {
        /// The service.
        service: &'a str,
        /// What for: `healthy` or `done`.
        until: &'a str,
    },
    /// A command of the profile's `setup` is starting.
    #[non_exhaustive]
    Setup {
        /// The command.
        argv: &'a [String],
    },
}

/// Whoever wants to hear of [`Progress`], if anyone.
#[derive(Clone, Default)]
pub(crate) struct Listener(Option<Arc<Callback>>);

type Callback = dyn Fn(Progress) + Send + Sync;

impl Listener {
    pub fn new(callback: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(callback)))
    }

    pub fn tell(&self, progress: Progress) {
        if let Some(callback) = &self.0 {
            callback(progress);
        }
    }
}
