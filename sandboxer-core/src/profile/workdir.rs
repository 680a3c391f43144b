//! Which folders can be a workspace.

use std::path::{Component, Path, PathBuf};

/// The kernel's own filesystems, and the folder of the guest.
const RESERVED: [&str; 4] = ["/proc", "/sys", "/dev", "/run/sandboxer"];

const MAX_LENGTH: usize = 1024;

/// `dir` with no repeated or final slash, or else the reason why it cannot be a workspace.
pub fn as_workdir(dir: &Path) -> Result<PathBuf, String> {
    let is_plain = |text: &str| {
        text.len() <= MAX_LENGTH && !text.contains(|c: char| c.is_control() || c == ':')
    };
    if !dir.to_str().is_some_and(is_plain) {
        return Err(format!(
            "must be up to {MAX_LENGTH} bytes of text with no colon or control character"
        ));
    }
    if !dir.is_absolute() || dir.components().any(|part| part == Component::ParentDir) {
        return Err(format!("{dir:?} must start with / and hold no .."));
    }
    if dir.parent().is_none() {
        return Err("the root folder cannot be the workspace".into());
    }
    match RESERVED.into_iter().find(|it| dir.starts_with(it) || Path::new(it).starts_with(dir)) {
        Some(reserved) => {
            Err(format!("{dir:?} cannot be the workspace: the sandbox needs {reserved}"))
        }
        None => Ok(dir.components().collect()),
    }
}
