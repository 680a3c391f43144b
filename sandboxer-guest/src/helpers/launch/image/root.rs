//! Mounting an image's layers, and entering them.

use std::ffi::CString;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use rustix::mount::MountFlags;

use super::OUTER_ROOT;
use crate::error::{Context, Fault};
use crate::helpers::launch::host_paths::{self, Tree};
use crate::helpers::launch::overlay::{Folders, Fsync};
use crate::helpers::launch::rootfs::{self, Devices, PLAIN, STAGE};
use crate::plan::launch::{Access, ImageRoot, Volume, VolumeSource};

/// The group of terminals, in every distribution.
const TTY_GROUP: u32 = 5;

/// All that is needed of the state directory and the host's `/dev`.
pub struct Sources {
    root: Folders,
    fsync: Fsync,
    rest: Mounted,
}

/// The root is at [`STAGE`], and these are still to be placed in it.
pub struct Mounted {
    program: Tree,
    anchor: Tree,
    devices: Devices,
    shm: Option<Tree>,
    /// One for each volume that has a path.
    volumes: Vec<Tree>,
}

impl Sources {
    pub fn open(plan: &ImageRoot) -> Result<Self, Fault> {
        let root = Folders::open(&plan.root)?;
        let shm = plan.shm.as_deref().map(|path| host_paths::open(path, Access::Write, None));
        let volumes = plan.volumes.iter().filter_map(|volume| {
            let VolumeSource::Path(path) = &volume.source else { return None };
            let access = if volume.is_writable { Access::Write } else { Access::Read };
            Some(host_paths::open(path.as_ref(), access, None))
        });
        let rest = Mounted {
            volumes: volumes.collect::<Result<_, _>>()?,
            program: host_paths::open(&plan.guest, Access::Read, None)?,
            anchor: host_paths::open(&plan.anchor, Access::Read, None)?,
            devices: Devices::open()?,
            shm: shm.transpose()?,
        };
        let fsync = if plan.is_bare { Fsync::Ignored } else { Fsync::Honoured };
        Ok(Self { root, fsync, rest })
    }

    pub fn mount(self) -> Result<Mounted, Fault> {
        self.root.mount(self.fsync)?;
        Ok(self.rest)
    }
}

impl Mounted {
    /// Leaves the host's tree behind, and fills `/dev`. Gives the guest's program, which has no place inside.
    pub fn enter(self, plan: &ImageRoot, shm_size: Option<u64>) -> Result<OwnedFd, Fault> {
        rustix::process::chdir(STAGE).context(|| "cannot enter the new root")?;
        rootfs::leave_the_host()?;

        let action = || "cannot set up /dev";
        make_folder("/dev").context(action)?;
        rootfs::mount(c"tmpfs", "/dev", PLAIN, c"mode=755,size=4m,nr_inodes=4k").context(action)?;
        let has_groups = plan.mapping.ids.counts().1 > TTY_GROUP;
        self.devices.place(shm_size, has_groups.then_some(OUTER_ROOT + TTY_GROUP))?;
        if let Some(folder) = self.shm {
            folder.attach("/dev/shm".as_ref()).context(action)?;
        }
        // It only has to be in the mount table, and so may be covered.
        self.anchor.attach("/dev/mqueue".as_ref()).context(action)?;
        // A kernel may have no message queues.
        let _ = rootfs::mount(c"mqueue", "/dev/mqueue", PLAIN | MountFlags::NOEXEC, c"");
        for folder in &plan.folders {
            // The workload may have put a file there, which must not keep its work out of reach.
            let _ = fs::create_dir_all(folder);
        }
        let mut trees = self.volumes.into_iter();
        for volume in &plan.volumes {
            attach(volume, &mut trees).context(|| format!("cannot mount {:?}", volume.target))?;
        }
        for (path, text) in &plan.texts {
            // The workload may have put a folder there, which must not keep its work out of reach.
            let _ = show_text(path, text);
        }
        Ok(self.program.fd)
    }
}

fn attach(volume: &Volume, trees: &mut impl Iterator<Item = Tree>) -> io::Result<()> {
    let Volume { source, target, .. } = volume;
    let devices = fs::metadata("/dev")?.dev();
    match source {
        VolumeSource::Path(_) => {
            Path::new(target).parent().map_or(Ok(()), fs::create_dir_all)?;
            trees.next().ok_or(io::ErrorKind::NotFound)?.attach(target.as_ref())?;
        }
        VolumeSource::Tmpfs { size, mode } => {
            let options = CString::new(format!("size={size},mode={mode:o}"))?;
            rootfs::mount(c"tmpfs", target, PLAIN, &options)?;
        }
    }
    // The masks in `/proc` and each command's stdin are `/dev/null`, which in a volume could be a link to
    // anything. The target's name does not tell, since the image's links lead anywhere.
    if fs::metadata("/dev")?.dev() != devices {
        return Err(io::Error::other("a volume cannot cover /dev"));
    }
    Ok(())
}

/// Makes a mount point, in place of a file or a link that the image has there.
pub fn make_folder(path: &str) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => Ok(()),
        Ok(_) => fs::remove_file(path).and_then(|()| fs::create_dir(path)),
        Err(_) => fs::create_dir(path),
    }
}

/// Mounts a file with `text` at `path`, so that no snapshot holds it.
fn show_text(path: &str, text: &str) -> io::Result<()> {
    const SCRATCH: &str = "/dev/text";
    let target = Path::new(path);
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    if target.is_symlink() {
        fs::remove_file(target)?;
    }
    fs::write(SCRATCH, text)?;
    let tree = Tree::clone_of(SCRATCH.as_ref()).map_err(io::Error::other);
    let attached = tree.and_then(|tree| Ok(tree.attach(path.as_ref())?));
    fs::remove_file(SCRATCH)?;
    attached
}
