//! The listening socket, which is never open to more than it should be, even for a moment.

use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::Mode;
use sandboxer_core::{Error, ErrorCode, Result};
use tokio::net::{UnixListener, UnixStream};

/// The socket's file is removed when this is dropped.
pub struct Socket {
    pub listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    pub async fn bind(path: &Path, group: Option<&str>) -> Result<Self> {
        let group = group.map(find_group).transpose()?;
        let failed = |error: io::Error| {
            let message = format!("cannot listen on {path:?}: {error}");
            match error.kind() {
                io::ErrorKind::AddrInUse => Error::new(ErrorCode::AlreadyExists, message)
                    .with_hint("another service listens there, or a file is in the way"),
                _ => Error::new(Error::from(error).code(), message),
            }
        };
        let is_socket = path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
        let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && UnixStream::connect(path).await.is_err_and(is_refused) {
            fs::remove_file(path).map_err(failed)?;
        }

        // `bind` takes no mode, and a later `chmod` would leave the socket open for a moment.
        let umask = rustix::process::umask(Mode::from_raw_mode(0o177));
        let listener = UnixListener::bind(path);
        rustix::process::umask(umask);
        let socket = Self { listener: listener.map_err(failed)?, path: path.into() };
        if group.is_some() {
            std::os::unix::fs::lchown(path, None, group).map_err(failed)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o660)).map_err(failed)?;
        }
        Ok(socket)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

fn find_group(name: &str) -> Result<u32> {
    let found = name.parse().ok().or_else(|| Some(uzers::get_group_by_name(name)?.gid()));
    found
        .ok_or_else(|| Error::new(ErrorCode::InvalidRequest, format!("there is no group {name:?}")))
}
