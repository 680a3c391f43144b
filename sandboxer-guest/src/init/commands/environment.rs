//! The environment of a command: defaults, then the guest's own (which is the image's), then its
//! account's, then the profile's, then the request's.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const DEFAULTS: [(&str, &str); 3] = [
    ("PATH", crate::plan::launch::USUAL_PATH),
    ("LANG", "C.UTF-8"),
    // Git's last resort for an author's address. With none, `git commit` fails.
    ("EMAIL", "sandbox@sandbox.invalid"),
];

#[derive(Clone)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    /// A bare one has no default but `PATH`.
    pub fn inherited(is_bare: bool) -> Self {
        let defaults = DEFAULTS.into_iter().filter(|(name, _)| !is_bare || *name == "PATH");
        let defaults = defaults.map(|(name, value)| (name.into(), value.into()));
        Self(defaults.collect()).with(std::env::vars_os().filter(|(name, _)| name != "PWD"))
    }

    /// The profile's variables, with this `PATH` where they ask for it.
    pub fn expand(&self, profile: &[(String, String)]) -> Vec<(OsString, OsString)> {
        profile.iter().map(|(name, value)| (name.into(), expand_path(value, self.path()))).collect()
    }

    pub fn with(mut self, variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        self.0.extend(variables);
        self
    }

    /// `text`, with `HOME` for a `~` at the start of each folder that it lists.
    pub fn at_home(&self, text: &OsStr) -> OsString {
        let home = self.0.get(OsStr::new("HOME")).filter(|_| text.as_bytes().contains(&b'~'));
        let Some(home) = home else { return text.into() };
        let parts = text.as_bytes().split(|byte| *byte == b':').map(|part| match part {
            [b'~'] | [b'~', b'/', ..] => [home.as_bytes(), &part[1..]].concat(),
            _ => part.into(),
        });
        OsString::from_vec(parts.collect::<Vec<_>>().join(&b':'))
    }

    pub fn path(&self) -> &OsStr {
        self.0.get(OsStr::new("PATH")).map_or(OsStr::new(""), OsString::as_os_str)
    }

    /// Each as `NAME=value`.
    pub fn assignments(&self) -> impl Iterator<Item = OsString> {
        self.0.iter().map(|(name, value)| [name.as_os_str(), value].join(OsStr::new("=")))
    }
}

/// Replaces `$PATH` and `${PATH}`. Every other `$` is text.
fn expand_path(value: &str, path: &OsStr) -> OsString {
    let mut parts = value.split('$');
    let mut expanded = OsString::from(parts.next().unwrap_or_default());
    for part in parts {
        let continues_name =
            |rest: &&str| rest.starts_with(|c: char| c.is_alphanumeric() || c == '_');
        let rest = part.strip_prefix("PATH").filter(|rest| !continues_name(rest));
        match rest.or_else(|| part.strip_prefix("{PATH}")) {
            Some(rest) => expanded.extend([path, rest.as_ref()]),
            None => expanded.extend([OsStr::new("$"), part.as_ref()]),
        }
    }
    expanded
}

#[test]
fn only_path_expands() {
    let expanded = expand_path("/a:$PATH:${PATH}x:$PATHS:$HOME:$", OsStr::new("/bin"));
    assert_eq!(expanded, "/a:/bin:/binx:$PATHS:$HOME:$");
}
