//! The HTTP proxy: each request is read, judged, and passed on to its server.
//!
//! Answers are not parsed. A client sends its next request when it has the last answer, so one for
//! another server simply takes the place of the connection before it.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::time::Duration;

use rustix::net::Shutdown;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::egress::{Connection, Egress, Failure, Permit, Traffic, cannot_reach};
use super::protocols::http::{Head, Rejection, malformed};
use super::protocols::login::LoginWatch;
use super::{relay, sockets};
use crate::plan::egress::{Destination, Host};
use crate::plan::launch::HOSTNAME;
use crate::wire::{self, Message, Request, Stream, tunnel};

/// The time for the head of a connection's first request.
const HEAD_LIMIT: Duration = Duration::from_secs(30);

const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

/// The workload's end of a connection. If it is dropped unfinished, the workload sees a reset.
pub trait Client {
    /// Its next bytes, or none at their end.
    async fn read(&self) -> io::Result<Vec<u8>>;
    async fn write(&self, bytes: Vec<u8>) -> io::Result<()>;
    async fn finish(&self);
    /// Completes if, after the end of its bytes, it closes for good.
    async fn gone(&self);
    /// Carries the rest of the connection both ways.
    async fn join(&self, server: TcpStream, permit: &Permit<'_>);
}

/// A connection to the proxy's port, which the guest has accepted.
impl Client for Stream {
    async fn read(&self) -> io::Result<Vec<u8>> {
        Ok(self.recv_data().await.map_err(io::Error::other)?.map(Vec::from).unwrap_or_default())
    }

    async fn write(&self, bytes: Vec<u8>) -> io::Result<()> {
        self.send_data(bytes.into()).await.map_err(io::Error::other)
    }

    async fn finish(&self) {
        let _ = self.send(&Message::Done).await;
    }

    async fn gone(&self) {
        self.closed().await;
    }

    async fn join(&self, server: TcpStream, permit: &Permit<'_>) {
        let _ = tunnel::join_if(self, server, |bytes| permit.lets_through(bytes)).await;
    }
}

/// A connection through the sandbox's interface.
impl Client for TcpStream {
    async fn read(&self) -> io::Result<Vec<u8>> {
        relay::read(self).await
    }

    async fn write(&self, bytes: Vec<u8>) -> io::Result<()> {
        relay::write_all(self, &bytes).await
    }

    async fn finish(&self) {
        sockets::reset_on_close(self, false);
    }

    async fn gone(&self) {
        relay::until_gone(self).await;
    }

    async fn join(&self, server: TcpStream, permit: &Permit<'_>) {
        relay::join(self, &server, permit).await;
    }
}

/// How a client came to the proxy.
pub enum Via<'a> {
    /// By its port on the loopback. The guest leads back to the sandbox's own servers.
    Port(&'a wire::Client),
    /// Unknowingly, by connecting to this server when the way out is an upstream proxy.
    Interface(Destination),
}

pub async fn serve(egress: &Egress, client: &impl Client, via: Via<'_>) {
    let mut session = Session { egress, client, via, unread: Vec::new() };
    if let Err(rejection) = session.run().await
        && client.write(rejection.response().into()).await.is_ok()
    {
        client.finish().await;
    }
}

struct Session<'a, C> {
    egress: &'a Egress,
    client: &'a C,
    via: Via<'a>,
    /// What the client has sent, and no server has been given.
    unread: Vec<u8>,
}

/// A request, and where it is for.
type Addressed = (Head, Destination);

impl<C: Client> Session<'_, C> {
    async fn run(&mut self) -> Result<(), Rejection> {
        let late = |_| Rejection(408, "no whole request came in time".into());
        let first = timeout(HEAD_LIMIT, self.read_head()).await.map_err(late)??;
        let mut next = Some(first.ok_or_else(|| malformed("the request was cut short"))?);
        while let Some((head, to)) = next.take() {
            if let Via::Port(guest) = self.via
                && is_inside(&to.host)
                && !self.egress.policy().lists(&to)
            {
                return self.turn_back(guest, head, to).await;
            }
            let traffic = if is_plain(&head) { Traffic::HttpRequests } else { Traffic::Any };
            let connected = self.egress.connect(&to, None, traffic).await;
            let connection = connected.map_err(|failure| match failure {
                Failure::Refused(refusal) => Rejection(403, refusal.hint),
                Failure::Io(error) if error.kind() == io::ErrorKind::TimedOut => {
                    Rejection(504, format!("{to} did not answer in time"))
                }
                Failure::Io(error) => Rejection(502, cannot_reach(&to, &error)),
            })?;
            if traffic == Traffic::Any {
                self.tunnel(connection, &head, &to).await;
            } else {
                let exchanges = self.exchange(&connection, head, &to);
                next = connection.permit.during(exchanges).await.transpose()?.flatten();
            }
        }
        Ok(())
    }

    /// `None` if the client ends first.
    async fn read_head(&mut self) -> Result<Option<Addressed>, Rejection> {
        let head = loop {
            if let Some(head) = Head::parse(&self.unread)? {
                break head;
            } else if !self.read_more().await {
                return Ok(None);
            }
        };
        self.unread.drain(..head.length);
        let named = head.destinations().next().transpose()?;
        let to = match (&self.via, named) {
            (Via::Port(_), Some(named)) if head.is_absolute() => named,
            (Via::Port(_), _) => {
                return Err(malformed("ask for a whole http:// URL, or use CONNECT"));
            }
            (Via::Interface(server), Some(named)) => Destination { port: server.port, ..named },
            (Via::Interface(server), None) => server.clone(),
        };
        Ok(Some((head, to)))
    }

    async fn read_more(&mut self) -> bool {
        let more = self.client.read().await.unwrap_or_default();
        self.unread.extend(&more);
        !more.is_empty()
    }

    /// Serves requests on one connection. Gives the first that needs another.
    async fn exchange(
        &mut self,
        connection: &Connection<'_>,
        head: Head,
        to: &Destination,
    ) -> Result<Option<Addressed>, Rejection> {
        let client = self.client;
        // A write that meets the server's reset takes the error, after which a read sees an orderly end.
        let was_reset = Cell::new(false);

        let requests = async {
            let next = self.pass_requests(connection, head, to, &was_reset).await?;
            if next.is_none() {
                let _ = rustix::net::shutdown(&connection.socket, Shutdown::Write);
                client.gone().await;
            }
            Ok(next)
        };
        let next = tokio::select! {
            next = requests => next?,
            is_whole = pass_answers(connection, client) => {
                if is_whole? && !was_reset.get() {
                    client.finish().await;
                }
                None
            }
        };
        sockets::reset_on_close(&connection.socket, false);
        Ok(next)
    }

    async fn pass_requests(
        &mut self,
        connection: &Connection<'_>,
        mut head: Head,
        to: &Destination,
        was_reset: &Cell<bool>,
    ) -> Result<Option<Addressed>, Rejection> {
        let Connection { socket, proxy, .. } = connection;
        // Some proxies read one request, and pass all that follows to its server, the password included.
        let is_single = login(connection).is_some();
        if is_single {
            head.ask_to_close();
        }
        // A server that has closed may still have answered, and that ends the exchange.
        let send = async |bytes: &[u8]| {
            if relay::write_all(socket, bytes).await.is_err() {
                was_reset.set(true);
                pending::<()>().await;
            }
        };
        loop {
            let mut body = head.body()?;
            match proxy {
                Some(_) if head.is_trace() => {
                    return Err(Rejection(405, "TRACE could show the proxy's password".into()));
                }
                Some(proxy) => send(&head.for_proxy(to, proxy.authorization.as_deref())).await,
                None => send(&head.for_server(to)).await,
            }
            while !body.is_done() {
                if self.unread.is_empty() && !self.read_more().await {
                    return Ok(None);
                }
                let length = body.take(&self.unread)?;
                send(&self.unread[..length]).await;
                self.unread.drain(..length);
            }
            if is_single {
                // The client repeats its further requests when the connection closes (RFC 9112, 9.3.2).
                while self.read_more().await {
                    self.unread.clear();
                }
                return Ok(None);
            }
            match self.read_head().await? {
                Some((next, server)) if server == *to && is_plain(&next) => head = next,
                other => return Ok(other),
            }
        }
    }

    /// The bytes with which the server's side of a tunnel starts.
    async fn open_tunnel(&mut self, head: &Head, to: &Destination) -> io::Result<Vec<u8>> {
        if head.is_connect() {
            self.client.write(ESTABLISHED.into()).await?;
            return Ok(std::mem::take(&mut self.unread));
        }
        Ok([head.for_server(to), std::mem::take(&mut self.unread)].concat())
    }

    async fn tunnel(&mut self, connection: Connection<'_>, head: &Head, to: &Destination) {
        let Connection { socket, permit, .. } = connection;
        let carry = async {
            let first = self.open_tunnel(head, to).await?;
            if permit.lets_through(&first) {
                relay::write_all(&socket, &first).await?;
                self.client.join(socket, &permit).await;
            }
            io::Result::Ok(())
        };
        permit.during(carry).await;
    }

    /// Serves a request for one of the sandbox's own servers, which a client has not kept from the proxy.
    async fn turn_back(
        &mut self,
        guest: &wire::Client,
        mut head: Head,
        to: Destination,
    ) -> Result<(), Rejection> {
        let connected = async {
            let server = guest.open(&Request::Connect(to.port))?;
            server.recv_done().await.map(|()| server)
        };
        let server = connected.await.map_err(|_| {
            let fix = format!("to reach the host's, add {} to network.host_ports", to.port);
            Rejection(502, format!("{to} is the sandbox's own, and nothing listens there; {fix}"))
        })?;
        // What follows on this connection goes to the same server, so the client must not reuse it.
        if is_plain(&head) {
            head.ask_to_close();
        }
        let Ok(first) = self.open_tunnel(&head, &to).await else { return Ok(()) };
        let upload = async {
            if !first.is_empty() {
                server.write(first).await?;
            }
            copy(self.client, &server).await
        };
        let _ = tokio::try_join!(upload, copy(&server, self.client));
        Ok(())
    }
}

/// The `Proxy-Authorization` that a request on this connection carries.
fn login<'a>(connection: &'a Connection<'_>) -> Option<&'a str> {
    connection.proxy.as_ref()?.authorization.as_deref()
}

/// Passes back all that the server sends, and says whether that came to an orderly end.
async fn pass_answers(
    connection: &Connection<'_>,
    client: &impl Client,
) -> Result<bool, Rejection> {
    let mut watch = login(connection).map(LoginWatch::new);
    while let Ok(bytes) = relay::read(&connection.socket).await {
        if bytes.is_empty() {
            return Ok(true);
        } else if watch.as_mut().is_some_and(|watch| watch.sees(&bytes)) {
            let why = "network.proxy has refused the request, in a page that shows its password";
            // Only an answer that has not begun can be replaced.
            return if bytes.starts_with(b"HTTP/") {
                Err(Rejection(502, why.into()))
            } else {
                Ok(false)
            };
        } else if client.write(bytes).await.is_err() {
            break;
        }
    }
    Ok(false)
}

async fn copy(from: &impl Client, to: &impl Client) -> io::Result<()> {
    loop {
        let bytes = from.read().await?;
        if bytes.is_empty() {
            to.finish().await;
            return Ok(());
        }
        to.write(bytes).await?;
    }
}

/// Whether more requests can follow this one.
fn is_plain(head: &Head) -> bool {
    !head.is_connect() && !head.is_upgrade()
}

fn is_inside(host: &Host) -> bool {
    match host {
        Host::Name(name) => name == HOSTNAME || host.is_localhost(),
        Host::Address(address) => address.is_loopback() || address.is_unspecified(),
    }
}
