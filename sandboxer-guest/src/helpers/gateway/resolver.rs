//! Looking names up as the host does.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::protocols::dns::{self, MAX_DATAGRAM};
use super::sockets::any_address;

/// Each lookup holds a thread.
const MAX_LOOKUPS: usize = 16;
const MAX_CACHED: usize = 256;
/// It only has to span a query and the connections that follow it.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// For each name server but the last. A client asks again after five seconds.
const ANSWER_LIMIT: Duration = Duration::from_secs(2);
const LAST_ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// A host behind a proxy may have no name server that answers. It then gets this long, once a minute.
const GLANCE_LIMIT: Duration = Duration::from_secs(2);
const SILENT_FOR: Duration = Duration::from_secs(60);
pub const PORT: u16 = 53;

type Place = Option<OwnedSemaphorePermit>;

pub struct Resolver {
    threads: Arc<Semaphore>,
    found: RefCell<HashMap<String, (Instant, Vec<IpAddr>)>>,
    silent: RefCell<HashMap<String, Instant>>,
}

impl Resolver {
    pub fn new() -> Self {
        let threads = Arc::new(Semaphore::new(MAX_LOOKUPS));
        Self { threads, found: RefCell::default(), silent: RefCell::default() }
    }

    /// The addresses of `name`, from the host's `/etc/hosts` and DNS.
    pub async fn look_up(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        match self.cached(name) {
            Some(addresses) => Ok(addresses),
            None => self.resolve(name, self.thread().await).await,
        }
    }

    /// The same for a name that a proxy will look up again. There are none if the host cannot tell.
    pub async fn glance(&self, name: &str) -> Vec<IpAddr> {
        if let Some(addresses) = self.cached(name) {
            return addresses;
        } else if self.silent.borrow().get(name).is_some_and(|at| at.elapsed() < SILENT_FOR) {
            return Vec::new();
        }
        // Not within the limit, or a workload could run that out by filling the threads.
        let place = self.thread().await;
        let found = timeout(GLANCE_LIMIT, self.resolve(name, place)).await.unwrap_or_else(|late| {
            remember(&self.silent, name, Instant::now());
            Err(late.into())
        });
        found.unwrap_or_default()
    }

    fn cached(&self, name: &str) -> Option<Vec<IpAddr>> {
        let found = self.found.borrow();
        let (at, addresses) = found.get(name)?;
        (at.elapsed() < FRESH_FOR).then(|| addresses.clone())
    }

    /// Waits for a place among [`MAX_LOOKUPS`].
    async fn thread(&self) -> Place {
        Arc::clone(&self.threads).acquire_owned().await.ok()
    }

    async fn resolve(&self, name: &str, place: Place) -> io::Result<Vec<IpAddr>> {
        let owned = name.to_owned();
        // The thread keeps its place, since it runs on if this call is given up.
        let lookup = tokio::task::spawn_blocking(move || ((owned, 0).to_socket_addrs(), place));
        let addresses: Vec<_> = lookup.await?.0?.map(|it| it.ip().to_canonical()).collect();
        remember(&self.found, name, (Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

fn remember<T>(cache: &RefCell<HashMap<String, T>>, name: &str, value: T) {
    let mut cache = cache.borrow_mut();
    if cache.len() >= MAX_CACHED {
        cache.clear();
    }
    cache.insert(name.into(), value);
}

/// Asks the host's name servers in turn, and gives the first answer.
pub async fn ask(query: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
    let servers = name_servers();
    for &server in &servers {
        let limit = if servers.last() == Some(&server) { LAST_ANSWER_LIMIT } else { ANSWER_LIMIT };
        let asked = async {
            if over_tcp { ask_tcp(server, query).await } else { ask_udp(server, query).await }
        };
        if let Ok(Ok(answer)) = timeout(limit, asked).await
            && answer.len() >= dns::HEADER
            && !dns::is_failure(&answer)
        {
            return Some(answer);
        }
    }
    None
}

/// Read for each query, since they change with the host's network.
fn name_servers() -> Vec<SocketAddr> {
    let text = std::fs::read("/etc/resolv.conf").unwrap_or_default();
    let (config, _) = resolv_conf::Config::parse_with_errors(&text);
    let mut servers: Vec<_> = config.nameservers.iter().filter_map(socket_address).collect();
    if servers.is_empty() {
        servers.push((Ipv4Addr::LOCALHOST, PORT).into());
    }
    servers
}

/// The C library knows the number of the interface in an address such as `fe80::1%eth0`.
fn socket_address(server: &resolv_conf::ScopedIp) -> Option<SocketAddr> {
    (server.to_string(), PORT).to_socket_addrs().ok()?.next()
}

async fn ask_udp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = UdpSocket::bind(any_address(server)).await?;
    socket.connect(server).await?;
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM.into());
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn ask_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut socket = TcpStream::connect(server).await?;
    write_message(&mut socket, query).await?;
    read_message(&mut socket).await
}

/// Over TCP, a message follows its length.
pub async fn write_message(socket: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    socket.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat()).await
}

pub async fn read_message(socket: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut message).await?;
    Ok(message)
}

#[test]
fn other_lookups_cannot_use_up_the_time_of_a_glance() {
    let resolver = Resolver::new();
    let found = crate::role::block_on(async {
        let mut busy = resolver.threads.acquire_many(MAX_LOOKUPS as u32).await.unwrap();
        // One thread comes free, and the lookup that is next in line keeps it. An address needs no name server.
        let free_one = async { drop(busy.split(1)) };
        tokio::join!(biased; resolver.glance("10.0.0.5"), resolver.thread(), free_one).0
    });
    assert_eq!(found.unwrap(), [IpAddr::from([10, 0, 0, 5])]);
}
