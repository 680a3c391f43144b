//! The `[podman]` or `[docker]` table of a profile, and the plan for a sandbox.

use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use super::Container;
use crate::backend::kit::container;
use crate::backend::{Backend, Plan};
use crate::host::find_program;
use crate::profile::Profile;
use crate::{Error, ErrorCode, Result};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    program: Option<PathBuf>,
}

pub fn plan(kind: Container, profile: &Profile) -> Result<Plan> {
    program(kind, profile)?;
    check_rootless(kind)?;
    Ok(container::plan(profile))
}

/// The engine's command.
pub fn program(kind: Container, profile: &Profile) -> Result<PathBuf> {
    let name = kind.name();
    let code = ErrorCode::BackendUnavailable;
    match profile.settings::<Settings>(name)?.program {
        Some(program) if program.is_absolute() && program.is_file() => Ok(program),
        Some(program) => Err(Error::new(code, format!("there is no {name} at {program:?}"))
            .with_hint(format!("set {name}.program to its absolute path"))),
        None => find_program(name).ok_or_else(|| {
            Error::new(code, format!("{name} is not installed: there is no `{name}` on PATH"))
                .with_hint(format!("`sandboxer install {name}`"))
        }),
    }
}

/// Refuses a rootless Podman that has no range of ids. It would carry on with a single id, with which no
/// package installs and no other account exists.
fn check_rootless(kind: Container) -> Result<()> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let uid = rustix::process::geteuid();
    if kind != Container::Podman
        || uid.is_root()
        || is_set("CONTAINER_HOST")
        || is_set("CONTAINER_CONNECTION")
    {
        return Ok(());
    }
    let unavailable = |cause: String| {
        Error::new(
            ErrorCode::BackendUnavailable,
            format!("rootless podman cannot be used: {cause}"),
        )
    };
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let uid = uid.as_raw().to_string();
    let passwd = read("/etc/passwd");
    let row = passwd.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    let user =
        row.and_then(|row| row.split(':').next()).map(str::to_owned).or(std::env::var("USER").ok());
    // A directory service may hold the name or the ranges, and then these files say nothing.
    let is_delegated = read("/etc/nsswitch.conf")
        .lines()
        .any(|line| line.starts_with("subid:") && !line.contains("files"));

    if let (Some(user), false) = (user, is_delegated) {
        let is_ours =
            |line: &str| line.split(':').next().is_some_and(|owner| owner == user || owner == uid);
        if let Some(file) =
            ["/etc/subuid", "/etc/subgid"].into_iter().find(|file| !read(file).lines().any(is_ours))
        {
            return Err(unavailable(format!("{user} has no range of ids in {file}")).with_hint(format!(
                "as root, with a range that is free: usermod --add-subuids 100000-165535 --add-subgids 100000-165535 {user}; \
                 then run `podman system migrate`"
            )));
        }
    }
    match ["newuidmap", "newgidmap"].into_iter().find(|program| find_program(program).is_none()) {
        Some(program) => Err(unavailable(format!("there is no `{program}` on PATH"))
            .with_hint("`sandboxer install podman`; the package is `uidmap` or `shadow-utils`")),
        None => Ok(()),
    }
}
