//! Reaching a server inside from the host's loopback.

mod peer;

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use sandboxer_guest::error::Context;
use sandboxer_guest::wire::{Request, tunnel};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;

use super::Sandbox;
use crate::connection::{IDLE_TIMEOUT, within};
use crate::task::PerProcess;
use crate::{AuditEntry, Error, ErrorCode, Result};

/// A forward to open, from [`Sandbox::forward`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct OpenForward<'a> {
    sandbox: &'a Sandbox,
    port: u16,
    host_port: u16,
    shared: bool,
}

/// A port on the host's 127.0.0.1 that leads to one inside. It is served by a task of the runtime that
/// opened it, until it is closed or the sandbox ends. Dropping the handle does not close it.
#[derive(Clone)]
pub struct Forward {
    host_port: u16,
    state: Arc<PerProcess<State>>,
}

struct State {
    listener: OwnedFd,
    closed: SetOnce<()>,
}

impl Sandbox {
    /// Shows a port of the sandbox's loopback, IPv4 or IPv6, on the host's 127.0.0.1, in any network
    /// mode. Only this user of the host can connect to it, unless it is [shared](OpenForward::shared).
    /// Nothing need listen inside yet.
    pub fn forward(&self, port: u16) -> OpenForward<'_> {
        OpenForward { sandbox: self, port, host_port: 0, shared: false }
    }
}

impl OpenForward<'_> {
    /// Listens on this port of the host. By default, a free one is chosen.
    pub fn host_port(self, host_port: u16) -> Self {
        Self { host_port, ..self }
    }

    /// Lets every user of the host connect.
    pub fn shared(self, shared: bool) -> Self {
        Self { shared, ..self }
    }

    #[tracing::instrument(name = "forward", skip_all, fields(sandbox = %self.sandbox.id()))]
    async fn send(self) -> Result<Forward> {
        let Self { sandbox, port, host_port, shared } = self;
        let pending =
            sandbox.0.folder.begin(AuditEntry { port: Some(port), ..sandbox.entry("forward") })?;
        let opened = async {
            let record = sandbox.admit().await?;
            sandbox.channel(&record).await?;
            if port == 0 {
                return Err(Error::invalid("the port must be from 1 to 65535"));
            }
            // It would be connected to itself, for ever.
            if port == host_port
                && (record.shares_loopback || record.profile.network.host_ports.contains(&port))
            {
                return Err(Error::invalid(format!(
                    "port {port} inside is that of the host already"
                )));
            }
            let action = || format!("cannot listen on port {host_port} of the host");
            let listener =
                TcpListener::bind((Ipv4Addr::LOCALHOST, host_port)).await.context(action)?;
            if !shared {
                must_know_owners(&listener)?;
            }
            let state = State {
                listener: listener.as_fd().try_clone_to_owned().context(action)?,
                closed: SetOnce::new(),
            };
            let forward = Forward {
                host_port: listener.local_addr().context(action)?.port(),
                state: Arc::new(state.into()),
            };
            tokio::spawn(forward.clone().serve(sandbox.clone(), listener, port, shared));
            Ok(forward)
        };
        pending.end(opened.await)
    }
}

crate::task::awaitable!(OpenForward => Forward);

impl Forward {
    /// The port on the host.
    pub fn host_port(&self) -> u16 {
        self.host_port
    }

    /// Stops listening, and cuts its connections. In a forked child it does nothing.
    pub fn close(&self) {
        if let Some(State { listener, closed }) = self.state.get() {
            // Closing would not do: a child that was forked meanwhile shares the socket.
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
            let _ = closed.set(());
        }
    }

    /// Waits until the forward has been closed, or the sandbox or the member's grant has ended.
    pub async fn closed(&self) {
        if let Some(state) = self.state.get() {
            state.closed.wait().await;
        }
    }

    async fn serve(self, sandbox: Sandbox, listener: TcpListener, port: u16, shared: bool) {
        let mut connections = JoinSet::new();
        let accept = async {
            loop {
                tokio::select! {
                    accepted = listener.accept(), if connections.len() < tunnel::MAX_CONNECTIONS => match accepted {
                        Ok((socket, _)) if !shared && !is_ours(&socket) => refuse(socket, port),
                        Ok((socket, _)) => drop(connections.spawn(relay(sandbox.clone(), socket, port))),
                        Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
                    },
                    Some(relayed) = connections.join_next() => if let Ok(Err(error)) = relayed {
                        tracing::debug!(port, %error, "a forwarded connection failed");
                        if error.code() == ErrorCode::NotGranted {
                            return;
                        }
                    },
                }
            }
        };
        tokio::select! {
            () = self.closed() => {}
            () = until_ended(&sandbox) => {}
            () = accept => {}
        }
        self.close();
    }
}

impl std::fmt::Debug for Forward {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Forward").field("host_port", &self.host_port).finish_non_exhaustive()
    }
}

/// Fails if the kernel cannot say whose a socket is.
fn must_know_owners(listener: &TcpListener) -> Result<()> {
    let nowhere = (Ipv4Addr::UNSPECIFIED, 0).into();
    listener.local_addr().and_then(|local| peer::owner(local, nowhere)).map(drop).map_err(|error| {
        let message = format!("this kernel cannot say which user connects to a port: {error}");
        Error::new(ErrorCode::Unsupported, message)
            .with_hint("load its module tcp_diag, or make the forward `shared` with every user")
    })
}

/// Whether a program of this user has made the connection.
fn is_ours(socket: &TcpStream) -> bool {
    let owner = socket.peer_addr().and_then(|client| peer::owner(client, socket.local_addr()?));
    owner.is_ok_and(|uid| uid == rustix::process::geteuid().as_raw())
}

fn refuse(socket: TcpStream, port: u16) {
    tracing::info!(port, "refused a connection that is not known to be this user's");
    // A reset, which the client cannot take for an empty answer.
    let _ = rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
}

/// Returns when the sandbox has ended. A connection that is only lost is made again.
async fn until_ended(sandbox: &Sandbox) {
    loop {
        match async { sandbox.channel(&*sandbox.admit().await?).await }.await {
            Ok(channel) if sandbox.0.member.is_none() => channel.closed().await,
            // A revoke does not close the connection, so a member's grant is polled.
            Ok(channel) => _ = tokio::time::timeout(Duration::from_secs(1), channel.closed()).await,
            Err(error)
                if matches!(
                    error.code(),
                    ErrorCode::ConnectionLost | ErrorCode::ResourceExhausted
                ) => {}
            Err(_) => return,
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn relay(sandbox: Sandbox, socket: TcpStream, port: u16) -> Result<()> {
    let stream =
        sandbox.channel(&*sandbox.admit().await?).await?.request(Request::Connect(port))?;
    within(IDLE_TIMEOUT, stream.recv_done()).await?;
    Ok(tunnel::join(&stream, socket).await?)
}
