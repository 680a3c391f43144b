//! The system calls of 32-bit x86 programs, which have numbers of their own.

use libc::c_long;

use crate::bpf::{Filter, Test};

pub const AUDIT_ARCH: u32 = 0x4000_0003;
const SOCKETCALL: c_long = 102;
/// The first arguments of `socketcall` that stand for `socket` and `socketpair`.
const NEW_SOCKETS: [u32; 2] = [1, 8];

/// The calls that do what the native `call` does. The arguments that a rule looks at are in the same places.
pub fn numbers(call: c_long) -> Vec<c_long> {
    let numbers: &[c_long] = match call {
        424.. => return vec![call],
        libc::SYS_acct => &[51],
        libc::SYS_add_key => &[286],
        libc::SYS_bpf => &[357],
        libc::SYS_clock_settime => &[264, 404],
        libc::SYS_clone => &[120],
        libc::SYS_delete_module => &[129],
        libc::SYS_fanotify_init => &[338],
        libc::SYS_fcntl => &[55, 221],
        libc::SYS_finit_module => &[350],
        libc::SYS_init_module => &[128],
        libc::SYS_ioctl => &[54],
        libc::SYS_ioperm => &[101],
        libc::SYS_iopl => &[110],
        libc::SYS_ioprio_set => &[289],
        libc::SYS_kexec_file_load => &[],
        libc::SYS_kexec_load => &[283],
        libc::SYS_keyctl => &[288],
        libc::SYS_migrate_pages => &[294],
        libc::SYS_modify_ldt => &[123],
        libc::SYS_mount => &[21],
        libc::SYS_move_pages => &[317],
        libc::SYS_open_by_handle_at => &[342],
        libc::SYS_perf_event_open => &[336],
        libc::SYS_pivot_root => &[217],
        libc::SYS_prlimit64 => &[340],
        libc::SYS_quotactl => &[131],
        libc::SYS_reboot => &[88],
        libc::SYS_request_key => &[287],
        libc::SYS_sched_setaffinity => &[241],
        libc::SYS_sched_setattr => &[351],
        libc::SYS_sched_setscheduler => &[156],
        libc::SYS_setns => &[346],
        libc::SYS_setpriority => &[97],
        libc::SYS_settimeofday => &[25, 79],
        libc::SYS_socket => &[359],
        libc::SYS_socketpair => &[360],
        libc::SYS_splice => &[313],
        libc::SYS_swapoff => &[115],
        libc::SYS_swapon => &[87],
        libc::SYS_syslog => &[103],
        libc::SYS_umount2 => &[22, 52],
        libc::SYS_unshare => &[310],
        libc::SYS_uselib => &[86],
        libc::SYS_userfaultfd => &[374],
        _ => panic!("a rule names the call {call}, whose number on i386 is not known"),
    };
    numbers.into()
}

/// `socketcall` has a new socket's family in memory, where a filter cannot read it.
pub fn refuse_unseen_sockets(filter: &mut Filter) {
    filter.refuse_number(SOCKETCALL, &[(0, Test::OneOf(&NEW_SOCKETS))], libc::ENOSYS);
}
