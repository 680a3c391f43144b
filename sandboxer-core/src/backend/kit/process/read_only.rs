//! Which of the host's paths a profile's `read_only` may show.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;

use super::own_paths::clash;
use crate::backend::SandboxContext;
use crate::profile::Profile;
use crate::{Error, Result};

pub fn check(profile: &Profile, path: &Path) -> Result<()> {
    if let Some(own) = clash(path) {
        let cause = format!("{path:?} cannot be shown: the sandbox has its own {own}");
        return Err(profile
            .mistake("read_only", cause)
            .with_hint("name the folders below it that you need"));
    }
    path.metadata().map(drop).map_err(|error| {
        profile.mistake("read_only", Error::os(format_args!("cannot show {path:?}"), error))
    })
}

/// What `path` leads to. The profile's `key` has asked for it.
pub fn resolve(
    context: &SandboxContext,
    key: &str,
    path: &Path,
    state_dirs: &[PathBuf],
) -> Result<PathBuf> {
    let real = path.canonicalize().context(|| format!("cannot show {path:?}"))?;
    let refuse = |why: String| Err(context.profile().mistake(key, format!("{path:?} {why}")));
    if state_dirs.iter().any(|state| real.starts_with(state)) {
        return refuse("is in the state directory".into());
    }
    match context.source().and_then(|repo| link_in(repo, path)) {
        Some(link) => refuse(format!("leads through {link:?}, a link that the repo chooses"))
            .map_err(|error| error.with_hint("name the place that you mean, and not the link")),
        // A mount of its own may have any target.
        None if key == "mounts" => Ok(real),
        None => check(context.profile(), &real).map(|()| real),
    }
}

/// A link in `folder` that is followed on the way to `path`, which must hold no loop.
pub fn link_in(folder: &Path, path: &Path) -> Option<PathBuf> {
    path.ancestors().find_map(|step| {
        let (target, parent) = (step.read_link().ok()?, step.parent()?.canonicalize().ok()?);
        if parent.starts_with(folder) {
            Some(step.into())
        } else {
            link_in(folder, &parent.join(target))
        }
    })
}

/// Makes each state directory that `read_only` would show. One made later would appear unmasked.
pub fn make_masks_possible(profile: &Profile, state_dirs: &[PathBuf]) -> Result<()> {
    let shown: Vec<_> = profile.read_only.iter().filter_map(|it| it.canonicalize().ok()).collect();
    for state in state_dirs {
        let nearest = state.ancestors().find_map(|step| step.canonicalize().ok());
        if nearest.is_some_and(|nearest| shown.iter().any(|shown| nearest.starts_with(shown))) {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(state);
            made.context(|| format!("cannot make {state:?}, in order to mask it"))?;
        }
    }
    Ok(())
}
