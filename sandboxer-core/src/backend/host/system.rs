//! What an isolated sandbox is shown of the host's system, and who it is on the host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandboxer_guest::launch::{Access, Content, HOSTNAME, Mount, WORKLOAD_ID};

use super::layout::HOME;
use crate::{Error, ErrorCode, Result};

/// The workload's account.
pub const USER: &str = "sandbox";

/// Programs and libraries. On most systems all but the first are links into it.
pub(crate) const SYSTEM_PATHS: [&str; 7] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// The part of `/etc` that programs need and that holds no secret. A `*` ends a prefix.
const ETC: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "crypto-policies",
    "debian_version",
    "fonts",
    "java*",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "protocols",
    "python3*",
    "services",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
];

/// In the range that neither distributions nor systemd hand out, so no file or process has it.
const UNUSED_ID: u32 = 1_900_000_000;
const NOBODY: u32 = 65_534;

/// The mounts that make a system.
pub fn mounts(share_network: bool) -> Vec<Mount> {
    let mut mounts: Vec<_> =
        SYSTEM_PATHS.iter().map(PathBuf::from).chain(etc_paths()).filter_map(mirror).collect();

    let hosts =
        format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n");
    let from_host =
        |path| share_network.then(|| fs::read_to_string(path).ok()).flatten().unwrap_or_default();
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let passwd = format!(
        "root:x:0:0:root:/root:/bin/sh\n\
         {USER}:x:{WORKLOAD_ID}:{WORKLOAD_ID}:{USER}:{HOME}:{shell}\n\
         nobody:x:{NOBODY}:{NOBODY}:nobody:/:/bin/false\n"
    );
    let texts = [
        ("/etc/passwd", passwd),
        ("/etc/group", format!("root:x:0:\n{USER}:x:{WORKLOAD_ID}:\nnogroup:x:{NOBODY}:\n")),
        ("/etc/hostname", format!("{HOSTNAME}\n")),
        ("/etc/hosts", hosts + &from_host("/etc/hosts")),
        ("/etc/resolv.conf", from_host("/etc/resolv.conf")),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
    ];
    mounts.extend(
        texts.map(|(path, text)| Mount { target: path.into(), content: Content::Text(text) }),
    );
    mounts.push(Mount {
        target: "/etc/mtab".into(),
        content: Content::Link("/proc/self/mounts".into()),
    });
    mounts
}

fn etc_paths() -> Vec<PathBuf> {
    let names: Vec<_> =
        fs::read_dir("/etc").into_iter().flatten().flatten().map(|it| it.file_name()).collect();
    let matching = |pattern: &&str| match pattern.strip_suffix('*') {
        Some(prefix) => names
            .iter()
            .filter(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
            .cloned()
            .collect(),
        None => vec![pattern.into()],
    };
    ETC.iter()
        .flat_map(matching)
        .map(|name: std::ffi::OsString| Path::new("/etc").join(name))
        .collect()
}

/// The host's `path` at the same place, if it exists. A link into `/usr` stays a link.
fn mirror(path: PathBuf) -> Option<Mount> {
    let content = match path.symlink_metadata().ok()?.is_symlink().then(|| path.canonicalize()) {
        Some(Ok(real)) if real.starts_with("/usr") => Content::Link(real.into()),
        Some(real) => Content::Host(real.ok()?.into(), Access::Read),
        None => Content::Host(path.clone().into(), Access::Read),
    };
    Some(Mount { target: path.into(), content })
}

/// For a root caller, the user and group id that the workload has on the host.
///
/// A user namespace alone does not do: a workload that is uid 1000 inside and uid 0 outside reads
/// root's private files, and writes to `/proc/sys`.
pub fn unprivileged_id() -> Result<Option<u32>> {
    if !rustix::process::geteuid().is_root() {
        return Ok(None);
    }
    let maps = ["uid_map", "gid_map"].map(|name| fs::read_to_string(format!("/proc/self/{name}")));
    let exists =
        |id: &u32| maps.iter().all(|map| map.as_ref().map_or(true, |map| is_mapped(map, *id)));
    match [UNUSED_ID, NOBODY].into_iter().find(exists) {
        Some(id) => Ok(Some(id)),
        // The machine's true root owns `/proc/sys`. If that is not us, we are root in name only.
        None if fs::metadata("/proc/sys").is_ok_and(|sys| sys.uid() != 0) => Ok(None),
        None => Err(Error::new(
            ErrorCode::BackendUnavailable,
            "the workload would be root on the host: this user namespace has no other id to give it",
        )
        .with_hint("run as an ordinary user, or map a range of ids that includes 65534")),
    }
}

/// Each line of a map is the first id inside, the first outside, and a count.
fn is_mapped(map: &str, id: u32) -> bool {
    map.lines().any(|line| {
        let numbers: Vec<u64> =
            line.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        matches!(numbers[..], [first, _, count] if (first..first + count).contains(&id.into()))
    })
}
