//! The seccomp filter of the `namespace` and `bwrap` backends.
//!
//! It refuses the calls that reach beyond the namespaces, and those with a record of kernel bugs
//! that ordinary tools do without. A call newer than this list is refused as unknown, so the set
//! that is allowed never grows with the kernel.
//!
//! The program is assembled here, as filter libraries give one verdict for all matches, and cannot
//! compare a call's number with a bound.

use libc::{c_int, c_long, sock_filter};

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;
#[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")))]
compile_error!("the seccomp filter knows only x86-64 and little-endian AArch64");

/// `mseal`, of Linux 6.10. The numbers of the x32 ABI are all above it too.
const NEWEST_CALL: u32 = 462;
/// From 424 on, the numbers are the same on every architecture.
const FCHMODAT2: c_long = 452;

const FORBIDDEN: &[c_long] = &[
    // Mounts and namespaces.
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_chroot,
    libc::SYS_open_tree,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_setns,
    libc::SYS_open_by_handle_at,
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
    libc::SYS_kexec_file_load,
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

/// Their arguments lie in memory, which a filter cannot read. Told that the kernel lacks them,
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

/// Of the others, some lead out of any network namespace (`AF_VSOCK`), and most load a module.
const SOCKET_FAMILIES: &[u32] =
    &[libc::AF_UNIX as u32, libc::AF_INET as u32, libc::AF_INET6 as u32, libc::AF_NETLINK as u32];

/// With `no_set_id`, no file can be given a set-user-id or set-group-id mode either. That is for a
/// workload that writes to a folder as its owner, who may be root.
pub fn filter(no_set_id: bool) -> Vec<sock_filter> {
    use Test::{AnyBit, NoneOf, OneOf};
    let mut filter = Filter::new();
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
    }
    // Typing into a terminal on behalf of its user.
    let injections = [libc::TIOCSTI as u32, libc::TIOCLINUX as u32];
    filter.refuse(libc::SYS_ioctl, &[(1, OneOf(&injections))], libc::EPERM);
    // The limits of another process: those of the guest could be lowered until it died of them.
    filter.refuse(libc::SYS_prlimit64, &[(0, NoneOf(&[0])), (2, Test::NotNull)], libc::EPERM);
    if no_set_id {
        refuse_set_id(&mut filter);
    }
    filter.finish()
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
    filter.refuse(libc::SYS_openat2, &[], libc::ENOSYS);
}

/// A test of one argument. All but `NotNull` look at its low 32 bits alone, as the kernel does for
/// these calls: a comparison of all 64 could be dodged with junk in the high ones.
#[derive(Clone, Copy)]
enum Test<'a> {
    AnyBit(u32),
    OneOf(&'a [u32]),
    NoneOf(&'a [u32]),
    NotNull,
}

/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

const ALLOW: sock_filter = verdict(libc::SECCOMP_RET_ALLOW);

struct Filter(Vec<sock_filter>);

impl Filter {
    fn new() -> Self {
        Self(vec![
            // Another ABI has other numbers, so none of the rules would mean anything.
            load(ARCH),
            jump(libc::BPF_JEQ, AUDIT_ARCH, 1, 0),
            verdict(libc::SECCOMP_RET_KILL_PROCESS),
            load(NUMBER),
            jump(libc::BPF_JGT, NEWEST_CALL, 0, 1),
            error(libc::ENOSYS),
        ])
    }

    /// Fails `call` with `errno` if all of `tests` hold, and allows it otherwise.
    fn refuse(&mut self, call: c_long, tests: &[(u32, Test)], errno: c_int) {
        let mut body = Vec::new();
        // Each test jumps over the `ALLOW` that follows it if it holds.
        for (argument, test) in tests {
            let low_half = ARGUMENTS + 8 * argument;
            body.push(load(low_half));
            match test {
                Test::AnyBit(bits) => body.push(jump(libc::BPF_JSET, *bits, 1, 0)),
                Test::OneOf(values) => body.extend(
                    (values.iter().zip((1..=values.len()).rev()))
                        .map(|(value, past_allow)| jump(libc::BPF_JEQ, *value, past_allow, 0)),
                ),
                Test::NoneOf(values) => body.extend(
                    (values.iter().zip((0..values.len()).rev())).map(|(value, to_allow)| {
                        jump(libc::BPF_JEQ, *value, to_allow, (to_allow == 0).into())
                    }),
                ),
                Test::NotNull => body.extend([
                    jump(libc::BPF_JEQ, 0, 0, 3),
                    load(low_half + 4),
                    jump(libc::BPF_JEQ, 0, 0, 1),
                ]),
            }
            body.push(ALLOW);
        }
        body.push(error(errno));
        self.0.push(jump(libc::BPF_JEQ, call as u32, 0, body.len()));
        self.0.extend(body);
    }

    fn finish(mut self) -> Vec<sock_filter> {
        self.0.push(ALLOW);
        self.0
    }
}

const fn load(offset: u32) -> sock_filter {
    sock_filter {
        code: (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS) as u16,
        jt: 0,
        jf: 0,
        k: offset,
    }
}

/// Skips `if_true` or `if_false` instructions.
const fn jump(comparison: u32, value: u32, if_true: usize, if_false: usize) -> sock_filter {
    let code = (libc::BPF_JMP | comparison | libc::BPF_K) as u16;
    sock_filter { code, jt: if_true as u8, jf: if_false as u8, k: value }
}

const fn verdict(action: u32) -> sock_filter {
    sock_filter { code: (libc::BPF_RET | libc::BPF_K) as u16, jt: 0, jf: 0, k: action }
}

const fn error(errno: c_int) -> sock_filter {
    verdict(libc::SECCOMP_RET_ERRNO | errno as u32)
}
