//! A pseudo-terminal, from the sandbox's own `/dev/pts`.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::pty::OpenptFlags;
use rustix::termios::{self, InputModes, OptionalActions, SpecialCodeIndex, Winsize};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::pipe::{Reader, Writer};

use crate::wire::Size;

pub struct Terminal {
    master: OwnedFd,
    /// The guest keeps this open too. Otherwise the master would read as ended whenever the process
    /// closed its own for a moment.
    pub slave: OwnedFd,
}

impl Terminal {
    pub fn open(size: Size) -> io::Result<Self> {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = rustix::pty::openpt(flags)?;
        rustix::pty::unlockpt(&master)?;
        rustix::io::ioctl_fionbio(&master, true)?;
        let slave = match rustix::pty::ioctl_tiocgptpeer(&master, flags) {
            // gVisor lacks that request.
            Err(Errno::NOTTY) => {
                let path = rustix::pty::ptsname(&master, Vec::new())?;
                rustix::fs::open(path, OFlags::from(flags) | OFlags::NOFOLLOW, Mode::empty())
            }
            slave => slave,
        };
        let terminal = Self { slave: slave?, master };
        // Members share a group, which could otherwise write to it.
        let _ = rustix::fs::fchmod(&terminal.slave, Mode::from_raw_mode(0o600));
        // So that backspace takes back a whole character.
        let mut modes = termios::tcgetattr(&terminal.master)?;
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&terminal.master, OptionalActions::Now, &modes)?;
        terminal.resize(size)?;
        Ok(terminal)
    }

    /// The master side, to write input and to read output.
    pub fn ends(&self) -> io::Result<(Writer, Reader)> {
        let input = Sender::from_owned_fd_unchecked(self.master.try_clone()?)?;
        let output = Receiver::from_owned_fd_unchecked(self.master.try_clone()?)?;
        Ok((Writer::new(input, None), Reader::new(output, None)))
    }

    pub fn resize(&self, Size { rows, cols }: Size) -> io::Result<()> {
        let size = Winsize { ws_row: rows, ws_col: cols, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(termios::tcsetwinsize(&self.master, size)?)
    }

    /// The key that ends input, usually Ctrl-D.
    pub fn end_of_file(&self) -> u8 {
        termios::tcgetattr(&self.master)
            .map_or(4, |modes| modes.special_codes[SpecialCodeIndex::VEOF])
    }
}
