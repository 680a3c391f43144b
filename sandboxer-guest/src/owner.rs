//! Remembering who owns a file, where all files really belong to one user.
//!
//! A file or a folder has its owner in an extended attribute, as `UID:GID`. Linux lets no link, pipe or socket
//! have such an attribute, nor anything in a tmpfs before 6.6. There the owner is the time of last access: the
//! user in its seconds, counted from [`EPOCH`], and the group in its nanoseconds. That stays with the inode through
//! a rename, a hard link and an overlay's copy-up, and under `relatime` no read moves a time that lies ahead.
//!
//! What has neither belongs to root.

use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Stat, Timespec, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};

/// The name of the attribute.
pub const ATTRIBUTE: &str = "user.sandboxer.owner";
/// The largest id that can be remembered.
pub const MAX_ID: u32 = 999_999_999;
/// In the year 2242. ext4 and XFS can count to 2446.
const EPOCH: i64 = 1 << 33;

/// A user and a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// Root's user and group.
    pub const ROOT: Self = Self { uid: 0, gid: 0 };

    /// The owner that is remembered for a file. `get` reads its [`ATTRIBUTE`] into a buffer.
    pub fn read(stat: &Stat, get: impl FnOnce(&mut [u8]) -> Result<usize>) -> Option<Self> {
        let mut text = [0; 20];
        match can_have_attribute(stat).then(|| get(&mut text)) {
            None | Some(Err(Errno::NOTSUP)) => Self::in_time(stat),
            Some(length) => {
                let (uid, gid) = str::from_utf8(&text[..length.ok()?]).ok()?.split_once(':')?;
                Some(Self { uid: uid.parse().ok()?, gid: gid.parse().ok()? })
            }
        }
    }

    /// The owner that a file's time of last access stands for.
    pub fn in_time(stat: &Stat) -> Option<Self> {
        let uid = u32::try_from(stat.st_atime.checked_sub(EPOCH)?).ok()?;
        (uid <= MAX_ID).then_some(Self { uid, gid: stat.st_atime_nsec as u32 })
    }

    /// Remembers this owner for the file at `path`. `flags` say whether a link there is followed. It is
    /// `ENOTSUP` on a filesystem that cannot hold it.
    pub fn write(self, path: &Path, flags: AtFlags) -> Result<()> {
        if self.uid.max(self.gid) > MAX_ID {
            return Err(Errno::INVAL);
        }
        if can_have_attribute(&rustix::fs::statat(CWD, path, flags)?) {
            let text = format!("{}:{}", self.uid, self.gid);
            match rustix::fs::setxattr(path, ATTRIBUTE, text.as_bytes(), XattrFlags::empty()) {
                Err(Errno::NOTSUP) => {}
                written => return written,
            }
        }
        let times = Timestamps {
            last_access: Timespec { tv_sec: EPOCH + i64::from(self.uid), tv_nsec: self.gid.into() },
            last_modification: Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_OMIT },
        };
        rustix::fs::utimensat(CWD, path, &times, flags)?;
        // A filesystem rounds a time to what it can hold, and says nothing.
        let is_kept = Self::in_time(&rustix::fs::statat(CWD, path, flags)?) == Some(self);
        if is_kept { Ok(()) } else { Err(Errno::NOTSUP) }
    }
}

fn can_have_attribute(stat: &Stat) -> bool {
    matches!(FileType::from_raw_mode(stat.st_mode), FileType::RegularFile | FileType::Directory)
}

#[test]
fn an_owner_outlasts_reads_and_renames() {
    let folder = tempfile::tempdir().unwrap();
    let [file, link, moved] = ["file", "link", "moved"].map(|name| folder.path().join(name));
    std::fs::write(&file, "").unwrap();
    std::os::unix::fs::symlink("file", &link).unwrap();
    let read = |path: &Path| {
        Owner::read(&rustix::fs::lstat(path).unwrap(), |to| {
            rustix::fs::lgetxattr(path, ATTRIBUTE, to)
        })
    };
    assert_eq!((read(&file), read(&link)), (None, None));

    let owners = [Owner { uid: 5, gid: 0 }, Owner { uid: MAX_ID, gid: MAX_ID }];
    owners[0].write(&file, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    owners[1].write(&link, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    std::fs::read(&link).unwrap();
    std::fs::rename(&link, &moved).unwrap();
    assert_eq!([read(&file), read(&moved)], owners.map(Some));
}
