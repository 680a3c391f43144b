//! The default folders for settings and state.

use std::path::PathBuf;

/// Our folder under an XDG base directory. The specification has relative values ignored.
pub(crate) fn xdg_dir(variable: &str, under_home: &str) -> Option<PathBuf> {
    let base = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(under_home)))?;
    Some(base.join("sandboxer"))
}

/// `path`, in which a leading `~` is the caller's home folder.
pub fn at_home(path: impl AsRef<std::path::Path>) -> PathBuf {
    let path = path.as_ref();
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
