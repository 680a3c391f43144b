//! The part of a state directory that a backend may use.

use std::fs;
use std::path::PathBuf;

use super::StateDir;
use crate::{Result, SandboxId};

impl StateDir {
    /// 32 hexadecimal digits that stand for this state directory on this machine. Label with it
    /// what you make in a place that others share, such as an engine. It outlasts the directory.
    pub fn label(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&fs::read("/etc/machine-id").unwrap_or_default());
        hasher.update(rustix::system::uname().nodename().to_bytes_with_nul());
        // Any links are resolved, as far as the path still exists.
        let path = self.path();
        let real = path.ancestors().find_map(|known| {
            let rest = path.strip_prefix(known).ok()?;
            Some(known.canonicalize().ok()?.join(rest).components().collect())
        });
        hasher.update(real.unwrap_or_else(PathBuf::new).as_os_str().as_encoded_bytes());
        hasher.finalize().to_hex()[..32].into()
    }

    /// Whether a sandbox is known here, as it is from before anything is made until all is removed. One
    /// that runs on in a folder which was moved away still has this label, and counts too.
    pub fn has_sandbox(&self, id: &SandboxId) -> bool {
        let folder = self.folder(id.clone());
        folder.path().try_exists().unwrap_or(true) || folder.is_in_use_elsewhere()
    }

    /// The guest's executable, to be started inside: the one that `SANDBOXER_GUEST` names, for a
    /// machine of another architecture, or else the one that is built into this library.
    pub fn guest_program(&self) -> Result<PathBuf> {
        match std::env::var_os("SANDBOXER_GUEST").filter(|path| !path.is_empty()) {
            Some(path) => Ok(std::path::absolute(path)?),
            None => self.guest(),
        }
    }
}
