//! Each traced call of x86-64, with where it has its arguments. Rules for the same call have the same handler.

use libc::*;
use rustix::io::Errno;

use super::Who::{All, Receivers, Users};
use super::attributes::{self, Use};
use super::ids::{self, Kind::Group, Kind::User};
use super::ipc::{self, Kind::Memory, Kind::Messages, Kind::Semaphores};
use super::{Rule, entries, metadata, open, privileges, processes, sockets};
use crate::bpf::FCHMODAT2;
use crate::bpf::Test::{AnyBit, NoneOf, NotNull, OneOf};
use crate::tracer::permissions::{READ, WRITE};

const CREATES: u32 = (O_CREAT | O_TMPFILE & !O_DIRECTORY) as u32;
const AT_SOCKET: (u32, crate::bpf::Test) = (1, OneOf(&[SOL_SOCKET as u32]));
const UNBLOCKABLE: crate::bpf::Test = OneOf(processes::UNBLOCKABLE);
/// The libc crate lacks it.
const F_SETSIG: u32 = 10;
/// A pid of 0 means the caller.
const ANOTHER: crate::bpf::Test = NoneOf(&[0]);
const NOFOLLOW: c_int = AT_SYMLINK_NOFOLLOW;

#[rustfmt::skip]
pub const RULES: &[Rule] = &[
    // Owners, modes and times.
    Rule(SYS_stat,       All,   &[], |c| metadata::stat(c, c.path(0)?, c.args[1])),
    Rule(SYS_lstat,      All,   &[], |c| metadata::stat(c, c.link(0)?, c.args[1])),
    Rule(SYS_fstat,      All,   &[], |c| metadata::stat(c, c.fd(0)?, c.args[1])),
    Rule(SYS_newfstatat, All,   &[], |c| metadata::stat(c, metadata::looked_at(c, c.int(3))?, c.args[2])),
    Rule(SYS_statx,      All,   &[], |c| metadata::statx(c, metadata::looked_at(c, c.int(2))?)),
    Rule(SYS_chown,      All,   &[], |c| metadata::chown(c, c.path(0)?, 1)),
    Rule(SYS_lchown,     All,   &[], |c| metadata::chown(c, c.link(0)?, 1)),
    Rule(SYS_fchown,     All,   &[], metadata::fchown),
    Rule(SYS_fchownat,   All,   &[], metadata::fchownat),
    Rule(SYS_chmod,      Users, &[], |c| metadata::chmod(c, c.path(0)?, 1)),
    Rule(SYS_fchmod,     Users, &[], |c| metadata::chmod(c, c.fd(0)?, 1)),
    Rule(SYS_fchmodat,   Users, &[], |c| metadata::chmod(c, c.at(0, 0)?, 2)),
    Rule(FCHMODAT2,      Users, &[], |c| metadata::chmod(c, c.at(0, c.int(3))?, 2)),
    Rule(SYS_utime,      All,   &[], |c| metadata::set_times(c, c.path(0)?, c.args[1] == 0)),
    Rule(SYS_utimes,     All,   &[], |c| metadata::set_times(c, c.path(0)?, c.args[1] == 0)),
    Rule(SYS_futimesat,  All,   &[], |c| metadata::set_times(c, metadata::timed(c, 0)?, c.args[2] == 0)),
    Rule(SYS_utimensat,  All,   &[], metadata::utimensat),

    // Opening, and other uses of a file.
    Rule(SYS_open,    All,   &[(1, AnyBit(CREATES))], |c| open::open(c, c.path(0)?, c.int(1))),
    Rule(SYS_open,    Users, &[],                     |c| open::open(c, c.path(0)?, c.int(1))),
    Rule(SYS_openat,  All,   &[(2, AnyBit(CREATES))], |c| open::open(c, c.at(0, 0)?, c.int(2))),
    Rule(SYS_openat,  Users, &[],                     |c| open::open(c, c.at(0, 0)?, c.int(2))),
    Rule(SYS_creat,   All,   &[],                     |c| open::open(c, c.path(0)?, O_CREAT | O_WRONLY | O_TRUNC)),
    // Programs do without it, as they do before Linux 5.6.
    Rule(SYS_openat2, All,   &[], |_| Err(Errno::NOSYS)),
    Rule(SYS_memfd_create,      Users, &[], |c| open::own_new_descriptor(c.credentials.owner())),
    Rule(SYS_ioctl,             All,   &[(1, OneOf(&[TIOCSPTLCK as u32]))], open::unlock_terminal),
    Rule(SYS_access,            Users, &[], |c| open::access(c, c.path(0)?, c.int(1), 0)),
    Rule(SYS_faccessat,         Users, &[], |c| open::access(c, c.at(0, 0)?, c.int(2), 0)),
    Rule(SYS_faccessat2,        Users, &[], |c| open::access(c, c.at(0, c.int(3))?, c.int(2), c.int(3))),
    Rule(SYS_truncate,          Users, &[], |c| open::truncate(c, c.path(0)?)),
    Rule(SYS_execve,            Users, &[], |c| open::execute(c, c.path(0)?)),
    Rule(SYS_execveat,          Users, &[], |c| open::execute(c, c.at(0, c.int(4))?)),
    Rule(SYS_chdir,             Users, &[], |c| open::enter(c, c.path(0)?)),
    Rule(SYS_fchdir,            Users, &[], |c| open::enter(c, c.fd(0)?)),
    Rule(SYS_chroot,            All,   &[], |c| open::chroot(c, c.path(0)?)),
    Rule(SYS_readlink,          Users, &[], |c| open::read_link(c, c.link(0)?)),
    Rule(SYS_readlinkat,        Users, &[], |c| open::read_link(c, c.at(0, NOFOLLOW | AT_EMPTY_PATH)?)),
    Rule(SYS_statfs,            Users, &[], |c| open::needs(c, c.path(0)?, 0)),
    Rule(SYS_inotify_add_watch, Users, &[], |c| open::needs(c, c.path(1)?.following(c.args[2] as u32 & IN_DONT_FOLLOW == 0), READ)),

    // The names in a folder.
    Rule(SYS_mkdir,     All,   &[], |c| entries::make(c, c.link(0)?)),
    Rule(SYS_mkdirat,   All,   &[], |c| entries::make(c, c.at(0, NOFOLLOW)?)),
    Rule(SYS_mknod,     All,   &[], |c| entries::make_leaf(c, c.link(0)?)),
    Rule(SYS_mknodat,   All,   &[], |c| entries::make_leaf(c, c.at(0, NOFOLLOW)?)),
    Rule(SYS_symlink,   All,   &[], |c| entries::make_leaf(c, c.link(1)?)),
    Rule(SYS_symlinkat, All,   &[], |c| entries::make_leaf(c, c.at(1, NOFOLLOW)?)),
    Rule(SYS_link,      Users, &[], |c| entries::link(c, c.link(0)?, c.link(1)?)),
    Rule(SYS_linkat,    Users, &[], |c| entries::link(c, c.at(0, c.int(4))?.following(c.int(4) & AT_SYMLINK_FOLLOW != 0), c.at(2, NOFOLLOW)?)),
    Rule(SYS_unlink,    Users, &[], |c| entries::remove(c, c.link(0)?, false)),
    Rule(SYS_rmdir,     Users, &[], |c| entries::remove(c, c.link(0)?, true)),
    Rule(SYS_unlinkat,  Users, &[], |c| entries::remove(c, c.at(0, NOFOLLOW)?, c.int(2) & AT_REMOVEDIR != 0)),
    Rule(SYS_rename,    Users, &[], |c| entries::rename(c, c.link(0)?, c.link(1)?, 0)),
    Rule(SYS_renameat,  Users, &[], |c| entries::rename(c, c.at(0, NOFOLLOW)?, c.at(2, NOFOLLOW)?, 0)),
    Rule(SYS_renameat2, Users, &[], |c| entries::rename(c, c.at(0, NOFOLLOW)?, c.at(2, NOFOLLOW)?, c.args[4] as u32)),

    // Extended attributes.
    Rule(SYS_listxattr,    All,   &[], |c| attributes::list(c, c.path(0)?)),
    Rule(SYS_llistxattr,   All,   &[], |c| attributes::list(c, c.link(0)?)),
    Rule(SYS_flistxattr,   All,   &[], |c| attributes::list(c, c.fd(0)?)),
    Rule(SYS_getxattr,     Users, &[], |c| attributes::check(c, c.path(0)?, Use::Get)),
    Rule(SYS_lgetxattr,    Users, &[], |c| attributes::check(c, c.link(0)?, Use::Get)),
    Rule(SYS_fgetxattr,    Users, &[], |c| attributes::check(c, c.fd(0)?, Use::Get)),
    Rule(SYS_setxattr,     All,   &[], |c| attributes::check(c, c.path(0)?, Use::Set)),
    Rule(SYS_lsetxattr,    All,   &[], |c| attributes::check(c, c.link(0)?, Use::Set)),
    Rule(SYS_fsetxattr,    All,   &[], |c| attributes::check(c, c.fd(0)?, Use::Set)),
    Rule(SYS_removexattr,  Users, &[], |c| attributes::check(c, c.path(0)?, Use::Remove)),
    Rule(SYS_lremovexattr, Users, &[], |c| attributes::check(c, c.link(0)?, Use::Remove)),
    Rule(SYS_fremovexattr, Users, &[], |c| attributes::check(c, c.fd(0)?, Use::Remove)),

    // Users and groups.
    Rule(SYS_getuid,    Users, &[], |c| ids::get(c.credentials.user.real)),
    Rule(SYS_geteuid,   Users, &[], |c| ids::get(c.credentials.user.effective)),
    Rule(SYS_getgid,    Users, &[], |c| ids::get(c.credentials.group.real)),
    Rule(SYS_getegid,   Users, &[], |c| ids::get(c.credentials.group.effective)),
    Rule(SYS_getresuid, Users, &[], |c| ids::get_all(c, c.credentials.user)),
    Rule(SYS_getresgid, Users, &[], |c| ids::get_all(c, c.credentials.group)),
    Rule(SYS_setuid,    All,   &[], |c| ids::set_one(c, User)),
    Rule(SYS_setgid,    All,   &[], |c| ids::set_one(c, Group)),
    Rule(SYS_setreuid,  All,   &[], |c| ids::set_two(c, User)),
    Rule(SYS_setregid,  All,   &[], |c| ids::set_two(c, Group)),
    Rule(SYS_setresuid, All,   &[], |c| ids::set_all(c, User)),
    Rule(SYS_setresgid, All,   &[], |c| ids::set_all(c, Group)),
    Rule(SYS_setfsuid,  All,   &[], |c| ids::set_for_files(c, User)),
    Rule(SYS_setfsgid,  All,   &[], |c| ids::set_for_files(c, Group)),
    Rule(SYS_getgroups, All,   &[], ids::get_groups),
    Rule(SYS_setgroups, All,   &[], ids::set_groups),

    // Capabilities, and the like.
    Rule(SYS_capget,  All, &[], privileges::get_capabilities),
    Rule(SYS_capset,  All, &[], privileges::set_capabilities),
    Rule(SYS_prctl,   All, &[(0, OneOf(privileges::OPTIONS))], privileges::prctl),
    Rule(SYS_seccomp, All, &[(0, OneOf(&[SECCOMP_SET_MODE_STRICT, SECCOMP_SET_MODE_FILTER]))], privileges::seccomp),

    // Other processes.
    Rule(SYS_ptrace,            All,   &[], |c| c.refuse("a debugger", Errno::PERM)),
    Rule(SYS_clone,             All,   &[(0, AnyBit(CLONE_UNTRACED as u32))], |c| c.refuse("a debugger", Errno::PERM)),
    Rule(SYS_kill,              All,   &[(1, UNBLOCKABLE)], processes::kill),
    Rule(SYS_kill,              Users, &[],                 processes::kill),
    Rule(SYS_tkill,             All,   &[(1, UNBLOCKABLE)], |c| processes::signal(c, c.int(0), c.int(1))),
    Rule(SYS_tkill,             Users, &[],                 |c| processes::signal(c, c.int(0), c.int(1))),
    Rule(SYS_tgkill,            All,   &[(2, UNBLOCKABLE)], |c| processes::signal(c, c.int(1), c.int(2))),
    Rule(SYS_tgkill,            Users, &[],                 |c| processes::signal(c, c.int(1), c.int(2))),
    Rule(SYS_rt_sigqueueinfo,   All,   &[(1, UNBLOCKABLE)], |c| processes::signal(c, c.int(0), c.int(1))),
    Rule(SYS_rt_sigqueueinfo,   Users, &[],                 |c| processes::signal(c, c.int(0), c.int(1))),
    Rule(SYS_rt_tgsigqueueinfo, All,   &[(2, UNBLOCKABLE)], |c| processes::signal(c, c.int(1), c.int(2))),
    Rule(SYS_rt_tgsigqueueinfo, Users, &[],                 |c| processes::signal(c, c.int(1), c.int(2))),
    Rule(SYS_pidfd_send_signal, All,   &[(1, UNBLOCKABLE)], processes::signal_by_descriptor),
    Rule(SYS_pidfd_send_signal, Users, &[],                 processes::signal_by_descriptor),
    Rule(SYS_fcntl,             All,   &[(1, OneOf(&[F_SETSIG])), (2, UNBLOCKABLE)], |_| Err(Errno::INVAL)),
    Rule(SYS_setpriority,       Users, &[(0, OneOf(&[PRIO_PROCESS as _])), (1, ANOTHER)], |c| processes::schedule(c, c.int(1))),
    Rule(SYS_sched_setaffinity, Users, &[(0, ANOTHER)], |c| processes::schedule(c, c.int(0))),
    Rule(SYS_process_vm_readv,  Users, &[], processes::reach_memory),
    Rule(SYS_process_vm_writev, Users, &[], processes::reach_memory),

    // Sockets.
    Rule(SYS_socket,     Users,     &[(0, OneOf(&[AF_INET as u32, AF_INET6 as u32])), (1, OneOf(sockets::RAW))], sockets::make_raw),
    Rule(SYS_bind,       All,       &[], sockets::bind),
    Rule(SYS_connect,    Users,     &[], sockets::connect),
    Rule(SYS_sendto,     Users,     &[(4, NotNull)], |c| sockets::send_to(c, c.args[4], c.int(5))),
    Rule(SYS_sendmsg,    Users,     &[], sockets::send_message),
    Rule(SYS_listen,     Users,     &[], sockets::note_ids),
    Rule(SYS_socketpair, Users,     &[], sockets::note_ids),
    Rule(SYS_getsockopt, All,       &[AT_SOCKET, (2, OneOf(&[SO_PEERCRED as u32, sockets::PEER_GROUPS as u32]))], sockets::get_peer),
    Rule(SYS_setsockopt, All,       &[AT_SOCKET, (2, OneOf(&[SO_PASSCRED as u32, SO_RCVTIMEO as u32, SO_SNDTIMEO as u32]))], sockets::set_option),
    Rule(SYS_recvmsg,    Receivers, &[], sockets::receive),

    // System V's shared memory, semaphores and queues.
    Rule(SYS_shmget,     All,   &[], |c| ipc::get(Memory, c.int(2))),
    Rule(SYS_semget,     All,   &[], |c| ipc::get(Semaphores, c.int(2))),
    Rule(SYS_msgget,     All,   &[], |c| ipc::get(Messages, c.int(1))),
    Rule(SYS_shmctl,     All,   &[], |c| ipc::control(c, Memory, c.int(1), c.args[2])),
    Rule(SYS_semctl,     All,   &[], |c| ipc::control(c, Semaphores, c.int(2), c.args[3])),
    Rule(SYS_msgctl,     All,   &[], |c| ipc::control(c, Messages, c.int(1), c.args[2])),
    Rule(SYS_shmat,      Users, &[], |c| ipc::needs(c, Memory, if c.int(2) & SHM_RDONLY == 0 { READ | WRITE } else { READ })),
    Rule(SYS_semop,      Users, &[], |c| ipc::needs(c, Semaphores, WRITE)),
    Rule(SYS_semtimedop, Users, &[], |c| ipc::needs(c, Semaphores, WRITE)),
    Rule(SYS_msgsnd,     Users, &[], |c| ipc::needs(c, Messages, WRITE)),
    Rule(SYS_msgrcv,     Users, &[], |c| ipc::needs(c, Messages, READ)),
];
