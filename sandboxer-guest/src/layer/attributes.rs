//! Extended attributes: those that a layer keeps, and the marks of an overlay.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fsetxattr};
use rustix::io::{Errno, Result};

use crate::owner::ATTRIBUTE;

/// In front of an attribute's name, in a tar's pax header.
pub const PAX_PREFIX: &str = "SCHILY.xattr.";
const OPAQUE: &str = "user.overlay.opaque";
/// The kernel's limit on a value, and on a list of names.
const MAX_SIZE: usize = 64 << 10;

/// Names and values.
pub type Attributes = Vec<(OsString, Vec<u8>)>;

/// Whether a layer may have this attribute. An overlay would obey those of its own, and the rest
/// belong to the host's security modules or to its real root. A tar has the owner in its header.
pub fn is_kept(name: &[u8]) -> bool {
    name.starts_with(b"user.")
        && !name.starts_with(b"user.overlay.")
        && name != ATTRIBUTE.as_bytes()
        || name.starts_with(b"system.posix_acl_")
        || name == b"security.capability"
}

/// The attributes that are kept.
pub fn read(file: impl AsFd) -> Result<Attributes> {
    read_those(file, is_kept)
}

/// The same, with any owner that is remembered.
pub fn read_with_owner(file: impl AsFd) -> Result<Attributes> {
    read_those(file, |name| is_kept(name) || name == ATTRIBUTE.as_bytes())
}

fn read_those(file: impl AsFd, is_wanted: fn(&[u8]) -> bool) -> Result<Attributes> {
    // Most files have none, and so need no large buffer.
    if matches!(flistxattr(&file, &mut [0; 1]), Ok(0) | Err(Errno::NOTSUP)) {
        return Ok(Vec::new());
    }
    let mut buffer = vec![0; MAX_SIZE];
    let length = flistxattr(&file, &mut buffer[..])?;
    let names = buffer[..length].split(|byte| *byte == 0).filter(|name| is_wanted(name));
    let names: Vec<_> = names.map(|name| OsString::from_vec(name.into())).collect();
    let mut attributes = Vec::new();
    for name in names {
        let length = fgetxattr(&file, &name, &mut buffer[..])?;
        attributes.push((name, buffer[..length].into()));
    }
    Ok(attributes)
}

/// Call it after any change of owner or contents, which takes a file's capabilities away.
pub fn write(file: impl AsFd, attributes: &Attributes) -> Result<()> {
    let set =
        |(name, value): &(OsString, Vec<u8>)| fsetxattr(&file, name, value, XattrFlags::empty());
    attributes.iter().map(set).fold(Ok(()), Result::and)
}

/// Writes those that the filesystem takes, and says whether that was all. It fails where a later try might not.
pub fn write_if_supported(file: impl AsFd, attributes: &Attributes) -> Result<bool> {
    let mut is_whole = true;
    for (name, value) in attributes {
        match fsetxattr(&file, name, value, XattrFlags::empty()) {
            Ok(()) => {}
            // ext4 says the same of attributes that do not fit in one block.
            Err(Errno::NOSPC) if is_nearly_full(&file)? => return Err(Errno::NOSPC),
            Err(error @ (Errno::DQUOT | Errno::NOMEM | Errno::IO)) => return Err(error),
            Err(_) => is_whole = false,
        }
    }
    Ok(is_whole)
}

/// Whether the largest attribute may lack room. A tmpfs takes an inode for each KiB of one.
fn is_nearly_full(file: impl AsFd) -> Result<bool> {
    let disk = rustix::fs::fstatvfs(file)?;
    let needed = 2 * MAX_SIZE as u64;
    let lacks_inodes = disk.f_files > 0 && disk.f_ffree < needed / 1024;
    Ok(lacks_inodes || disk.f_bavail.saturating_mul(disk.f_frsize) < needed)
}

/// Whether a folder hides those of the layers below.
pub fn is_opaque(folder: impl AsFd) -> bool {
    let mut value = [0];
    fgetxattr(folder, OPAQUE, &mut value) == Ok(1) && value == *b"y"
}

pub fn mark_opaque(folder: impl AsFd) -> Result<()> {
    fsetxattr(folder, OPAQUE, b"y", XattrFlags::empty())
}
