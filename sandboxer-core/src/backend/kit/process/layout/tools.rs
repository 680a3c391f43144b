//! The mounts for a profile's `mounts` and `toolchains`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::{Access, Content, Layers, Mount};

use super::host;
use crate::backend::SandboxContext;
use crate::backend::kit::launcher;
use crate::backend::kit::process::own_paths::{HOME, clash};
use crate::backend::kit::process::{Storage, read_only, toolchains};
use crate::host::SYSTEM_PATHS;
use crate::profile::{self, MountMode, Profile};
use crate::state::{HostTools, Shown, What};
use crate::workspace::is_credential;
use crate::{Error, Result};

/// How deep in a mount credentials are looked for. Further down, caches have packages' own test keys.
const SEARCHED_DEPTH: usize = 2;

/// Finds and checks what a profile asks to have shown.
pub fn plan(profile: &Profile) -> Result<HostTools> {
    let mut tools = toolchains::find(&profile.toolchains);
    tools.shown.retain(|shown| clash(&shown.target).is_none());
    for mount in &profile.mounts {
        let shown = check(profile, mount)?;
        // It takes the place of what a toolchain has there.
        tools.shown.retain(|other| {
            !other.target.starts_with(&shown.target) || is_the_profiles(profile, other)
        });
        tools.shown.push(shown);
    }
    tools.shown.sort_by_key(|shown| shown.target.components().count());
    let sources = tools.shown.iter().filter_map(|shown| shown.what.source());
    sources.chain(&profile.read_only).try_for_each(|source| must_stay_put(profile, source))?;
    Ok(tools)
}

/// A workload that can write above a source could put a link to anywhere in its place, before the next start.
fn must_stay_put(profile: &Profile, source: &Path) -> Result<()> {
    for outer in profile.mounts.iter().filter(|mount| mount.mode == MountMode::ReadWrite) {
        let outer =
            outer.source.canonicalize().context(|| format!("cannot mount {:?}", outer.source))?;
        let is_inside =
            |step: &Path| step.canonicalize().is_ok_and(|step| step.starts_with(&outer));
        let real = source.canonicalize().unwrap_or_default();
        if [source, &real].iter().any(|path| path.ancestors().skip(1).any(is_inside))
            || read_only::link_in(&outer, source).is_some()
        {
            let cause = format!(
                "cannot show {source:?}: it lies in {outer:?}, which is mounted read_write"
            );
            return Err(profile.mistake("mounts", cause));
        }
    }
    Ok(())
}

fn target_of(mount: &profile::Mount) -> PathBuf {
    let target = mount.target.as_ref().unwrap_or(&mount.source);
    target
        .strip_prefix("~")
        .map_or(target.clone(), |below| Path::new(HOME).join(below))
        .components()
        .collect()
}

fn is_the_profiles(profile: &Profile, shown: &Shown) -> bool {
    profile.mounts.iter().any(|mount| target_of(mount) == shown.target)
}

fn check(profile: &Profile, mount: &profile::Mount) -> Result<Shown> {
    let (source, target) = (&mount.source, target_of(mount));
    let refuse = |why: String| profile.mistake("mounts", format!("cannot mount {source:?}: {why}"));
    let real = source.canonicalize().map_err(|error| {
        profile.mistake("mounts", Error::os(format_args!("cannot mount {source:?}"), error))
    })?;
    if let Some(own) = clash(&target) {
        return Err(
            refuse(format!("the sandbox has its own {own}")).with_hint("give it another target")
        );
    }
    let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
    if home.is_some_and(|home| home.starts_with(&real)) {
        return Err(refuse("it would show your home folder".into())
            .with_hint("name the folders in it that you need"));
    }
    if let Some(found) = credential_in(&real, SEARCHED_DEPTH) {
        return Err(refuse(format!("it would show the credential {found:?}")).with_hint(
            "name the folders beside that; `read_only` shows a path whatever it holds",
        ));
    }
    if !toolchains::is_narrow(&real) {
        return Err(refuse("it would show the logins of your programs".into())
            .with_hint("name the folders in it that you need"));
    }
    if SYSTEM_PATHS.iter().any(|system| target.starts_with(system)) && !target.exists() {
        return Err(refuse(format!("the system is read-only, and has no {target:?}"))
            .with_hint("give it another target"));
    }
    let what = match mount.mode {
        MountMode::Layered if !real.is_dir() => {
            return Err(refuse("only a folder can be layered".into()));
        }
        MountMode::Layered => What::Layered,
        MountMode::ReadOnly => What::ReadOnly,
        MountMode::ReadWrite => What::ReadWrite,
    };
    Ok(Shown { target, what: what(source.clone()) })
}

fn credential_in(path: &Path, depth: usize) -> Option<PathBuf> {
    let is_folder = path.symlink_metadata().is_ok_and(|it| it.is_dir());
    if is_credential(path, is_folder) {
        return Some(path.into());
    }
    let entries = fs::read_dir(path).ok().filter(|_| is_folder && depth > 0)?;
    entries.flatten().find_map(|entry| credential_in(&entry.path(), depth - 1))
}

/// The mounts for what the plan shows. `host_id` is the workload's, if the caller is root.
pub fn mounts(
    context: &SandboxContext,
    host_id: Option<u32>,
    state_dirs: &[PathBuf],
    warnings: &mut Vec<String>,
) -> Result<Vec<Mount>> {
    warnings.extend(context.plan().tools.warnings.iter().cloned());
    let (storage, mut mounts) = (Storage::of(context), Vec::new());
    for (number, shown) in context.plan().tools.shown.iter().enumerate() {
        let Shown { target, what } = shown;
        let is_asked = is_the_profiles(context.profile(), shown);
        // Such as a virtualenv that is active. The workspace has its own.
        if !is_asked && context.source().is_some_and(|source| target.starts_with(source)) {
            continue;
        }
        let resolve = |source: &Path| {
            let key = if is_asked { "mounts" } else { "toolchains" };
            if !source.exists() {
                return Err(context
                    .profile()
                    .mistake(key, format!("{source:?} is gone"))
                    .with_hint("put it back, even empty"));
            }
            let real = read_only::resolve(context, key, source, state_dirs)?;
            // In a toolchain, which is read-only, it is masked instead.
            let is_masked = !is_asked && matches!(what, What::ReadOnly(_));
            match state_dirs.iter().find(|state| state.starts_with(&real) && !is_masked) {
                Some(state) => Err(context
                    .profile()
                    .mistake(key, format!("{source:?} would show the state directory {state:?}"))),
                None => Ok(real),
            }
        };
        let own = |name: &str| storage.folder_for_mount(&format!("{number}-{name}"), host_id);
        let content = match what {
            // A cache may have been cleared since the create.
            What::ReadOnly(source) | What::Layered(source) if !is_asked && !source.exists() => {
                continue;
            }
            What::ReadOnly(source) => {
                if host_id.is_some() && source.metadata().is_ok_and(|it| it.mode() & 0o004 == 0) {
                    warnings.push(format!(
                        "root's workload is a stranger to {source:?}, and may not read it"
                    ));
                }
                Content::Host(resolve(source)?.into(), Access::Read)
            }
            What::Link(destination) => Content::Link(destination.into()),
            What::ReadWrite(source) => Content::Host(
                resolve(source)?.into(),
                host_id.map_or(Access::Write, |_| Access::WriteAsOwner),
            ),
            What::Layered(source) => Content::Layers(Layers {
                lower: resolve(source)?.into(),
                upper: own("upper")?.into(),
                work: storage.overlay_work(host_id)?.into(),
                borrowed_at: host_id.map(|_| own("lower")).transpose()?.map(Into::into),
            }),
            What::Scratch => Content::Host(own("scratch")?.into(), Access::Write),
            What::Text(text) => {
                let path = own("text")?.join("text");
                fs::write(&path, text).context(|| format!("cannot write {path:?}"))?;
                Content::Host(path.into(), Access::Read)
            }
            What::Hidden if !target.symlink_metadata().is_ok_and(|it| !it.is_symlink()) => continue,
            What::Hidden if target.is_dir() => Content::Mask,
            What::Hidden => {
                host(target, &context.dir().join(launcher::EMPTY_FILE), Access::Read).content
            }
        };
        mounts.push(Mount { target: target.into(), content });
    }
    Ok(mounts)
}
