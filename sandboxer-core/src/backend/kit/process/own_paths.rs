//! The paths that an isolated sandbox makes for itself.

use std::path::Path;

use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::plan::launch::GUEST_PATH;

pub const HOME: &str = "/home/sandbox";

/// What the sandbox makes for itself. Nothing of the caller's may cover one of these.
pub const OWN: [&str; 9] =
    [WORKDIR, HOME, "/tmp", "/var/tmp", "/proc", "/dev", "/dev/shm", "/etc/passwd", GUEST_PATH];

/// The mount of the sandbox's own that a mount at `path` would cover or lie in.
pub fn clash(path: &Path) -> Option<&'static str> {
    let is_below = |own: &str| {
        path.starts_with(own) && (own == "/proc" || own == "/dev" && !path.starts_with("/dev/shm"))
    };
    OWN.into_iter().find(|own| Path::new(own).starts_with(path) || is_below(own))
}
