//! What the host asks of the roles that run on another machine, in a sandbox's folder there.
//!
//! | Role | |
//! |---|---|
//! | `serve --stdio --runner` | a guest that runs the host's programs, and spares what they leave running |
//! | `supervise DIR` | starts a supervisor, which ends a guest's machine or services once no shim is left |
//! | `is-supervised DIR` | succeeds if a supervisor is running |
//! | `start-shim DIR` | starts a shim that belongs to no connection |
//! | `relay DIR` | joins its stdio to that shim |
//! | `stop DIR`, `stop-all DIR` | ends the shim, or the supervisor too, and waits until they are gone |
//! | `enclose [WORKSPACE]` | as root of a virtual machine, runs a guest on its stdio as PID 1 of a namespace |
//! | `pod-shim SECONDS PHASE...`, `pod-guest SECONDS PHASE...` | the two containers of a pod, which keep its files for so long after its end |
//! | `pod-visit` | ends a pod's workload, and joins its stdio to a guest on the files |
//! | `wipe DIR [--and-free]` | empties a folder whatever its modes; the flag also makes it readable by all |
//!
//! `supervise` and `start-shim` read their plan on stdin, and exit once it is under way. The shim on
//! the host that reaches them is started by `launch` or `launch-for`: see [`super::launch`].

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a relay says when there is no shim, as opposed to no way to its machine.
pub const GONE: &str = "the sandbox has ended on its machine";

/// A marker file in the folder: Compose is replacing its guest, so the supervisor is to wait for
/// another shim. The new shim removes the file.
pub const AGAIN: &str = "again";

/// The file in the folder that gets the stderr of [`Supervisor::companion`].
pub const COMPANION_LOG: &str = "companion.log";

/// The file in which `enclose` gives its guest's pid, in the folder that it was started in.
pub const INIT_PID: &str = ".sandboxer-pid";

/// The folder of a pod's shim, which only its own container has.
pub const POD_SHIM: &str = "/.sandboxer-keeper";

/// The folder in which a pod's guest finds its shim.
pub const POD_LINK: &str = "/.sandboxer-link";

/// The plan of `supervise`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Supervisor {
    /// A program that runs for as long as the supervisor does, such as a virtual machine. It may be empty.
    pub companion: Vec<OsString>,
    /// Runs at the end, before the companion is killed. It may be empty.
    pub halt: Vec<OsString>,
    /// How long the supervisor waits for a shim.
    pub deadline: Duration,
}

/// Encodes the stdin of `supervise`, or of `start-shim`, whose plan is a
///  [`ShimPlan`](super::launch::ShimPlan).
pub fn encode(plan: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(plan).unwrap_or_default()
}

/// A variable that is set in a pod whose set-user-id programs are to work.
pub const POD_SETUID: &str = "SANDBOXER_SETUID";
