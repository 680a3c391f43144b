//! Why a guest did not start, and what to do about it.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::StatVfsMountFlags;

use crate::{Error, ErrorCode};

/// What is known to keep sandboxes from starting.
#[derive(Default)]
struct Facts {
    namespaces_capped_at_zero: bool,
    unprivileged_clone_off: bool,
    apparmor_restricts: bool,
    /// The folder of the program that makes the namespaces.
    guests: PathBuf,
    under_seccomp: bool,
    state_is_noexec: bool,
}

impl Facts {
    fn gather(program: &Path) -> Self {
        let is = |name: &str, value: &str| {
            fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|it| it.trim() == value)
        };
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        Self {
            namespaces_capped_at_zero: is("user/max_user_namespaces", "0"),
            unprivileged_clone_off: is("kernel/unprivileged_userns_clone", "0"),
            apparmor_restricts: is("kernel/apparmor_restrict_unprivileged_userns", "1"),
            guests: program.parent().and_then(|it| it.canonicalize().ok()).unwrap_or_default(),
            under_seccomp: status.lines().any(|line| line == "Seccomp:\t2"),
            state_is_noexec: rustix::fs::statvfs(program)
                .is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::NOEXEC)),
        }
    }
}

pub fn explain(name: &str, program: &Path, error: Error) -> Error {
    explain_with(name, &Facts::gather(program), error)
}

/// A command that lets the programs in `guests`, and what they start, make user namespaces.
fn apparmor_fix(guests: &Path) -> String {
    let profile =
        format!("profile sandboxer \"{}/*\" flags=(unconfined) {{ userns, }}", guests.display());
    format!(
        "printf '%s\\n' 'abi <abi/4.0>,' {} | sudo tee /etc/apparmor.d/sandboxer && sudo apparmor_parser --replace /etc/apparmor.d/sandboxer",
        crate::backend::kit::remote::quote([profile])
    )
}

/// Adds the cause and the fix to an error that holds what the launcher or bubblewrap printed.
fn explain_with(name: &str, facts: &Facts, error: Error) -> Error {
    let said = error.message().to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| said.contains(word));
    let unavailable = |cause: &str, hint: &str| {
        Error::new(ErrorCode::BackendUnavailable, format!("the {name} backend {cause} ({error})"))
            .with_hint(hint)
    };
    let about_namespaces =
        says(&["namespace", "uid map", "id map", "rtm_newaddr", "loopback", "host name"]);
    let no_namespace = |why: &str, hint: &str| {
        unavailable(&format!("cannot create a user namespace: {why}"), hint)
    };

    if facts.state_is_noexec {
        unavailable(
            "cannot run its guest: the state directory is on a filesystem mounted noexec",
            "set SANDBOXER_STATE_DIR to a folder on another filesystem",
        )
    } else if error.code() != ErrorCode::BackendFailed {
        error
    } else if says(&["function not implemented"]) {
        unavailable(
            "needs a newer kernel",
            "namespace needs Linux 5.12; bwrap and local need 5.3, or 5.12 for bwrap as root",
        )
    } else if says(&["overlay"]) {
        error.reword(ErrorCode::Unsupported, |said| format!("the {name} backend cannot layer a folder: {said}")).with_hint(
            "that takes a state directory that is not itself on an overlay or on NFS, Linux 5.19 for root's mounts, \
             and bubblewrap 0.11 if an ordinary user runs that; or use workspace.mode = \"copy\"",
        )
    } else if says(&["id-mapped"]) {
        error
            .reword(ErrorCode::Unsupported, |said| {
                format!("root cannot bind or layer this folder: {said}")
            })
            .with_hint(
                "that takes CAP_SYS_ADMIN and a filesystem with id-mapped mounts; \
             run as the folder's owner, or use workspace.mode = \"copy\"",
            )
    } else if says(&["mount /proc", "mount proc"]) {
        unavailable(
            "cannot mount /proc: parts of the host's are hidden, as they are in a container",
            "start the container with `--security-opt systempaths=unconfined` (Podman: `unmask=ALL`)",
        )
    } else if !(about_namespaces || (facts.apparmor_restricts && says(&["cannot mount a root"]))) {
        let code = if says(&["no space left", "quota exceeded"]) {
            ErrorCode::NoSpace
        } else if says(&["too many open files", "temporarily unavailable", "allocate memory"])
            // In musl's words.
            || says(&["no file descriptors", "out of memory"])
        {
            ErrorCode::ResourceExhausted
        } else {
            ErrorCode::BackendFailed
        };
        error.reword(code, |said| format!("the {name} backend cannot start the sandbox: {said}"))
    } else if facts.namespaces_capped_at_zero {
        no_namespace(
            "they are switched off on this host",
            "as root: sysctl user.max_user_namespaces=15000",
        )
    } else if says(&["no space left", "enospc"]) {
        let message =
            |said: &str| format!("this user has as many namespaces as the host allows ({said})");
        error
            .reword(ErrorCode::ResourceExhausted, message)
            .with_hint("destroy some sandboxes, or raise the limits under /proc/sys/user")
    } else if facts.unprivileged_clone_off {
        no_namespace(
            "only root may on this host",
            "as root: sysctl kernel.unprivileged_userns_clone=1",
        )
    } else if facts.apparmor_restricts {
        no_namespace("AppArmor restricts them on this host", &apparmor_fix(&facts.guests))
    } else if facts.under_seccomp {
        no_namespace(
            "a seccomp filter forbids it, as a container's does",
            "start the container with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`",
        )
    } else {
        no_namespace(
            "the host refuses",
            "a chroot, a security module or a kernel without CONFIG_USER_NS does this",
        )
    }
}

/// These hosts cannot be staged by a test, so their facts and words are given.
#[test]
fn each_known_cause_has_its_own_fix() {
    let none = Facts::default;
    let apparmor = || Facts { apparmor_restricts: true, ..none() };
    for (facts, said, fix) in [
        (
            apparmor(),
            "cannot map ids in the user namespace: operation not permitted",
            "apparmor_parser",
        ),
        (apparmor(), "bwrap: setting up uid map: Permission denied", "apparmor_parser"),
        (
            apparmor(),
            "bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted",
            "apparmor_parser",
        ),
        (
            Facts { unprivileged_clone_off: true, ..none() },
            "cannot create a user namespace: x",
            "userns_clone=1",
        ),
        (
            Facts { under_seccomp: true, ..none() },
            "cannot create a user namespace: x",
            "seccomp=unconfined",
        ),
        (none(), "cannot mount \"/usr\": function not implemented", "Linux 5.12"),
    ] {
        let error = explain_with("bwrap", &facts, Error::new(ErrorCode::BackendFailed, said));
        assert_eq!(error.code(), ErrorCode::BackendUnavailable);
        assert!(error.hint().unwrap().contains(fix), "{said}: {error:?}");
    }
    let unrelated =
        Error::new(ErrorCode::BackendFailed, "cannot mount \"/opt/x\": permission denied");
    assert_eq!(explain_with("namespace", &apparmor(), unrelated).code(), ErrorCode::BackendFailed);
}
