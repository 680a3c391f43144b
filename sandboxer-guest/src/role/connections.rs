//! How connections reach a guest or a shim: on stdio, through a Unix socket, or by a shortcut.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf, pipe};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::spawn_local;

use crate::error::{Context, Fault};
use crate::plan::launch::READY;
use crate::sys;
use crate::wire::{Message, Request, Server, Stream, widen};

/// A callback for each request of a connection. It must not wait.
pub trait Handler: Fn(Result<Request, Fault>, Stream) + Clone + 'static {}

impl<F: Fn(Result<Request, Fault>, Stream) + Clone + 'static> Handler for F {}

pub enum Connection {
    Pipes(pipe::Receiver, pipe::Sender),
    Sockets(OwnedReadHalf, OwnedWriteHalf),
}

impl Connection {
    /// Stdio is two pipes or two sockets, depending on who made it.
    fn from_stdio(stdin: OwnedFd, stdout: OwnedFd) -> io::Result<Self> {
        if rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(&stdin)?.st_mode).is_fifo() {
            let reader = pipe::Receiver::from_owned_fd(stdin)?;
            return Ok(Self::Pipes(reader, pipe::Sender::from_owned_fd(stdout)?));
        }
        let adopt = |fd: OwnedFd| {
            rustix::io::ioctl_fionbio(&fd, true)?;
            widen(&fd);
            UnixStream::from_std(fd.into()).map(UnixStream::into_split)
        };
        let (reader, unused) = adopt(stdin)?;
        // A drop would shut down what may be the same socket as stdout.
        unused.forget();
        Ok(Self::Sockets(reader, adopt(stdout)?.1))
    }

    fn of(socket: UnixStream) -> Self {
        widen(&socket);
        let (reader, writer) = socket.into_split();
        Self::Sockets(reader, writer)
    }

    /// Serves the connection until it ends, or the `peer` process does: a child that the peer has
    /// forked may hold the socket open for long after.
    pub async fn serve(self, peer: Option<OwnedFd>, handler: impl Handler) {
        let served = async {
            match self {
                Self::Pipes(reader, writer) => Server::serve(reader, writer, handler).await,
                Self::Sockets(reader, writer) => {
                    Server::serve_socket(reader, writer, handler).await
                }
            }
        };
        tokio::select! {
            // A peer that fails the greeting has been sent our version, and can tell its user.
            _ = served => {}
            Some(()) = async { readable(peer?).await.ok() } => {}
        }
    }
}

/// Waits on a pidfd, a timer or a signal descriptor.
pub async fn readable(fd: OwnedFd) -> io::Result<()> {
    pipe::Receiver::from_owned_fd_unchecked(fd)?.readable().await
}

/// Binds a socket that only this user can connect to, in place of one that an earlier guest left.
pub fn listen(path: &Path) -> Result<std::os::unix::net::UnixListener, Fault> {
    use std::os::unix::fs::FileTypeExt;
    if path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket()) {
        let _ = std::fs::remove_file(path);
    }
    // `bind` takes no mode, and a `chmod` afterwards would leave a moment in which anyone connects.
    let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o177));
    let listener = std::os::unix::net::UnixListener::bind(path);
    rustix::process::umask(umask);
    listener.context(|| format!("cannot listen on {path:?}"))
}

/// Moves the connection on stdio, if there is one, out of the way of the commands' own stdio. With a
/// `report`, it also sends that and [`READY`] on stderr, and lets go of stderr.
pub fn take_stdio(connected: bool, report: Option<&[u8]>) -> io::Result<Option<Connection>> {
    let take = |fd| rustix::io::fcntl_dupfd_cloexec(fd, 3);
    let (stdin, stdout) = (take(rustix::stdio::stdin())?, take(rustix::stdio::stdout())?);
    let connection = connected.then(|| Connection::from_stdio(stdin, stdout)).transpose()?;
    let null = dev_null()?;
    if let Some(report) = report {
        rustix::io::write(rustix::stdio::stderr(), &[report, &[READY]].concat())?;
        rustix::stdio::dup2_stderr(&null)?;
    }
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(connection)
}

pub fn dev_null() -> io::Result<std::fs::File> {
    std::fs::File::options().read(true).write(true).open("/dev/null")
}

/// Serves every connection to `listener`, for ever. With none, it only waits.
pub async fn accept(
    listener: Option<std::os::unix::net::UnixListener>,
    handler: impl Handler,
) -> io::Result<()> {
    let Some(listener) = listener else { return std::future::pending().await };
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    loop {
        match listener.accept().await {
            Ok((socket, _)) if is_from_outside(&socket) => {
                let peer = sys::peer_pidfd(socket.as_fd());
                spawn_local(Connection::of(socket).serve(peer, handler.clone()));
            }
            Ok(_) => {}
            // Out of descriptors: the caller waits in the backlog until one is free.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Answers [`Request::Shortcut`]. The socket has no name, so the workload has nothing to connect to.
pub async fn shortcut(stream: &Stream, handler: impl Handler) -> Result<(), Fault> {
    let (ours, theirs) = UnixStream::pair().context(|| "cannot make a socket")?;
    stream.send(&Message::Descriptor(theirs.as_raw_fd())).await?;
    stream.recv_done().await?;
    drop(theirs);
    tokio::select! {
        () = Connection::of(ours).serve(None, handler) => Ok(()),
        _ = stream.closed() => Ok(()),
    }
}

/// Whether the peer is outside our pid namespace, where it has no pid for us. The socket is out of
/// the workload's sight; this check holds even if a mount were to show it.
fn is_from_outside(socket: &UnixStream) -> bool {
    !rustix::process::getpid().is_init()
        || socket.peer_cred().is_ok_and(|peer| peer.pid().is_none_or(|pid| pid == 0))
}
