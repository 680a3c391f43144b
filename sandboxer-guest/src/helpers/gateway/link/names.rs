//! Which name a workload was given each address for.
//!
//! A name that is listed, or is for an upstream proxy, gets a made-up address. A connection to that
//! is one to the name, and to no other that shares a server with it.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;

/// RFC 2544 keeps this block for benchmarks.
const MADE_UP: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);
/// Beyond this many, the oldest is forgotten.
const CAPACITY: usize = 8192;

#[derive(Default)]
pub struct Names {
    pub made_up: Table,
    pub real: Table,
}

#[derive(Default)]
pub struct Table {
    names: HashMap<IpAddr, String>,
    oldest_first: VecDeque<IpAddr>,
}

impl Table {
    pub fn get(&self, address: IpAddr) -> Option<&String> {
        self.names.get(&address)
    }

    pub fn insert(&mut self, address: IpAddr, name: &str) {
        if self.names.insert(address, name.into()).is_none() {
            self.oldest_first.push_back(address);
        }
        if self.oldest_first.len() > CAPACITY
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.names.remove(&oldest);
        }
    }
}

impl Names {
    /// The address comes from a hash, so one that a client has kept seldom passes to another name.
    pub fn make_up(&mut self, name: &str) -> Ipv4Addr {
        let mut hasher = DefaultHasher::new();
        loop {
            name.hash(&mut hasher);
            let bits = hasher.finish() as u32 & MADE_UP.hostmask().to_bits();
            let address = Ipv4Addr::from_bits(MADE_UP.network().to_bits() | bits);
            if self.made_up.get(address.into()).is_none_or(|known| known == name) {
                self.made_up.insert(address.into(), name);
                return address;
            }
        }
    }
}

#[test]
fn each_name_has_an_address_of_its_own_and_the_table_is_bounded() {
    let mut names = Names::default();
    for number in 0..3 * CAPACITY {
        let name = format!("{number}.example");
        let address = names.make_up(&name);
        assert!(MADE_UP.contains(&address));
        assert_eq!(names.made_up.get(address.into()), Some(&name));
    }
    assert_eq!(names.made_up.names.len(), CAPACITY);
}
