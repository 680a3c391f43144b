//! What host and guest say to each other, encoded with postcard.
//!
//! Postcard numbers variants and fields by position: any change here but a new last variant needs a
//! new [`VERSION`](super::VERSION).

use std::ffi::OsString;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Entry, Mtime, ProcessAction, ProcessInfo, Query, Spawn};
use crate::cgroup::Limits;
use crate::error::Fault;

/// How long a guest keeps a pause for a host that says nothing.
pub const PAUSE_LEASE: Duration = Duration::from_secs(15);

/// Opens a stream. The guest may end any exchange with [`Message::Failed`].
///
/// Relative paths start at the claimed working directory.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Request {
    /// The first request that a guest takes. Guest: `Done`. Host, once the sandbox is fit for use:
    /// `Ready`. Guest: `Done`. If the stream ends before that, so does the guest, which is what
    /// undoes a create that was cancelled or killed.
    Claim(Claim),
    /// Moves the expiry to this long from now. Guest: `Done`.
    SetTtl(Duration),
    /// Ends the guest and everything in the sandbox. There is no answer.
    Stop,
    /// Host: `Data` for stdin, then `Done`. Guest: `Queued` and `Started` if it had to wait for the
    /// slot; `Data` and `Stderr`, with `Paused` and `Resumed` around each pause; `Exited`. An
    /// interrupt or a close kills the command's process tree.
    Exec(Exec),
    /// See [`FileAction`].
    File(FileCall),
    /// Asks what holds where the guest runs, which needs no claim. Guest: `Probe`.
    Probe,
    /// Stops every process, and holds back new commands and writes. Guest: `Done`, once all are
    /// still. Host: `KeepAlive` from the start, well within every [`PAUSE_LEASE`]; then `Done`. Guest:
    /// `Done`, which says that the pause held until then. It also ends with the stream.
    Pause,
    /// Guest: `Process`, once it runs.
    Spawn(Spawn),
    /// Guest: a `Process` for each, then `Done`.
    Processes,
    /// See [`ProcessAction`].
    Process(u64, ProcessAction),
    /// Makes a member a driver, with the account that they had before a restart, if they had one.
    /// Guest: `Account`.
    Grant(String, Option<String>),
    /// Takes back a grant, and ends what the member started. Guest: `Done`.
    Revoke(String),
    /// A request of a member's, who must be a driver. Unless it names an account, it acts as theirs.
    As(String, Box<Request>),
    /// Connects to a port of the sandbox's loopback. Guest: `Done`. Then a [tunnel](super::tunnel).
    Connect(u16),
    /// Asks for the next connection to a port that `Listen` has opened. Guest: `Accepted`. Then a tunnel.
    Accept,
    /// Asks for a second connection, for a host that can take a descriptor out of the guest. Guest:
    /// `Descriptor`. Host, once it has that: `Done`. The connection lasts no longer than this stream.
    Shortcut,
    /// Asks where the workload's own folders are. Guest: `Folders`.
    Folders,
    /// Ends every process, and holds back new commands and file calls until the stream ends. Guest:
    /// `Done`, once all are gone.
    Clear,
    /// Gives each of these folders other contents, as root where there is one, while the workload stands
    /// still. Guest: the [tree](crate::tree) that each holds. Host: the tree that each is to hold. The
    /// guest then ends every process, swaps the trees, and sends `Done`.
    Replace(Vec<OsString>),
    /// As `Clear`, but each process first gets `SIGTERM` and a short grace.
    Terminate,
    /// As `Exec`, for a command of sandboxer's own. It takes no slot, so it runs beside the workload's.
    Upkeep(Exec),
    /// Removes from the workspace the unfinished files that a killed guest left. Guest: `Done`.
    Tidy,
    /// Readies the sandbox for its gateway. Guest: `Done`.
    Listen(Listen),
    /// Lets a sandbox that is ready outlive its creator. No shim hears of it. Guest: `Done`.
    Detach,
    /// Starts a kept shell. Guest: `Shell`. It lasts until the stream ends, or is interrupted. Guest: `Done`.
    Shell(Exec),
    /// As `Exec`, in that shell. The one item of `argv` is the command's text.
    Run(u64, Exec),
}

/// A call on one path.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct FileCall {
    pub path: OsString,
    pub action: FileAction,
    /// The account to act as, if not the workload's.
    pub user: Option<String>,
}

/// What a [`FileCall`] does, and how its exchange goes.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum FileAction {
    /// Guest: `Data`, then `Done`.
    Read { max_bytes: u64, offset: u64, length: Option<u64> },
    /// Host: `Data`, then `Done`. Guest: `Done`.
    Write { mode: Option<u32> },
    /// Guest: `Done`.
    Remove { recursive: bool },
    /// Guest: an `Info` for each entry, then `Done`.
    List,
    /// Guest: `Info`.
    Stat,
    /// Host: a [tree](crate::tree). Guest: `Done`.
    Upload,
    /// Guest: a [tree](crate::tree).
    Download,
    /// Gives the tree to the workload's account, which is looked up afresh. Guest: `Done`.
    HandOver,
    /// Gives the tree to root. Guest: `Done`.
    TakeOver,
    /// As `Download`, but what may not be read is named and left out. Mounts are left out too, unless
    /// this is the working directory.
    Capture,
    /// As `Upload`, but what is made belongs to the workload's account.
    Restore,
    /// Gives the folders and files at these paths below it these modes, in order. Guest: `Done`.
    SetModes(Vec<(Vec<u8>, u32)>),
    /// Guest: an [answer](crate::tree::inventory).
    Ask(Query),
    /// Changes the folder, all or nothing. Host: as `Data`, a bundle whose index is the plan of an apply; then
    /// `Done`. Guest: `Done`.
    Apply,
}

impl FileAction {
    /// Whether it has to wait while the sandbox is paused.
    pub fn writes(&self) -> bool {
        use FileAction::*;
        matches!(
            self,
            Write { .. }
                | Remove { .. }
                | Upload
                | Apply
                | Restore
                | SetModes(_)
                | HandOver
                | TakeOver
        )
    }
}

/// The settings that hold for the whole life of a guest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    /// Where commands start.
    pub workdir: OsString,
    /// Added to the guest's own environment for every command; `$PATH` expands in a value.
    pub env: Vec<(String, String)>,
    /// How many commands may run at once.
    pub slots: u32,
    /// Whether a command waits for a slot, or is refused.
    pub wait_for_slot: bool,
    /// How many background processes may run at once.
    pub background: u32,
    /// Background processes are numbered from the one after this.
    pub last_process: u64,
    /// For a step of a build: the guest adds no file to the system, and no variable but `PATH` and `HOME`.
    pub is_bare: bool,
    /// Certificates that its commands are to trust.
    pub trust: Option<Trust>,
    /// How long the guest waits for [`Message::Ready`].
    pub deadline: Duration,
    /// What the sandbox is held to, so that the guest can outlast a workload that uses it all.
    pub limits: Limits,
    /// Those of `limits` that no cgroup holds, and that the guest is to.
    pub polled: Limits,
    /// The bytes of free disk below which it ends the commands that go on writing.
    pub min_free_disk: Option<u64>,
    /// Whether the kernel is to end its commands before other programs when memory runs out.
    pub expendable: bool,
    /// For a guest that is root in a system of its own. Without it, commands run as the guest.
    pub workload_user: Option<WorkloadUser>,
}

/// How a workload is to reach its gateway.
#[derive(Debug, Serialize, Deserialize)]
pub struct Listen {
    /// Ports to open on the loopback.
    pub host_ports: Vec<u16>,
    /// Whether to open one for the HTTP proxy too, and tell later commands of it.
    pub has_proxy: bool,
    /// Whether the sandbox has an interface, and so a name server.
    pub has_interface: bool,
    /// The names and addresses that commands are to reach with no proxy, besides its own.
    pub peers: Vec<String>,
}

/// Where distributions keep the certificates that they trust.
pub const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// Certificates, in PEM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trust {
    /// Those of the profile.
    pub added: String,
    /// Those of the host, for a system that has none of the [`SYSTEM_BUNDLES`].
    pub fallback: String,
}

/// The accounts of a sandbox whose guest is root. Each account is `NAME`, `UID`, `NAME:GROUP` or `UID:GID`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkloadUser {
    /// The account that the image names, for which its `HOME` is meant.
    pub image_user: String,
    /// The workload's account, which is made if it is missing.
    pub user: String,
}

/// What a guest finds around itself. It is asked before any workload has run, and so believed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probe {
    /// The limits on its cgroups.
    pub limits: Limits,
    /// The size of its root filesystem.
    pub disk: u64,
    /// Whether what is written to its root stays within gVisor, where the engine cannot see or keep it.
    pub hides_writes: bool,
    /// The size of its `/dev/shm`, if that is in memory.
    pub shm: Option<u64>,
    /// The `RLIMIT_NPROC` that it gives its commands, if it lowers that.
    pub max_processes: Option<u64>,
    /// Whether it is PID 1, and no workload can get the capability to trace it.
    pub is_protected: bool,
    /// Whether its system calls are filtered, by itself or by what started it.
    pub has_seccomp: bool,
    /// Whether no interface but the loopback is up, and no workload can raise one.
    pub is_offline: bool,
    /// In a pod: the user and the group that its shim runs as, which are the image's own.
    pub neighbour: Option<(u32, u32)>,
    /// The id of its kernel's boot, and the inode of its pid namespace.
    pub pid_scope: Option<(String, u64)>,
    /// The time on its machine's clock, since 1970.
    pub now: Duration,
}

/// A command to run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Exec {
    pub argv: Vec<OsString>,
    pub cwd: Option<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// Whether the host sends stdin. If not, the command reads `/dev/null`.
    pub stdin: bool,
    pub merge_stderr: bool,
    pub timeout: Option<Duration>,
    /// The account to run as, if not the workload's.
    pub user: Option<String>,
}

/// What travels on a stream after its request.
#[derive(Debug, PartialEq, Eq)]
pub enum Item {
    /// A step of the exchange.
    Message(Message),
    /// Stdin, stdout, or the contents of a file.
    Data(Bytes),
    /// A command's stderr.
    Stderr(Bytes),
}

/// The steps of an exchange. [`Request`] gives their order.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Message {
    Done,
    Failed(Fault),
    Ready { ttl: Duration, detached: bool },
    Queued,
    Started,
    Exited { exit: Exit, duration: Duration, reached: Reached },
    Info(FileInfo),
    Entry(Entry),
    Probe(Probe),
    Process(ProcessInfo),
    Lost { stderr: bool, bytes: u64 },
    Account(Option<String>),
    Accepted(u16),
    Descriptor(i32),
    Hole(u64),
    Folders(Folders),
    KeepAlive,
    Paused,
    Resumed { after: Duration },
    Shell(u64),
}

/// The folders in which a workload keeps its files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Folders {
    pub workspace: FolderInfo,
    /// `None` if the workload has no folder of its own for a home.
    pub home: Option<FolderInfo>,
    pub tmp: FolderInfo,
    pub var_tmp: FolderInfo,
}

/// One of the [`Folders`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FolderInfo {
    /// Its absolute path.
    pub path: OsString,
    /// The paths below it, relative to it, that are no part of it: mount points, and the guest's own.
    pub foreign: Vec<Vec<u8>>,
}

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    /// The kernel killed it, or a child whose end it passed on as 137, for want of memory.
    OutOfMemory {
        was_child: bool,
    },
    TimedOut,
    Cancelled,
    /// The guest killed it for writing on when the disk was below [`Claim::min_free_disk`].
    OutOfDisk,
}

/// What the sandbox was seen to have run out of while a command ran, if that command failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Reached {
    pub pids: bool,
    pub shm: bool,
    pub disk: bool,
}

/// What `lstat` says of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct FileInfo {
    pub name: OsString,
    pub kind: FileKind,
    pub size: u64,
    pub mode: u32,
    pub mtime: Mtime,
}

/// The kinds of [`FileInfo`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Other,
}

/// Why a guest ended by itself. It leaves the word in its exit reason file, if it was given one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Ending {
    /// Its time ran out.
    Expired,
    /// The process that created it ended.
    CreatorExited,
    /// The host let go before the sandbox was ready.
    Abandoned,
    /// The host asked.
    Stopped,
}

impl Ending {
    /// The word in the exit reason.
    pub fn word(self) -> &'static str {
        self.into()
    }

    /// The reverse of [`word`](Self::word).
    pub fn from_word(word: &[u8]) -> Option<Self> {
        str::from_utf8(word).ok()?.parse().ok()
    }
}
