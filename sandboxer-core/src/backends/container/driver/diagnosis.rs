//! Why an engine failed, and what to do about it.

use sandboxer_guest::plan::CONTAINER_GUEST;

use crate::backend::Backend;
use crate::backend::kit::container::LIMITS_FIX;
use crate::backends::container::Container;
use crate::{Error, ErrorCode};

/// Whether a command failed because the container or the image is not there.
pub fn is_missing(error: &Error) -> bool {
    let said = error.message().to_lowercase();
    error.code() == ErrorCode::BackendFailed
        && ["no such container", "no such image", "image not known"]
            .iter()
            .any(|words| said.contains(words))
}

/// Whether a removal lost a race: on Docker with another removal, and on Podman with the container's own exit.
pub fn lost_a_race(error: &Error) -> bool {
    ["already in progress", "container state improper"]
        .iter()
        .any(|words| error.message().contains(words))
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
