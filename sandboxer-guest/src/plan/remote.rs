//! What the host asks of the roles that run on another machine, in a sandbox's folder there.
//!
//! | Role | |
//! |---|---|
//! | `serve --stdio --runner` | a guest that does the host's subprocesses, and leaves running what they started |
//! | `supervisor DIR` | ends what surrounds a guest once no shim is left, or if none ever comes |
//! | `post DIR` | starts a shim that belongs to no connection |
//! | `relay DIR` | joins its stdio to that shim |
//! | `stop DIR`, `disband DIR` | ends the shim, or the supervisor too, and waits until they are gone |
//! | `warded DIR` | succeeds if a supervisor lives |
//! | `enclose [WORKSPACE]` | as root of a virtual machine, runs a guest on its stdio as PID 1 of a namespace |
//! | `pod-shim SECONDS LIFE...`, `pod-guest SECONDS LIFE...` | the two containers of a pod, which keep its files for so long after its end |
//! | `pod-visit` | ends a pod's workload, and joins its stdio to a guest on the files |
//! | `wipe DIR [--and-free]` | empties a folder whatever its modes; and lets anyone read it then |
//!
//! `supervisor` and `post` read their plan on stdin, and exit once it is under way.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a relay says when there is no shim, as opposed to no way to its machine.
pub const GONE: &str = "the sandbox has ended on its machine";

/// A file in the folder which says that the shim that is about to end will be followed by another.
/// That one removes it.
pub const AGAIN: &str = "again";

/// The file in the folder that gets the stderr of [`Supervisor::companion`].
pub const COMPANION_LOG: &str = "companion.log";

/// The file in which `enclose` gives its guest's pid, in the folder that it was started in.
pub const INIT_PID: &str = ".sandboxer-pid";

/// The folder of a pod's shim, which only its own container has.
pub const POD_SHIM: &str = "/.sandboxer-keeper";

/// The folder in which a pod's guest finds that shim.
pub const POD_LINK: &str = "/.sandboxer-link";

/// The plan of a `supervisor`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Supervisor {
    /// A program that runs for as long as the supervisor does, such as a virtual machine. It may be empty.
    pub companion: Vec<OsString>,
    /// Runs at the end, before the companion is killed. It may be empty.
    pub halt: Vec<OsString>,
    /// How long it waits for a shim.
    pub deadline: Duration,
}

/// The bytes for the stdin of a `supervisor`, or of a `post`, whose plan is a [`ShimPlan`](super::launch::ShimPlan).
pub fn encode(plan: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(plan).unwrap_or_default()
}
