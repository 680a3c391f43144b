//! Looking names up as glibc does. The program may be linked with musl, which asks all name servers at once, fails
//! for want of an AAAA answer, and minds the case in `/etc/hosts`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use simple_dns::TYPE;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::name_servers;
use super::protocols::dns::{self, Query};

/// Each lookup holds a thread, and then two sockets.
const MAX_LOOKUPS: usize = 16;
const MAX_CACHED: usize = 256;
/// It only has to span a query and the connections that follow it.
const FRESH_FOR: Duration = Duration::from_secs(5);

/// A host behind a proxy may have no name server that answers. It then gets this long, once a minute.
const GLANCE_LIMIT: Duration = Duration::from_secs(2);
const SILENT_FOR: Duration = Duration::from_secs(60);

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
        // The file may have a million lines. The thread keeps its place, since it runs on if this call is given up.
        let listed = tokio::task::spawn_blocking(move || {
            let text = std::fs::read("/etc/hosts").unwrap_or_default();
            (in_hosts(&String::from_utf8_lossy(&text), &owned), place)
        });
        let (listed, _place) = listed.await?;
        let found = if listed.is_empty() { in_dns(name).await? } else { listed };
        let addresses: Vec<_> = found.iter().map(IpAddr::to_canonical).collect();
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

/// The addresses that the text of a hosts file has for `name`.
fn in_hosts(text: &str, name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_ascii_whitespace();
        let address = words.next()?;
        words.find(|word| word.eq_ignore_ascii_case(name)).and_then(|_| address.parse().ok())
    };
    text.lines().filter_map(address).collect()
}

/// The names to ask for, in order. See `search` and `ndots` in `resolv.conf(5)`.
fn candidates(name: &str, config: &resolv_conf::Config) -> Vec<String> {
    let domains = config.get_last_search_or_domain().map(|domain| domain.trim_matches('.'));
    let mut names: Vec<_> =
        domains.filter(|it| !it.is_empty()).map(|domain| format!("{name}.{domain}")).collect();
    let is_full = name.matches('.').count() >= config.ndots as usize;
    names.insert(if is_full { 0 } else { names.len() }, name.into());
    names
}

async fn in_dns(name: &str) -> io::Result<Vec<IpAddr>> {
    let mut cause = "there is no such name";
    for name in candidates(name, &name_servers::config()) {
        let (v4, v6) = tokio::join!(records(&name, TYPE::A), records(&name, TYPE::AAAA));
        if v4.is_none() {
            cause = "no name server answers";
        }
        let addresses: Vec<_> = v4.into_iter().chain(v6).flatten().collect();
        if !addresses.is_empty() {
            return Ok(addresses);
        }
    }
    Err(io::Error::other(format!("cannot look up {name}: {cause}")))
}

/// `None` if no name server answers.
async fn records(name: &str, kind: TYPE) -> Option<Vec<IpAddr>> {
    let query = Query::new(crate::sys::random().ok()? as u16, name, kind).onward()?;
    let mut answer = name_servers::ask(&query, false).await?;
    if dns::is_truncated(&answer) {
        answer = name_servers::ask(&query, true).await?;
    }
    // The first two bytes are the id.
    (answer[..2] == query[..2]).then(|| dns::addresses(&answer))
}

#[test]
fn a_hosts_file_is_read_in_any_case() {
    let text =
        "10.0.0.5\tBuildServer other # spare\r\n#10.0.0.6 buildserver\nfd00::5 x buildserver\n";
    let expected = ["10.0.0.5", "fd00::5"].map(|address| address.parse::<IpAddr>().unwrap());
    assert_eq!(in_hosts(text, "buildserver"), expected);
    assert!(in_hosts(text, "spare").is_empty() && in_hosts(text, "10.0.0.5").is_empty());
}

#[test]
fn a_short_name_is_searched_for_first() {
    let config = resolv_conf::Config::parse("search corp.test. .\n").unwrap();
    assert_eq!(candidates("git", &config), ["git.corp.test", "git"]);
    assert_eq!(candidates("git.eu", &config), ["git.eu", "git.eu.corp.test"]);
}

#[test]
fn other_lookups_cannot_use_up_the_time_of_a_glance() {
    let resolver = Resolver::new();
    let found = crate::role::block_on(async {
        let mut busy = resolver.threads.acquire_many(MAX_LOOKUPS as u32).await.unwrap();
        // One thread comes free, and the lookup that is next in line keeps it. This name needs no name server.
        let free_one = async { drop(busy.split(1)) };
        tokio::join!(biased; resolver.glance("localhost"), resolver.thread(), free_one).0
    });
    assert!(found.unwrap().iter().any(IpAddr::is_loopback));
}
