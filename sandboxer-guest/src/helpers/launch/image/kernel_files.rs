//! `/proc` and `/sys`, less what tells of the host or acts on it.

use std::ffi::{CStr, OsStr};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags as Flag, MountFlags};

use super::root::make_folder;
use crate::error::{Context, Fault};
use crate::helpers::launch::host_paths::{self, Tree};
use crate::helpers::launch::rootfs::{self, PLAIN};
use crate::plan::launch::{Access, ShownCgroup, Texts};
use crate::sys::{self, MountAttributes};

/// What Docker hides; and the kernel's options, in which a machine's provisioning passes passwords.
const MASKED: [&str; 14] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/bootconfig",
    "/proc/cmdline",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];

const READ_ONLY: [&str; 5] =
    ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

const PROCESSORS: &str = "/sys/devices/system/cpu";
const CGROUPS: &str = "/sys/fs/cgroup";
const INERT: Flag =
    Flag::MOUNT_ATTR_NOSUID.union(Flag::MOUNT_ATTR_NODEV).union(Flag::MOUNT_ATTR_NOEXEC);

/// The two filesystems, not yet attached.
pub struct Mounts {
    proc: Tree,
    sys: Option<Tree>,
    /// The mounts below a `/sys` that is the host's.
    host_mounts: Vec<Vec<u8>>,
    cgroups: Vec<Cgroup>,
}

struct Cgroup {
    /// Below [`CGROUPS`].
    place: String,
    tree: Tree,
    /// See [`ShownCgroup::files`].
    files: Option<Texts>,
}

impl Mounts {
    /// The kernel allows a new one of either only while one that hides nothing is in the namespace.
    pub fn new(share_network: bool, shown: &[ShownCgroup]) -> Result<Self, Fault> {
        let cgroups = open_cgroups(shown);
        let proc = fresh(c"proc", &[], INERT).context(|| "cannot mount /proc")?;
        // It also takes a network of one's own. Without that, the host's is shown, if it has one.
        let own = (!share_network).then(|| fresh(c"sysfs", &[], INERT | Flag::MOUNT_ATTR_RDONLY));
        Ok(match own.and_then(Result::ok) {
            Some(sys) => Self { proc, sys: Some(sys), host_mounts: Vec::new(), cgroups },
            None => Self {
                proc,
                sys: host_paths::open("/sys".as_ref(), Access::Read, None).ok(),
                host_mounts: crate::tree::mounts_in("/sys".as_ref()),
                cgroups,
            },
        })
    }

    pub fn attach(self) -> Result<(), Fault> {
        for (path, tree) in [("/sys", self.sys), ("/proc", Some(self.proc))] {
            let Some(tree) = tree else { continue };
            let attached = make_folder(path).and_then(|()| Ok(tree.attach(path.as_ref())?));
            attached.context(|| format!("cannot mount {path}"))?;
        }
        for path in READ_ONLY.iter().filter(|path| Path::new(path).exists()) {
            let tree = Tree::clone_of(path.as_ref())?;
            let flags = INERT | Flag::MOUNT_ATTR_RDONLY;
            let attributes = MountAttributes { flags, recursive: true, id_map: None };
            sys::set_mount_attributes(tree.fd.as_fd(), attributes)
                .and_then(|()| Ok(tree.attach(path.as_ref())?))
                .context(|| format!("cannot make {path} read-only"))?;
        }
        let host_mounts =
            self.host_mounts.iter().map(|path| Path::new("/sys").join(OsStr::from_bytes(path)));
        let fixed = MASKED.iter().map(PathBuf::from);
        for path in fixed.chain(thermal_counters(PROCESSORS.as_ref())).chain(host_mounts) {
            mask(&path)?;
        }
        show_cgroups(self.cgroups).context(|| "cannot mount the cgroups")
    }
}

/// How often each processor was too hot, which tells of the host's other work. Docker hides these too.
fn thermal_counters(processors: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = processors.read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path().join("thermal_throttle")).filter(|path| path.exists())
}

/// Programs get by without those that cannot be had.
fn open_cgroups(shown: &[ShownCgroup]) -> Vec<Cgroup> {
    let flags = INERT | Flag::MOUNT_ATTR_RDONLY;
    let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    // In version 1, a mount must name all the controllers that share a hierarchy.
    let hierarchies = membership.lines().filter_map(|line| line.split(':').nth(1));
    let hierarchies: Vec<Vec<_>> = hierarchies.map(|names| names.split(',').collect()).collect();
    let mut cgroups = Vec::new();
    for ShownCgroup { controller, files } in shown {
        let at = |place: &str, tree| Cgroup { place: place.into(), tree, files: files.clone() };
        match hierarchies.iter().find(|names| names.contains(&controller.as_str())) {
            Some(names) => {
                cgroups.extend(fresh(c"cgroup", names, flags).map(|tree| at(controller, tree)))
            }
            None => return Vec::from_iter(fresh(c"cgroup2", &[], flags).map(|tree| at("", tree))),
        }
    }
    cgroups
}

fn show_cgroups(cgroups: Vec<Cgroup>) -> std::io::Result<()> {
    if cgroups.is_empty() || !Path::new(CGROUPS).is_dir() {
        return Ok(());
    }
    let is_version_1 = cgroups.iter().any(|cgroup| !cgroup.place.is_empty());
    if is_version_1 {
        rootfs::mount(c"tmpfs", CGROUPS, PLAIN, c"mode=555,size=4k,nr_inodes=16")?;
    }
    for Cgroup { place, tree, files } in cgroups {
        let target = Path::new(CGROUPS).join(place);
        tree.attach(target.as_os_str())?;
        files.map_or(Ok(()), |files| rootfs::mount_texts(&target, &files))?;
    }
    if is_version_1 {
        rustix::mount::mount_remount(CGROUPS, PLAIN | MountFlags::BIND | MountFlags::RDONLY, c"")?;
    }
    Ok(())
}

fn fresh(kind: &CStr, options: &[&str], flags: Flag) -> rustix::io::Result<Tree> {
    let config = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    rustix::mount::fsconfig_set_string(&config, c"source", kind)?;
    options.iter().try_for_each(|option| rustix::mount::fsconfig_set_flag(&config, *option))?;
    rustix::mount::fsconfig_create(&config)?;
    let fd = rustix::mount::fsmount(&config, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
    Ok(Tree { fd, is_folder: true })
}

/// Makes a folder or a file look empty, if it is there.
fn mask(path: &Path) -> Result<(), Fault> {
    match path.metadata() {
        Err(_) => Ok(()),
        Ok(found) if found.is_dir() => {
            rootfs::mount(c"tmpfs", path, PLAIN | MountFlags::RDONLY, c"mode=555")
        }
        Ok(_) => rustix::mount::mount_bind("/dev/null", path).map_err(Into::into),
    }
    .context(|| format!("cannot mask {path:?}"))
}

#[test]
fn the_thermal_counters_of_each_processor_are_found() {
    let processors = tempfile::tempdir().unwrap();
    let counters = processors.path().join("cpu12/thermal_throttle");
    std::fs::create_dir_all(&counters).unwrap();
    std::fs::create_dir(processors.path().join("cpufreq")).unwrap();
    assert_eq!(Vec::from_iter(thermal_counters(processors.path())), [counters]);
}
