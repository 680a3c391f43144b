//! The files through which a kept shell gets one command, and gives its output. A shell can open nothing but a path.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{CWD, FileType, Mode, OFlags};
use tokio::net::unix::pipe::Receiver;

use super::output::Output;
use super::pipe::Pipe;
use crate::error::{Context, Fault};
use crate::init::accounts::Account;
use crate::init::workers::Workers;

/// Every account can write in these. The first is in no snapshot, but a command may have filled it.
const FOLDERS: [&str; 2] = ["/dev/shm", "/tmp"];
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

/// Its files are removed when it is dropped.
pub struct Script {
    path: String,
    is_merged: bool,
    /// A named pipe with no writer reads as ended, also before the shell has opened it.
    writers: Vec<Pipe<OwnedFd>>,
}

impl Script {
    /// Gives the script, its stdout, and its stderr unless that `is_merged`.
    pub async fn write(
        text: OsString,
        is_merged: bool,
        owner: Option<Arc<Account>>,
        threads: &Option<Workers>,
    ) -> Result<(Self, Output, Option<Output>), Fault> {
        let write_in =
            |folder| Self::write_in(folder, text.clone(), is_merged, owner.clone(), threads);
        match write_in(FOLDERS[0]).await {
            Err(_) => write_in(FOLDERS[1]).await,
            written => written,
        }
    }

    async fn write_in(
        folder: &'static str,
        text: OsString,
        is_merged: bool,
        owner: Option<Arc<Account>>,
        threads: &Option<Workers>,
    ) -> Result<(Self, Output, Option<Output>), Fault> {
        let action = move || format!("cannot write the command to {folder}");
        let path = format!("{folder}/.run-{:012x}", crate::sys::random().context(action)? >> 16);
        let mut script = Self { path: path.clone(), is_merged, writers: Vec::new() };
        let make = move || make_files(&path, &text, is_merged, owner.as_deref()).context(action);
        let pipes = match threads {
            Some(threads) => threads.run(make).await?,
            None => make()?,
        };
        let mut outputs = Vec::new();
        for (reader, writer) in pipes {
            script.writers.push(Pipe::new(writer, threads.clone()));
            let reader = Receiver::from_owned_fd_unchecked(reader).context(action)?;
            outputs.push(Output::new(Pipe::new(reader, threads.clone())));
        }
        let stdout = outputs.remove(0);
        Ok((script, stdout, outputs.pop()))
    }

    /// What makes a shell run it. With `command`, an error in it is no error of the line.
    pub fn line(&self) -> String {
        let path = &self.path;
        let stderr = if self.is_merged { "&1".into() } else { format!("{path}.2") };
        format!("\\command . {path} </dev/null >{path}.1 2>{stderr}")
    }

    /// Keeps a shell from starting it.
    pub fn withdraw(&self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        for ending in ["", ".1", ".2"] {
            let _ = fs::remove_file(format!("{}{ending}", self.path));
        }
    }
}

/// Gives both ends of each pipe.
fn make_files(
    path: &str,
    text: &OsString,
    is_merged: bool,
    owner: Option<&Account>,
) -> io::Result<Vec<(OwnedFd, OwnedFd)>> {
    let open = |path: &str, flags| {
        rustix::fs::open(
            path,
            flags | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            PRIVATE,
        )
    };
    let mut file = File::from(open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?);
    file.write_all(text.as_encoded_bytes())?;
    owner.inspect(|owner| owner.chown(&file));

    let make_pipe = |number| {
        let path = format!("{path}.{number}");
        rustix::fs::mknodat(CWD, &path, FileType::Fifo, PRIVATE, 0)?;
        let (reader, writer) = (open(&path, OFlags::RDONLY)?, open(&path, OFlags::WRONLY)?);
        // The workload may have put another file in its place.
        if FileType::from_raw_mode(rustix::fs::fstat(&reader)?.st_mode) != FileType::Fifo {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        owner.inspect(|owner| owner.chown(&reader));
        Ok((reader, writer))
    };
    (1..=if is_merged { 1 } else { 2 }).map(make_pipe).collect()
}
