//! The one way out: each connection is judged, made and logged here, however the workload asked for it.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::dial;
use super::interfaces::Interfaces;
use super::log::Log;
use super::policy::{Flow, Policy, Refusal, Scope};
use super::protocols::inspect::{Inspector, Unreadable};
use super::resolver::Resolver;
use super::sockets;
use crate::error::Fault;
use crate::plan::egress::{Destination, Host};
use crate::plan::gateway::Upstream;

/// The time for finding and reaching a server.
const CONNECT_LIMIT: Duration = Duration::from_secs(30);

/// Beyond this many connections, the kernel may not grow the receive buffer of the next.
const MAX_UNBOUNDED: usize = 64;
const BOUNDED_BUFFER: usize = 128 << 10;
/// How much a socket may hold that it has not yet sent to its server.
const MAX_UNSENT: u32 = 128 << 10;

pub struct Egress {
    permits: Cell<usize>,
    policy: RefCell<Rc<Policy>>,
    changed: Notify,
    interfaces: Interfaces,
    pub resolver: Resolver,
    pub log: Log,
}

/// What a connection will carry. Many proxies tunnel only to port 443, so plain HTTP goes as requests.
#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    Any,
    HttpRequests,
}

pub enum Failure {
    Refused(Refusal),
    Io(io::Error),
}

pub struct Connection<'a> {
    pub socket: TcpStream,
    /// The proxy at its other end, if that takes requests and is no tunnel.
    pub proxy: Option<Upstream>,
    pub permit: Permit<'a>,
}

/// The leave that a connection has, which its client or a new policy can end.
pub struct Permit<'a> {
    egress: &'a Egress,
    flow: RefCell<Flow>,
    inspector: RefCell<Inspector>,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl Egress {
    /// It allows nothing yet.
    pub fn new(log: Log) -> Self {
        Self {
            permits: Cell::default(),
            policy: RefCell::default(),
            changed: Notify::new(),
            interfaces: Interfaces::default(),
            resolver: Resolver::new(),
            log,
        }
    }

    pub fn policy(&self) -> Rc<Policy> {
        Rc::clone(&self.policy.borrow())
    }

    /// Returns once each connection has been judged anew.
    pub async fn set_policy(&self, policy: Policy) {
        self.policy.replace(Rc::new(policy));
        self.changed.notify_waiters();
        // Tasks run in the order in which they were woken.
        tokio::task::yield_now().await;
    }

    /// Completes when `check` fails for the policy, now or later.
    pub async fn until_refused(&self, check: impl Fn(&Policy) -> Result<(), Refusal>) {
        loop {
            let changed = self.changed.notified();
            if let Err(refusal) = check(&self.policy()) {
                return self.log.refused(&refusal);
            }
            changed.await;
        }
    }

    pub fn flow(&self, asked: &Destination, address: IpAddr) -> io::Result<Flow> {
        let address = address.to_canonical();
        Ok(Flow::new(asked.clone(), Some((address, self.interfaces.scope(address)?))))
    }

    /// Connects to `asked`. If the workload has chosen an `address` of that name, it is the only one tried.
    pub async fn connect(
        &self,
        asked: &Destination,
        address: Option<IpAddr>,
        traffic: Traffic,
    ) -> Result<Connection<'_>, Failure> {
        let connected = timeout(CONNECT_LIMIT, self.reach(asked, address, traffic)).await;
        let connected = connected.unwrap_or_else(|late| Err(Failure::Io(late.into())));
        match &connected {
            Ok(_) => self.log.connected(asked),
            Err(Failure::Refused(refusal)) => self.log.refused(refusal),
            Err(Failure::Io(error)) => self.log.failed(asked, cannot_reach(asked, error)),
        }
        connected
    }

    /// A name is looked up once, and only the addresses that were judged are connected to.
    async fn reach(
        &self,
        asked: &Destination,
        address: Option<IpAddr>,
        traffic: Traffic,
    ) -> Result<Connection<'_>, Failure> {
        let policy = self.policy();
        let upstream = policy.upstream_for(&asked.host);
        let addresses = match (&asked.host, address) {
            (_, Some(address)) | (&Host::Address(address), _) => vec![address],
            (Host::Name(name), None) => {
                policy.check_name(asked)?;
                match upstream {
                    Some(_) => self.resolver.glance(name).await,
                    None => self.resolver.look_up(name).await?,
                }
            }
        };
        let flows = addresses.iter().map(|address| self.flow(asked, *address));
        let mut flows = flows.collect::<io::Result<Vec<_>>>()?;
        let is_public = |flow: &Flow| !matches!(flow.address, Some((_, Scope::Private)));

        if let Some(upstream) = upstream
            && flows.iter().all(is_public)
        {
            // The proxy may choose any of the addresses, so all must be allowed.
            flows.iter().try_for_each(|flow| policy.check(flow))?;
            let flow = flows.pop().unwrap_or_else(|| Flow::new(asked.clone(), None));
            policy.check(&flow)?;
            let mut socket = dial::to_upstream(upstream, &self.resolver).await?;
            if traffic == Traffic::Any {
                dial::tunnel(&mut socket, upstream, asked).await?;
            }
            let proxy = (traffic == Traffic::HttpRequests).then(|| upstream.clone());
            return self.admit(socket, proxy, flow);
        }

        if upstream.is_some() {
            // A private address among a name's must not take its public ones past the proxy.
            flows.retain(|flow| !is_public(flow));
        }
        let allowed = flows.iter().filter(|flow| policy.check(flow).is_ok());
        let allowed: Vec<_> = allowed.filter_map(|flow| Some(flow.address?.0)).collect();
        if allowed.is_empty() {
            flows.iter().try_for_each(|flow| policy.check(flow))?;
        }
        let (socket, address) = dial::to_any(&allowed, asked.port).await?;
        self.admit(socket, None, self.flow(asked, address)?)
    }

    fn tune(&self, socket: &TcpStream) {
        sockets::reset_on_close(socket, true);
        // The client's own probes end at the gateway, and a NAT on the way would forget an idle connection.
        sockets::keep_alive(socket);
        let socket = SockRef::from(socket);
        let _ = socket.set_tcp_nodelay(true);
        let _ = socket.set_tcp_notsent_lowat(MAX_UNSENT);
        if self.permits.get() > MAX_UNBOUNDED {
            let _ = socket.set_recv_buffer_size(BOUNDED_BUFFER);
        }
    }

    fn admit(
        &self,
        socket: TcpStream,
        proxy: Option<Upstream>,
        flow: Flow,
    ) -> Result<Connection<'_>, Failure> {
        // The policy may have changed meanwhile.
        self.policy().check(&flow)?;
        self.permits.update(|count| count + 1);
        self.tune(&socket);
        let inspector = Inspector::new(flow.asked.port).into();
        Ok(Connection {
            socket,
            proxy,
            permit: Permit { egress: self, flow: flow.into(), inspector },
        })
    }
}

pub fn cannot_reach(asked: &Destination, error: &io::Error) -> String {
    Fault::os(format_args!("cannot reach {asked}"), io::Error::other(error.to_string())).message
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.egress.permits.update(|count| count - 1);
    }
}

impl Permit<'_> {
    /// Whether the client's next `bytes` may be passed on.
    pub fn lets_through(&self, bytes: &[u8]) -> bool {
        let mut flow = self.flow.borrow_mut();
        match self.inspector.borrow_mut().feed(bytes) {
            Ok(hosts) if hosts.is_empty() => return true,
            Ok(hosts) => hosts.into_iter().for_each(|host| flow.add_name(host)),
            Err(Unreadable) => flow.is_unreadable = true,
        }
        let verdict = self.egress.policy().check(&flow);
        verdict.inspect_err(|refusal| self.egress.log.refused(refusal)).is_ok()
    }

    /// Whether the client's bytes must still be shown to [`lets_through`](Self::lets_through).
    pub fn is_inspecting(&self) -> bool {
        !self.inspector.borrow().is_done()
    }

    /// Runs `work`, unless a new policy forbids the connection first.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.egress.until_refused(|policy| policy.check(&self.flow.borrow())) => None,
            done = work => Some(done),
        }
    }
}
