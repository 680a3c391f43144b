//! The folders of the host in which a sandbox's writable files lie.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::launch::ANCHOR;

use crate::backend::SandboxContext;
use crate::backend::kit::launcher;
use crate::image::{Root, Store};
use crate::profile::WorkspaceMode;
use crate::state::{Lock, remove_tree};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result};

/// Locked, shared, by whoever reads the files of a sandbox that has ended.
const READERS: &str = "readers";
const SHM: &str = "shm";
const MOUNTS: &str = "mounts";
const OVERLAY_WORK: &str = "overlay-work";

/// Temporary files go to disk too: in a tmpfs they would take the host's memory.
pub struct Storage {
    /// Of a layered workspace, this is the upper layer.
    pub workspace: PathBuf,
    /// Whether `workspace` is the caller's own folder, which is never made or removed.
    pub is_bound: bool,
    pub home: PathBuf,
    pub tmp: PathBuf,
    pub var_tmp: PathBuf,
    /// For `/dev/shm` under a limit on memory, unless it has a size. In a tmpfs its files could take
    /// all of that, and no death but the guest's would give any back.
    pub shm: Option<PathBuf>,
    dir: PathBuf,
}

impl Storage {
    pub fn of(context: &SandboxContext) -> Self {
        let bound =
            context.source().filter(|_| context.profile().workspace.mode == WorkspaceMode::Bind);
        let dir = context.dir();
        let limits = &context.profile().limits;
        Self {
            workspace: bound.map_or_else(|| dir.join("workspace"), Into::into),
            is_bound: bound.is_some(),
            home: dir.join("home"),
            tmp: dir.join("tmp"),
            var_tmp: dir.join("var-tmp"),
            shm: (limits.memory.is_some() && limits.shm.is_none()).then(|| dir.join(SHM)),
            dir: dir.into(),
        }
    }

    fn folders(&self) -> impl Iterator<Item = (&PathBuf, u32)> {
        let workspace = (!self.is_bound).then_some((&self.workspace, 0o755));
        let shared = [&self.tmp, &self.var_tmp].into_iter().chain(&self.shm);
        workspace.into_iter().chain([(&self.home, 0o700)]).chain(shared.map(|path| (path, 0o1777)))
    }

    pub fn create(&self, owner: Option<u32>) -> Result<()> {
        for (path, mode) in self.folders() {
            make_folder(path, mode, owner)?;
        }
        self.create_lock()
    }

    /// Makes what a sandbox needs whose other files are an image's.
    pub fn create_beside_image(&self, (uid, gid): (u32, u32)) -> Result<()> {
        make_folder(&self.dir.join(ANCHOR), 0o555, None)?;
        if let Some(shm) = &self.shm {
            make_folder(shm, 0o1777, None)?;
            chown(shm, Some(uid), Some(gid)).context(|| format!("cannot make {shm:?}"))?;
        }
        self.create_lock()
    }

    fn create_lock(&self) -> Result<()> {
        File::create(self.dir.join(READERS))
            .context(|| format!("cannot write in {:?}", self.dir))?;
        Ok(())
    }

    /// A folder for `/dev/shm`, where a tmpfs cannot be given a size.
    pub fn shm_on_disk(&self, owner: Option<u32>) -> Result<PathBuf> {
        let path = self.dir.join(SHM);
        if !path.is_dir() {
            make_folder(&path, 0o1777, owner)?;
        }
        Ok(path)
    }

    /// Whether `/dev/shm` is one of its folders.
    pub fn has_shm(&self) -> bool {
        self.dir.join(SHM).is_dir()
    }

    /// The size of the smallest filesystem that it lies on.
    pub fn disk_size(&self) -> Option<u64> {
        let disks = [&self.workspace, &self.dir].map(rustix::fs::statvfs).into_iter().flatten();
        disks.map(|disk| disk.f_blocks * disk.f_frsize).filter(|size| *size > 0).min()
    }

    /// A new, empty folder for one mount of an overlay to work in.
    pub fn overlay_work(&self, owner: Option<u32>) -> Result<PathBuf> {
        let path = self.dir.join(OVERLAY_WORK).join(format!("{:016x}", crate::model::random()?));
        fs::create_dir_all(&path)
            .and_then(|()| chown(&path, owner, owner))
            .context(|| format!("cannot make {path:?}"))?;
        // The overlay would mount all the same, and later fail to replace a folder.
        let mark = rustix::fs::getxattr(&path, "user.overlay.opaque", &mut [0; 1]);
        if mark == Err(rustix::io::Errno::NOTSUP) {
            let message = "cannot layer a folder: the state directory's filesystem has no extended attributes";
            return Err(Error::new(ErrorCode::Unsupported, message)
                .with_hint("set SANDBOXER_STATE_DIR to a folder on ext4, XFS or Btrfs"));
        }
        Ok(path)
    }

    /// Whether a folder of the host is its home, or that of one of its mounts.
    pub fn is_private(&self, folder: &Path) -> bool {
        folder == self.home || folder.starts_with(self.dir.join(MOUNTS))
    }

    /// A folder that one of its mounts needs. It lasts from start to start.
    pub fn folder_for_mount(&self, name: &str, owner: Option<u32>) -> Result<PathBuf> {
        let path = self.dir.join(MOUNTS).join(name);
        fs::create_dir_all(&path)
            .and_then(|()| chown(&path, owner, owner))
            .context(|| format!("cannot make {path:?}"))?;
        Ok(path)
    }

    /// Keeps the files from being removed, which a reader would take for the workload's doing.
    pub async fn hold(&self) -> Result<Lock> {
        let gone = || Error::new(ErrorCode::NotReady, "the sandbox was destroyed");
        let lock = Lock::wait_for(|| {
            File::open(self.dir.join(READERS)).and_then(Lock::try_shared).map_err(|_| gone())
        })
        .await?;
        if lock.is_unlinked() { Err(gone()) } else { Ok(lock) }
    }

    /// Waits until nobody reads its files.
    pub async fn alone(&self) -> Option<Lock> {
        Lock::on_path(&self.dir.join(READERS)).await.ok()
    }

    pub async fn remove(self) -> Result<()> {
        let alone = self.alone().await;
        blocking(move |_| {
            let _alone = alone;
            remove_tree(&self.dir.join(READERS))?;
            self.folders().try_for_each(|(path, _)| remove_tree(path))?;
            remove_tree(&self.dir.join(SHM))?;
            remove_tree(&self.dir.join(OVERLAY_WORK))?;
            remove_tree(&self.dir.join(MOUNTS))?;
            launcher::tidy(&self.dir)
        })
        .await
    }
}

/// Removes from a sandbox's folder all that the users of an image may own.
pub async fn remove_image_files(store: &Store, dir: &Path) -> Result<()> {
    for root in Root::all(store, dir) {
        root.remove().await?;
    }
    if dir.join(SHM).exists() {
        store.remove(&dir.join(SHM)).await?;
    }
    Ok(())
}

fn make_folder(path: &Path, mode: u32, owner: Option<u32>) -> Result<()> {
    let made = fs::create_dir(path)
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .and_then(|()| owner.map_or(Ok(()), |id| chown(path, Some(id), Some(id))));
    Ok(made.context(|| format!("cannot make {path:?}"))?)
}
