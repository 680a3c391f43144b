//! The seccomp filter of every confined guest. In a container it lies on top of the engine's.
//!
//! It refuses the calls that reach beyond the namespaces, and those with a record of kernel bugs
//! that ordinary tools do without. A call newer than this list is refused as unknown, so the set
//! that is allowed never grows with the kernel.

use libc::{c_int, c_long, sock_filter};

use crate::bpf::{self, AUDIT_ARCH, FCHMODAT2, Filter, NEWEST_CALL, Test};

/// The libc crate lacks it for musl on AArch64.
const KEXEC_FILE_LOAD: c_long = if cfg!(target_arch = "x86_64") { 320 } else { 294 };
const SENDFILE: c_long = if cfg!(target_arch = "x86_64") { 40 } else { 71 };

/// A kind of lease, since Linux 6.19.
const F_SETDELEG: u32 = 1040;
const PRIO_USER: u32 = 2;
const IOPRIO_WHO_USER: u32 = 3;

const FORBIDDEN: &[c_long] = &[
    // Mounts and namespaces.
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_setns,
    libc::SYS_open_by_handle_at,
    // Some kernels let it take descriptors from a child of the guest that is exiting.
    libc::SYS_pidfd_getfd,
    // State that no namespace separates.
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_syslog,
    libc::SYS_acct,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    libc::SYS_settimeofday,
    libc::SYS_clock_settime,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_reboot,
    libc::SYS_kexec_load,
    KEXEC_FILE_LOAD,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    // Large parts of the kernel that exploits favour.
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_fanotify_init,
    libc::SYS_move_pages,
    libc::SYS_migrate_pages,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_modify_ldt,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_iopl,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_ioperm,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_uselib,
];

/// Calls whose arguments lie in memory, which a filter cannot read. Told that the kernel lacks them,
/// programs fall back to older calls.
const HIDDEN: &[c_long] = &[
    libc::SYS_clone3,
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
];

const NEW_NAMESPACES: c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

/// The allowed families. Of the others, `AF_VSOCK` leaves any network namespace, and most load a module.
const SOCKET_FAMILIES: &[u32] =
    &[libc::AF_UNIX as u32, libc::AF_INET as u32, libc::AF_INET6 as u32, libc::AF_NETLINK as u32];

/// The obsolete `SOCK_PACKET`, with each set of flags. It turns a socket of `AF_INET` into one of `AF_PACKET`.
const PACKET_TYPES: [u32; 4] = {
    let (packet, cloexec, nonblock) = (10, libc::SOCK_CLOEXEC as u32, libc::SOCK_NONBLOCK as u32);
    [packet, packet | cloexec, packet | nonblock, packet | cloexec | nonblock]
};

/// What the filter knows of the guest, which runs under it too.
pub struct Guest {
    /// Those that must never be starved.
    pub threads: [u32; 2],
    /// The length that its own calls to `splice` name, if it makes any.
    pub splice_key: Option<u64>,
}

/// With `no_set_id`, no file can be
/// given a set-user-id or set-group-id mode either. That is for a workload that writes to a folder
/// as its owner, who may be root.
///
/// A workload with a `system` of its own also gets `chroot`, `sendfile` and 32-bit programs, as in Docker.
pub fn filter(guest: &Guest, no_set_id: bool, system: bool) -> Vec<sock_filter> {
    let mut native = Filter::new(AUDIT_ARCH, NEWEST_CALL, |call| vec![call]);
    add_rules(&mut native, guest);
    if !system {
        native.refuse(libc::SYS_chroot, &[], libc::EPERM);
        // With no offset it can read a socket, and holds its pipe's lock while it waits. Here the guest uses its
        // pipes on its main thread.
        native.refuse(SENDFILE, &[(2, Test::Null)], libc::EINVAL);
        refuse_lent_pages(&mut native);
        refuse_other_owners(&mut native);
    }
    if no_set_id {
        refuse_set_id(&mut native);
    }
    let compat = (system && !no_set_id).then(|| for_32_bits(guest)).flatten();
    bpf::program([native].into_iter().chain(compat).collect(), libc::SECCOMP_RET_KILL_PROCESS)
}

#[cfg(target_arch = "x86_64")]
fn for_32_bits(guest: &Guest) -> Option<Filter> {
    use super::i386;
    let mut filter = Filter::new(i386::AUDIT_ARCH, NEWEST_CALL, i386::numbers);
    add_rules(&mut filter, guest);
    i386::refuse_unseen_sockets(&mut filter);
    Some(filter)
}

#[cfg(not(target_arch = "x86_64"))]
fn for_32_bits(_guest: &Guest) -> Option<Filter> {
    None
}

/// The rules for every workload and every ABI.
fn add_rules(filter: &mut Filter, guest: &Guest) {
    use Test::{AnyBit, NoneOf, OneOf};
    for call in FORBIDDEN {
        filter.refuse(*call, &[], libc::EPERM);
    }
    for call in HIDDEN {
        filter.refuse(*call, &[], libc::ENOSYS);
    }
    for call in [libc::SYS_clone, libc::SYS_unshare] {
        filter.refuse(call, &[(0, AnyBit(NEW_NAMESPACES as u32))], libc::EPERM);
    }
    for call in [libc::SYS_socket, libc::SYS_socketpair] {
        filter.refuse(call, &[(0, NoneOf(SOCKET_FAMILIES))], libc::EAFNOSUPPORT);
        filter.refuse(call, &[(1, OneOf(&PACKET_TYPES))], libc::EAFNOSUPPORT);
    }
    // Typing into a terminal on behalf of its user.
    let injections = [libc::TIOCSTI as u32, libc::TIOCLINUX as u32];
    filter.refuse(libc::SYS_ioctl, &[(1, OneOf(&injections))], libc::EPERM);
    protect_guest(filter, guest);
}

/// Refuses the calls that could harm the guest. They ask only for its user id, which the workload has.
fn protect_guest(filter: &mut Filter, Guest { threads, splice_key }: &Guest) {
    use Test::{IsNot, NoneOf, NotNull, Null, OneOf};
    // The guest's limits could be lowered until it died of them, through the id of any of its threads.
    filter.refuse(libc::SYS_prlimit64, &[(0, NoneOf(&[0])), (2, NotNull)], libc::EPERM);

    // The guest could be starved of processor or disk time.
    let guest = OneOf(threads);
    for call in [libc::SYS_sched_setscheduler, libc::SYS_sched_setattr, libc::SYS_sched_setaffinity]
    {
        filter.refuse(call, &[(0, guest)], libc::EPERM);
    }
    for (call, whole_user) in
        [(libc::SYS_setpriority, PRIO_USER), (libc::SYS_ioprio_set, IOPRIO_WHO_USER)]
    {
        filter.refuse(call, &[(1, guest)], libc::EPERM);
        filter.refuse(call, &[(0, OneOf(&[whole_user]))], libc::EPERM);
    }

    // The guest could be blocked. A splice from a pipe holds a file's lock while it waits, and through that a
    // folder's, in which the guest may look for a program; and a lease holds up whoever opens the file. After
    // `EINVAL`, programs do without.
    let is_foreign = splice_key.map(|key| (4, IsNot(key)));
    filter.refuse(
        libc::SYS_splice,
        &Vec::from_iter([(1, Null)].into_iter().chain(is_foreign)),
        libc::EINVAL,
    );
    let leases = [libc::F_SETLEASE as u32, F_SETDELEG];
    filter.refuse(libc::SYS_fcntl, &[(1, OneOf(&leases))], libc::EINVAL);
}

/// These calls lend pages to a pipe, which their owner may change before they are read. Output reaches the host with
/// no copy, and so up to 2 MiB later than through a plain pipe.
fn refuse_lent_pages(filter: &mut Filter) {
    filter.refuse(libc::SYS_vmsplice, &[], libc::ENOSYS);
    // A terminal, or a file that is appended to, gives the same error. Programs then use `write`.
    for (call, to) in [(SENDFILE, 0), (libc::SYS_tee, 1), (libc::SYS_splice, 2)] {
        filter.refuse(call, &[(to, Test::OneOf(&[1, 2]))], libc::EINVAL);
    }
}

/// The kernel answers `EINVAL` for an id that is not mapped. On a host that is `EPERM`, which `fakeroot` counts on.
fn refuse_other_owners(filter: &mut Filter) {
    let (uid, gid) = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    let calls = [
        (libc::SYS_fchown, 1),
        (libc::SYS_fchownat, 2),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chown, 1),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_lchown, 1),
    ];
    for (call, owner) in calls.into_iter().filter(|_| uid != 0) {
        filter.refuse(call, &[(owner, Test::NoneOf(&[uid, u32::MAX]))], libc::EPERM);
        filter.refuse(call, &[(owner + 1, Test::NoneOf(&[gid, u32::MAX]))], libc::EPERM);
    }
}

fn refuse_set_id(filter: &mut Filter) {
    let set_id = Test::AnyBit(libc::S_ISUID | libc::S_ISGID);
    let creates = Test::AnyBit((libc::O_CREAT | libc::O_TMPFILE & !libc::O_DIRECTORY) as u32);
    let mode_arguments = [
        (libc::SYS_fchmod, 1),
        (libc::SYS_fchmodat, 2),
        (FCHMODAT2, 2),
        (libc::SYS_mknodat, 2),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_chmod, 1),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_creat, 1),
        #[cfg(target_arch = "x86_64")]
        (libc::SYS_mknod, 1),
    ];
    for (call, mode) in mode_arguments {
        filter.refuse(call, &[(mode, set_id)], libc::EPERM);
    }
    filter.refuse(libc::SYS_openat, &[(2, creates), (3, set_id)], libc::EPERM);
    #[cfg(target_arch = "x86_64")]
    filter.refuse(libc::SYS_open, &[(1, creates), (2, set_id)], libc::EPERM);
    // Its mode lies in memory, out of a filter's sight.
    filter.refuse(libc::SYS_openat2, &[], libc::ENOSYS);
}
