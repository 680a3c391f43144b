//! Why an engine failed, and what to do about it.

use std::fs;

use sandboxer_guest::plan::CONTAINER_GUEST;

use super::engine::{Engine, guest_archive};
use crate::backend::Backend;
use crate::backend::kit::container::LIMITS_FIX;
use crate::backends::container::Container;
use crate::host::find_program;
use crate::state::StateDir;
use crate::{Error, ErrorCode, Result};

/// Whether a command failed because the container or the image is not there.
pub fn is_missing(error: &Error) -> bool {
    let said = error.message().to_lowercase();
    error.code() == ErrorCode::BackendFailed
        && ["no such container", "no such image", "image not known"]
            .iter()
            .any(|words| said.contains(words))
}

/// Adds the cause and the fix to an error that holds what the engine's command `verb` printed.
pub fn explain(kind: Container, verb: &str, error: Error) -> Error {
    use ErrorCode::{BackendFailed, BackendUnavailable, NoSpace, Unsupported};
    let name = kind.name();
    let said = error.message().to_lowercase();
    let says = |words: &[&str]| words.iter().any(|words| said.contains(words));
    let about_socket = says(&[
        "connect to the docker",
        "connect to podman",
        "docker daemon running",
        "error during connect",
    ]);
    let (code, cause, hint) = match () {
        () if error.code() != BackendFailed => return error,
        () if about_socket && says(&["permission denied"]) => (
            BackendUnavailable,
            "this user may not use the daemon's socket",
            "join the group that owns it, which is as good as being root, or use rootless podman",
        ),
        () if about_socket && kind == Container::Docker => (
            BackendUnavailable,
            "its daemon is not running",
            "as root: systemctl start docker; or check DOCKER_HOST and `docker context ls`",
        ),
        () if about_socket => (
            BackendUnavailable,
            "its remote service is not running",
            "unset CONTAINER_HOST to use podman with no service, or check `podman system connection list`",
        ),
        () if says(&["insufficient uids or gids"]) => (
            BackendUnavailable,
            "the image has owners beyond this user's subordinate ids",
            "give the user 65536 ids in /etc/subuid and /etc/subgid, then run `podman system migrate`",
        ),
        () if says(&["storage-opt", "storage option"]) => {
            (Unsupported, "it cannot enforce limits.disk", LIMITS_FIX)
        }
        () if says(&["range of cpus"]) => {
            (Unsupported, "it cannot enforce limits.cpus", "ask for no more than its machine has")
        }
        () if says(&["exec format error"]) => (
            Unsupported,
            "its machine has another architecture than the guest",
            "set SANDBOXER_GUEST to a guest that was built for it",
        ),
        () if kind == Container::Docker
            && says(&[&format!("exec {CONTAINER_GUEST}: operation not permitted")]) =>
        {
            (
                BackendUnavailable,
                "it cannot start a container with no-new-privileges, as its snap cannot",
                "install Docker from your distribution or from docker.com, in place of the snap",
            )
        }
        () if says(&["no space left"]) => (
            NoSpace,
            "its disk is full",
            "`sandboxer gc` removes the containers of sandboxes that have ended",
        ),
        () => return error.reword(BackendFailed, |said| format!("`{name} {verb}` failed: {said}")),
    };
    error.reword(code, |said| format!("{name} cannot be used: {cause} ({said})")).with_hint(hint)
}

pub fn pull_failed(kind: Container, image: &str, error: Error) -> Error {
    let name = kind.name();
    let code = error.code();
    error
        .reword(code, |said| {
            format!("{name} does not have the image {image:?}, and cannot pull it: {said}")
        })
        .with_hint(format!("check its name and registry; a private one needs `{name} login`"))
}

/// Refuses a rootless Podman that has no range of ids. It would carry on with a single id, with which no
/// package installs and no other account exists.
pub fn check_rootless(kind: Container) -> Result<()> {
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

/// Runs the guest in an image that holds nothing else, which tries the storage and the runtime.
pub async fn try_out(engine: &Engine, state: &StateDir) -> Result<()> {
    let archive = guest_archive(state)?;
    let image = format!("localhost/sandboxer-doctor:{:016x}", crate::model::random()?);
    let imported = engine.tool.subprocess(["import", "-", &image]).stdin(archive).run().await;
    imported.map_err(|error| explain(engine.kind, "import", error))?;
    let flags = [
        "run",
        "--rm",
        "--pull=never",
        "--network=none",
        "--cap-drop=ALL",
        "--security-opt=no-new-privileges",
    ];
    let ran = engine.run(flags.into_iter().chain([&image, CONTAINER_GUEST, "check"])).await;
    ran.and(engine.remove(["rmi", &image]).await)
}
