//! The units that `/proc` counts in. Before Linux 6.4, rustix reads them from `/proc/self/auxv` and panics if it
//! cannot, as in a guest that is not dumpable. Libc has them from the program's start.

fn sysconf(name: libc::c_int) -> u64 {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(name) as u64 }
}

pub fn page_size() -> u64 {
    sysconf(libc::_SC_PAGESIZE)
}

pub fn ticks_per_second() -> u64 {
    sysconf(libc::_SC_CLK_TCK)
}
