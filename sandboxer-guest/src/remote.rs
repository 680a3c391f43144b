//! What the host asks of the roles that run on another machine, in a sandbox's folder there.
//!
//! | Role | |
//! |---|---|
//! | `serve --stdio --steward` | a guest that does the host's errands, and leaves running what they started |
//! | `ward DIR` | ends what surrounds a guest once no keeper is left, or if none ever comes |
//! | `post DIR` | starts a keeper that belongs to no connection |
//! | `relay DIR` | joins its stdio to that keeper |
//! | `stop DIR`, `disband DIR` | ends the keeper, or the ward too, and waits until they are gone |
//! | `warded DIR` | succeeds if a ward lives |
//! | `enclose [WORKSPACE]` | as root of a virtual machine, runs a guest on its stdio as PID 1 of a namespace |
//! | `pod-keeper SECONDS LIFE...`, `pod-guest SECONDS LIFE...` | the two containers of a pod, which keep its files for so long after its end |
//! | `pod-visit` | ends a pod's workload, and joins its stdio to a guest on the files |
//! | `wipe DIR [--and-free]` | empties a folder whatever its modes; and lets anyone read it then |
//!
//! `ward` and `post` read their plan on stdin, and exit once it is under way.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a relay says when there is no keeper, as opposed to no way to its machine.
pub const GONE: &str = "the sandbox has ended on its machine";

/// A file in the folder which says that the keeper that is about to end will be followed by another.
/// That one removes it.
pub const AGAIN: &str = "again";

/// The file in the folder that gets the stderr of [`Ward::companion`].
pub const COMPANION_LOG: &str = "companion.log";

/// The file in which `enclose` gives its guest's pid, in the folder that it was started in.
pub const INIT_PID: &str = ".sandboxer-pid";

/// Where an enclosed guest has its workspace.
pub const WORKDIR: &str = "/workspace";

/// The folder of a pod's keeper, which only its own container has.
pub const POD_KEEPER: &str = "/.sandboxer-keeper";

/// The folder in which a pod's guest finds that keeper.
pub const POD_LINK: &str = "/.sandboxer-link";

/// The plan of a `ward`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ward {
    /// A program that runs for as long as the ward does, such as a virtual machine. It may be empty.
    pub companion: Vec<OsString>,
    /// Runs at the end, before the companion is killed. It may be empty.
    pub halt: Vec<OsString>,
    /// How long it waits for a keeper.
    pub patience: Duration,
}

/// The bytes for the stdin of a `ward`, or of a `post`, whose plan is a [`Keep`](crate::launch::Keep).
pub fn encode(plan: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(plan).unwrap_or_default()
}
