//! The interfaces of this network namespace.

use std::ffi::{c_int, c_ulong};
use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{AddressFamily, SocketType};

use super::check;

/// Gets or sets an interface's flags. The kernel takes these requests on a socket of any family.
fn flags_request(request: c_ulong, name: &str, flags: c_int) -> io::Result<c_int> {
    let socket = rustix::net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    for (to, byte) in ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *to = byte as _;
    }
    let mut ifreq =
        libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags as _ } };
    // SAFETY: both requests that are made here read or write one `ifreq`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &mut ifreq) })?;
    // SAFETY: both leave the union holding flags.
    Ok(unsafe { ifreq.ifr_ifru.ifru_flags }.into())
}

pub fn set_interface(name: &str, is_up: bool) -> io::Result<()> {
    let flags = if is_up { libc::IFF_UP | libc::IFF_RUNNING } else { 0 };
    flags_request(libc::SIOCSIFFLAGS, name, flags).map(drop)
}

/// The names of the interfaces that are up, but for the loopback.
pub fn live_interfaces() -> io::Result<Vec<String>> {
    let table = std::fs::read_to_string("/proc/net/dev")?;
    let mut live = Vec::new();
    for name in table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim())) {
        let flags = flags_request(libc::SIOCGIFFLAGS, name, 0)?;
        if flags & (libc::IFF_UP | libc::IFF_LOOPBACK) == libc::IFF_UP {
            live.push(name.into());
        }
    }
    Ok(live)
}
