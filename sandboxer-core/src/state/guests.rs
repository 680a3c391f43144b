//! The embedded guest, as a file that all sandboxes run and so share in memory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandboxer_guest::embedded::{DIGEST, PROGRAM};
use sandboxer_guest::error::Context;

use super::{GUESTS, RESERVE, StateDir};
use crate::Result;

/// Another release may share the state directory. It writes its guest again if `gc` took it.
const KEEP_OTHERS: Duration = Duration::from_secs(24 * 3600);

impl StateDir {
    /// The path of this build's guest, which is written first if it is missing.
    pub(crate) fn guest(&self) -> Result<PathBuf> {
        let path = self.0.join(GUESTS).join(DIGEST);
        if fs::metadata(&path).is_ok_and(|file| file.len() == PROGRAM.len() as u64) {
            return Ok(path);
        }
        let temporary = self.make(GUESTS)?.join(format!(".{:016x}", crate::model::random()?));
        let written = write(&temporary).and_then(|()| {
            // A link, so that a guest which another process has just put there is not replaced.
            fs::hard_link(&temporary, &path).or_else(|_| match fs::metadata(&path) {
                Ok(file) if file.len() == PROGRAM.len() as u64 => Ok(()),
                _ => fs::rename(&temporary, &path),
            })
        });
        let _ = fs::remove_file(&temporary);
        written.context(|| format!("cannot write in the state directory {:?}", self.0))?;
        Ok(path)
    }

    /// Removes the guests of other builds, and any that was half written.
    pub(crate) fn remove_old_guests(&self) {
        for file in fs::read_dir(self.0.join(GUESTS)).into_iter().flatten().flatten() {
            let modified = file.metadata().and_then(|file| file.modified());
            let age = modified.ok().and_then(|at| at.elapsed().ok());
            let is_needed = file.file_name() == DIGEST || file.file_name() == RESERVE;
            if !is_needed && age.is_some_and(|age| age > KEEP_OTHERS) {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

fn write(path: &Path) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o500).open(path)?;
    file.write_all(PROGRAM)?;
    // A root caller's guest runs as another user.
    file.set_permissions(fs::Permissions::from_mode(0o555))?;
    file.sync_all()
}
