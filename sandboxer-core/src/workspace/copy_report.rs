//! What a copy has left out, for its caller to be told.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// How many credentials are named. A sandbox's record holds them, and each request reads that.
const MAX_CREDENTIALS: usize = 1000;

/// How many paths a warning names.
const MAX_IN_WARNING: usize = 5;

/// What a [`Selection`](super::Selection) has left out so far. It outlives the selection.
#[derive(Clone, Default)]
pub struct LeftOut(Arc<Mutex<Paths>>);

#[derive(Default)]
struct Paths {
    credentials: BTreeSet<PathBuf>,
    /// Excluded, but in a history that is copied.
    in_history: BTreeSet<PathBuf>,
}

impl LeftOut {
    /// The first thousand credentials that were left out or taken out of a file, relative to the root.
    pub fn credentials(&self) -> Vec<PathBuf> {
        self.paths().credentials.iter().take(MAX_CREDENTIALS).cloned().collect()
    }

    /// A warning about the excluded files that git can still show.
    pub fn warning(&self) -> Option<String> {
        let paths = self.paths();
        let named: Vec<_> = paths.in_history.iter().take(MAX_IN_WARNING).collect();
        let more = if paths.in_history.len() > named.len() { " and more" } else { "" };
        (!named.is_empty()).then(|| {
            format!(
                "git tracks {named:?}{more}, so `git show` reads what was excluded from the history; \
                 add \".git\" to workspace.exclude to leave the history out"
            )
        })
    }

    pub fn add_credential(&self, path: &Path) {
        self.paths().credentials.insert(path.into());
    }

    pub(super) fn add_in_history(&self, path: &Path) {
        self.paths().in_history.insert(path.into());
    }

    fn paths(&self) -> MutexGuard<'_, Paths> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
