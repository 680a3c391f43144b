//! Every child of the guest: the commands that it starts, and the orphans that come to it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use rustix::process::{Pid, WaitOptions};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::oneshot;

use crate::init::watchdog::Watchdog;
use crate::sys::{self, Program, SpawnError};
use crate::wire::Exit;

pub struct Reaper {
    watchdog: Arc<Watchdog>,
    waiting: RefCell<HashMap<Pid, oneshot::Sender<Exit>>>,
}

impl Reaper {
    pub fn start(watchdog: Arc<Watchdog>) -> io::Result<Rc<Self>> {
        let signals = Receiver::from_owned_fd_unchecked(sys::signal_fd(libc::SIGCHLD)?)?;
        let reaper = Rc::new(Self { watchdog, waiting: RefCell::default() });
        tokio::task::spawn_local(Rc::clone(&reaper).reap(signals));
        Ok(reaper)
    }

    /// Starts `program`. Reaping happens on this same thread, so its exit cannot be missed.
    pub fn spawn(&self, program: &Program) -> Result<(Pid, oneshot::Receiver<Exit>), SpawnError> {
        let pid = self.watchdog.watch_start(|starting| sys::spawn(program, starting))?;
        self.watchdog.note_command(pid, true);
        let (sender, exit) = oneshot::channel();
        self.waiting.borrow_mut().insert(pid, sender);
        Ok((pid, exit))
    }

    async fn reap(self: Rc<Self>, mut signals: Receiver) {
        while signals.read(&mut [0; 4 * size_of::<libc::signalfd_siginfo>()]).await.is_ok() {
            // The kernel merges pending signals, so one `SIGCHLD` may stand for many exits.
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                self.watchdog.stall_if_ending();
                let exit = match (status.exit_status(), status.terminating_signal()) {
                    (Some(code), _) => Exit::Code(code as u8),
                    (_, Some(signal)) => Exit::Signal(signal as u8),
                    // A child that asked to be traced has stopped. It is not over yet.
                    (None, None) => continue,
                };
                self.watchdog.note_command(pid, false);
                if let Some(waiter) = self.waiting.borrow_mut().remove(&pid) {
                    let _ = waiter.send(exit);
                }
            }
        }
    }
}
