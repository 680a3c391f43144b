//! The shell's wildcards.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;

/// Whether `pattern`, with `*`, `?`, `[...]` and `\`, matches all of `name`.
pub fn matches_pattern(pattern: &OsStr, name: &OsStr) -> bool {
    let [Ok(pattern), Ok(name)] = [pattern, name].map(|it| CString::new(it.as_bytes())) else {
        return false;
    };
    // SAFETY: it only reads the two C strings.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}
