//! The calls that are traced, and who is stopped for each.
//!
//! A stop costs many times what most calls do. So root, for whom the kernel's own checks are right, is stopped only
//! where an owner shows or is given. A process gets the filter for the rest when it first becomes someone else.

mod attributes;
mod entries;
mod ids;
mod ipc;
mod metadata;
mod open;
mod privileges;
mod processes;
mod sockets;
mod table;

use std::sync::LazyLock;

use libc::{c_long, sock_filter};
use rustix::io::Errno;

use super::call::{Call, Outcome};
use crate::bpf::{self, AUDIT_ARCH, Filter, NEWEST_CALL, Test};

pub use ipc::Objects;
pub use sockets::Sockets;
use table::RULES;

type Handler = fn(&mut Call) -> Outcome;

/// Who is stopped for a call.
#[derive(Clone, Copy, PartialEq)]
enum Who {
    All,
    /// Those who are not plain root.
    Users,
    /// Those who have asked for their senders' ids.
    Receivers,
}

/// A call, who is stopped for it if its arguments pass the tests, and what is done then.
struct Rule(c_long, Who, &'static [(u32, Test<'static>)], Handler);

/// The filters that a thread can get besides the first.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Filters {
    pub user: bool,
    pub receiver: bool,
}

impl Filters {
    const ALL: Self = Self { user: true, receiver: true };

    pub fn with(self, other: Self) -> Self {
        Self { user: self.user || other.user, receiver: self.receiver || other.receiver }
    }
}

/// The filter that the guest installs, and so every process has.
pub fn first_filter() -> Vec<sock_filter> {
    bpf::program(vec![filter(|who| who == Who::All)], libc::SECCOMP_RET_TRACE)
}

pub fn filter_for(wanted: Filters, present: Filters) -> Vec<sock_filter> {
    let is_missing = |who| match who {
        Who::All => false,
        Who::Users => wanted.user && !present.user,
        Who::Receivers => wanted.receiver && !present.receiver,
    };
    bpf::program(vec![filter(is_missing)], libc::SECCOMP_RET_ALLOW)
}

fn filter(is_for: impl Fn(Who) -> bool) -> Filter {
    let mut filter = Filter::new(AUDIT_ARCH, NEWEST_CALL, |call| vec![call]);
    for Rule(call, _, tests, _) in RULES.iter().filter(|rule| is_for(rule.1)) {
        filter.trace(*call, tests);
    }
    filter
}

pub fn handler(call: c_long) -> Handler {
    // As for a filter of the workload's own that asks for a tracer, and finds none.
    const UNKNOWN: Handler = |_| Err(Errno::NOSYS);
    static BY_NUMBER: LazyLock<Vec<Handler>> = LazyLock::new(|| {
        let mut handlers = vec![UNKNOWN; NEWEST_CALL as usize + 1];
        RULES.iter().for_each(|rule| handlers[rule.0 as usize] = rule.3);
        handlers
    });
    BY_NUMBER.get(call as usize).copied().unwrap_or(UNKNOWN)
}
