//! Unmounting a sandbox's filesystems off the caller's path.
//!
//! Whoever lets go of them last waits for the kernel to take each down, and with an overlay for a sync of the whole disk
//! below it. That would be the guest as it dies, and so whoever waits for its death.

use std::fs::File;

use crate::backend::SandboxContext;
use crate::state::{Presence, ProcessStamp};

/// Keeps a guest's mounts past its death. When this is dropped, a thread of its own lets go of them.
pub struct HeldMounts(Option<File>);

impl HeldMounts {
    pub fn of(context: &SandboxContext) -> Self {
        let open = |guest: ProcessStamp| {
            let namespace = File::open(format!("/proc/{}/ns/mnt", guest.pid)).ok()?;
            // Afterwards, in case the number had passed on.
            (guest.presence() == Presence::Running).then_some(namespace)
        };
        Self(context.handle().and_then(open))
    }
}

impl Drop for HeldMounts {
    fn drop(&mut self) {
        if let Some(namespace) = self.0.take() {
            // A runtime would wait for one of its own threads as it shuts down.
            let thread = std::thread::Builder::new().name("sandboxer-unmnt".into());
            let _ = thread.spawn(move || drop(namespace));
        }
    }
}
