//! Paths of the host, as detached mounts that can be attached anywhere later.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Flag, MoveMountFlags, OpenTreeFlags,
};

use super::ids;
use crate::error::{Context, Fault};
use crate::plan::launch::{Access, Content, Layers, Layout};
use crate::sys::{self, MountAttributes};

/// A detached mount.
pub struct Tree {
    pub fd: OwnedFd,
    pub is_folder: bool,
}

/// One tree for each `Content::Host` and `Content::Layers` of `layout`, in order.
pub fn open_all(layout: &Layout) -> Result<Vec<Tree>, Fault> {
    let trees = layout.mounts.iter().filter_map(|mount| match &mount.content {
        Content::Host(source, access) => Some(open(source, *access, layout.host_id)),
        Content::Layers(layers) => Some(layered(layers, layout.host_id)),
        _ => None,
    });
    trees.collect()
}

/// An overlay checks a write against the owner of the lower file, to whom root's workload is a stranger.
fn layered(
    Layers { lower, upper, work, borrowed_at }: &Layers,
    host_id: Option<u32>,
) -> Result<Tree, Fault> {
    if let Some(place) = borrowed_at {
        // Before Linux 6.15, a layer must be attached somewhere.
        open(lower, Access::WriteAsOwner, host_id)?
            .attach(place)
            .context(|| format!("cannot mount {lower:?}"))?;
    }
    overlay(borrowed_at.as_ref().unwrap_or(lower), upper, work)
        .context(|| format!("cannot mount an overlay of {lower:?}"))
}

fn overlay(lower: &OsStr, upper: &OsStr, work: &OsStr) -> rustix::io::Result<Tree> {
    let config = rustix::mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    // By descriptor, since an option is at most 255 bytes long and gives `:` and `,` a meaning.
    let mut folders = Vec::new();
    for (option, path) in [("lowerdir", lower), ("upperdir", upper), ("workdir", work)] {
        let folder = sys::folder_handle(path)?;
        rustix::mount::fsconfig_set_string(&config, option, sys::path_of(&folder))?;
        folders.push(folder);
    }
    // A user namespace may not write the `trusted.*` attributes that an overlay uses by default.
    rustix::mount::fsconfig_set_flag(&config, "userxattr")?;
    rustix::mount::fsconfig_create(&config)?;
    let flags = Flag::MOUNT_ATTR_NOSUID | Flag::MOUNT_ATTR_NODEV;
    let fd = rustix::mount::fsmount(&config, FsMountFlags::FSMOUNT_CLOEXEC, flags)?;
    Ok(Tree { fd, is_folder: true })
}

/// A path of the host, on which no set-id bit and no device works.
pub fn open(source: &OsStr, access: Access, host_id: Option<u32>) -> Result<Tree, Fault> {
    let tree = Tree::clone_of(source)?;
    let mut flags = Flag::MOUNT_ATTR_NOSUID | Flag::MOUNT_ATTR_NODEV;
    flags.set(Flag::MOUNT_ATTR_RDONLY, access == Access::Read);
    let attributes = MountAttributes { flags, recursive: true, id_map: None };
    sys::set_mount_attributes(tree.fd.as_fd(), attributes)
        .context(|| format!("cannot restrict the mount of {source:?}"))?;

    // The kernel id-maps only a mount that has never been attached.
    if let (Access::WriteAsOwner, Some(host_id)) = (access, host_id) {
        let action = || format!("cannot make an id-mapped mount of {source:?}");
        let owner = rustix::fs::fstat(&tree.fd).context(action)?;
        let map = ids::owner_map(owner.st_uid, owner.st_gid, host_id)?;
        let attributes = MountAttributes { flags, recursive: false, id_map: Some(map.as_fd()) };
        sys::set_mount_attributes(tree.fd.as_fd(), attributes).context(action)?;
    }
    Ok(tree)
}

impl Tree {
    /// The mounts at and below `source`, as they are.
    pub fn clone_of(source: &OsStr) -> Result<Self, Fault> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_RECURSIVE;
        let tree = rustix::mount::open_tree(CWD, source, flags).and_then(|fd| {
            let is_folder = FileType::from_raw_mode(rustix::fs::fstat(&fd)?.st_mode).is_dir();
            Ok(Self { fd, is_folder })
        });
        tree.context(|| format!("cannot mount {source:?}"))
    }

    /// Attaches the mount at `target`, which is made if it is missing. Its parent must exist.
    pub fn attach(&self, target: &OsStr) -> rustix::io::Result<()> {
        // A folder can be mounted only on a folder, and anything else only on a file.
        let made = if self.is_folder {
            rustix::fs::mkdir(target, Mode::from_raw_mode(0o755))
        } else {
            rustix::fs::mknodat(CWD, target, FileType::RegularFile, Mode::from_raw_mode(0o444), 0)
        };
        if made != Err(rustix::io::Errno::EXIST) {
            made?;
        }
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        rustix::mount::move_mount(&self.fd, c"", CWD, target, flags)
    }
}

/// Keeps the mounts that this process makes from spreading to the namespace that it came from.
pub fn make_private() -> Result<(), Fault> {
    use rustix::mount::MountPropagationFlags as Propagation;
    rustix::mount::mount_change("/", Propagation::PRIVATE | Propagation::REC)
        .context(|| "cannot make the mount namespace private")
}
