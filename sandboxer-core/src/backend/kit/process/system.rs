//! What an isolated sandbox is shown of the host's system, and who it is on the host.

use std::fs;
use std::path::{Path, PathBuf};

use sandboxer_guest::plan::gateway;
use sandboxer_guest::plan::launch::{Access, Content, HOSTNAME, Mount, WORKLOAD_ID};

use super::own_paths::HOME;
use crate::host::{NOBODY, SYSTEM_PATHS};
use crate::state::Service;

/// The workload's account.
pub const USER: &str = "sandbox";

/// The part of `/etc` that programs need and that holds no secret. A `*` ends a prefix.
const ETC: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "chromium.d",
    "crypto-policies",
    "debian_version",
    "fonts",
    "groff",
    "java*",
    "ld.so.cache",
    "localtime",
    "manpath.config",
    "maven/logging",
    "maven/m2.conf",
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

/// What programs read to learn of the processors and of huge pages; and where NixOS has all its programs.
const OTHERS: [&str; 5] = [
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/kernel/mm/transparent_hugepage",
    "/nix/store",
    "/run/current-system",
];
pub const NIXOS_PROGRAMS: &str = "/run/current-system/sw/bin";

/// The mounts that make a system.
pub fn mounts(share_network: bool) -> Vec<Mount> {
    let mut mounts: Vec<_> = SYSTEM_PATHS
        .iter()
        .chain(&OTHERS)
        .map(PathBuf::from)
        .chain(etc_paths())
        .filter_map(mirror)
        .collect();

    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let passwd = format!(
        "root:x:0:0:root:/root:/bin/sh\n\
         {USER}:x:{WORKLOAD_ID}:{WORKLOAD_ID}:{USER}:{HOME}:{shell}\n\
         nobody:x:{NOBODY}:{NOBODY}:nobody:/:/bin/false\n"
    );
    let texts = [
        ("/etc/passwd", passwd),
        ("/etc/group", format!("root:x:0:\n{USER}:x:{WORKLOAD_ID}:\nnogroup:x:{NOBODY}:\n")),
        ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
    ];
    mounts.extend(
        texts
            .into_iter()
            .chain(name_files(share_network, None))
            .map(|(path, text)| Mount { target: path.into(), content: Content::Text(text) }),
    );
    mounts.push(Mount {
        target: "/etc/mtab".into(),
        content: Content::Link("/proc/self/mounts".into()),
    });
    mounts
}

/// The files by which a sandbox knows its own name, and looks up others.
pub fn name_files(share_network: bool, service: Option<&Service>) -> [(&'static str, String); 3] {
    let hostname = service.map_or(HOSTNAME, |service| &service.hostname);
    // A service's own name leads to the address at which its peers reach it.
    let own = if service.is_none() { format!(" {HOSTNAME}") } else { String::new() };
    let mut hosts = format!("127.0.0.1 localhost{own}\n::1 localhost ip6-localhost ip6-loopback\n");
    let known = service.iter().flat_map(|service| &service.hosts);
    hosts.extend(known.map(|(name, address)| format!("{address} {name}\n")));
    let from_host =
        |path| share_network.then(|| fs::read_to_string(path).ok()).flatten().unwrap_or_default();
    // Also with no network, which `set_network` may change. With no route, a query fails at once.
    let resolver =
        if share_network { from_host("/etc/resolv.conf") } else { gateway::RESOLV_CONF.into() };
    [
        ("/etc/hostname", format!("{hostname}\n")),
        ("/etc/hosts", hosts + &from_host("/etc/hosts")),
        ("/etc/resolv.conf", resolver),
    ]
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
