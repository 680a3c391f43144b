//! What the host asks of the launcher, the role of the program that starts a guest on this machine.
//!
//! The host may not run code of its own between `fork` and `exec`, so everything that has to happen
//! there happens in the launcher. Its stdin is a socket that carries one encoded [`Launch`] with its [`Isolation`], and then
//! becomes the guest's first connection. Its stderr is a second socket, on which it
//! explains a failure, or the guest sends [`READY`].

use std::ffi::OsString;
use std::io::{self, Read};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ids::Mapping;
use super::layers::RootFs;
pub use crate::sys::can_scope_abstract_sockets;

/// The byte by which a guest says that it is confined and listening.
pub const READY: u8 = 0;

/// How long a shim waits for its guest to answer.
pub const SHIM_START_LIMIT: Duration = Duration::from_secs(120);

/// The guest's socket, in the sandbox's folder.
pub const SOCKET: &str = "guest.sock";

/// The file, in the sandbox's folder, in which a guest leaves its [`Ending`](crate::wire::Ending).
pub const EXIT_REASON: &str = "epitaph";

/// What [`EXIT_REASON`] holds while a shim has no connection to a guest that may still run.
pub const DISCONNECTED: &str = "disconnected";

/// The audit log, in the sandbox's folder. The host writes most of it, and a gateway the rest.
pub const AUDIT_LOG: &str = "audit.jsonl";

/// Where an isolated guest finds its own executable.
pub const GUEST_PATH: &str = "/run/sandboxer/guest";

/// The `PATH` of a command, if nothing sets another.
pub const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The workload's user and group id, as seen from inside.
pub const WORKLOAD_ID: u32 = 1000;

/// The host name inside, but for a group's services.
pub const HOSTNAME: &str = "sandbox";

/// The capabilities of root in an image on `namespace`, which are those that Docker gives.
pub const ROOT_CAPABILITIES: [&str; 14] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// A guest to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    /// The guest's whole environment.
    pub env: Vec<(String, OsString)>,
    /// The process that the sandbox ends with, unless it is detached. For the role `launch` it must be
    /// the launcher's parent; for `launch-for` it may be any.
    pub creator: u32,
    /// The folder for the [`SOCKET`] and the [`EXIT_REASON`]. Without one, the guest has only its first
    /// connection.
    pub dir: Option<OsString>,
    /// The folders of cgroups to join.
    pub cgroups: Vec<OsString>,
    /// Those that an isolated guest shows.
    pub shown_cgroups: Vec<ShownCgroup>,
    /// Whether its memory is limited, by one of `cgroups` or by whatever started the launcher.
    pub limits_memory: bool,
    /// How many processes and threads its commands may have. It takes a user namespace.
    pub max_processes: Option<u32>,
    /// The bytes that a `/dev/shm` in memory may hold. Bubblewrap takes this from its release 0.7 on.
    pub shm_size: Option<u64>,
}

/// The ways to isolate a guest.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Isolation {
    None,
    Namespace(Layout),
    Bwrap {
        program: OsString,
        layout: Layout,
    },
    /// Another program runs the guest. A shim stands in for it on this machine.
    Shim(ShimPlan),
    Image(Box<ImageRoot>),
    /// No guest is started, but the gateway of the sandbox in this folder.
    Gateway(OsString),
}

/// An empty folder of the sandbox's, which is mounted inside. An overlay does not show where its layers are now,
/// so this is how the mount table tells which state directory a guest runs from.
pub const ANCHOR: &str = "home";

/// A sandbox whose root is an image. It also has a fresh `/proc`, `/sys` and `/dev`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImageRoot {
    /// The ids that exist inside.
    pub mapping: Mapping,
    /// If that is only one: the account that it is to be.
    pub sole_user: Option<String>,
    /// The workspace's path inside.
    pub workdir: OsString,
    /// The folder that the other paths of the host are relative to.
    pub state_dir: OsString,
    /// The guest's program.
    pub guest: OsString,
    /// The image's files, and the sandbox's own.
    pub root: RootFs,
    /// The sandbox's [`ANCHOR`].
    pub anchor: OsString,
    /// A folder for `/dev/shm`, in place of memory.
    pub shm: Option<OsString>,
    /// See [`Claim::is_bare`](crate::wire::Claim::is_bare).
    pub is_bare: bool,
    /// The host name inside.
    pub hostname: String,
    /// Folders inside that are made if they are missing.
    pub folders: Vec<String>,
    /// What is mounted inside besides, in order.
    pub volumes: Vec<Volume>,
    /// Paths inside, and the text that is shown at each.
    pub texts: Vec<(String, String)>,
    /// Whether it stays in the host's network namespace.
    pub share_network: bool,
}

/// What a [`Volume`] shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum VolumeSource {
    /// A file or a folder that has the image's owners, relative to the state directory.
    Path(String),
    /// A new, empty folder in memory.
    Tmpfs { size: u64, mode: u32 },
}

/// A mount in an image.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    /// What it shows.
    pub source: VolumeSource,
    /// The absolute path inside. Its parents are made as needed.
    pub target: String,
    /// Whether it may be written.
    pub is_writable: bool,
}

/// What a shim runs, with the environment of its [`Launch`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShimPlan {
    /// Starts the guest, carries its connection on stdio, and succeeds when the guest has exited.
    pub attach: Vec<OsString>,
    /// Ends the sandbox by force. It may be empty.
    pub halt: Vec<OsString>,
    /// Whether the guest outlasts an `attach` that fails, which is then run again when it is needed.
    pub reconnects: bool,
}

/// An isolated sandbox, whichever program builds it.
///
/// Besides the mounts it has a fresh `/proc`, a minimal `/dev` and a writable `/dev/shm`. All that
/// no mount covers is empty and read-only.
#[derive(Debug, Serialize, Deserialize)]
pub struct Layout {
    /// Applied in order.
    pub mounts: Vec<Mount>,
    /// Whether it stays in the host's network namespace.
    pub share_network: bool,
    /// For a caller who is root: the unprivileged host user and group id that the workload gets.
    pub host_id: Option<u32>,
}

/// Something at an absolute path inside.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mount {
    /// The path inside. Its parents are made as needed.
    pub target: OsString,
    /// What appears at the path.
    pub content: Content,
}

/// What a [`Mount`] shows.
#[derive(Debug, Serialize, Deserialize)]
pub enum Content {
    /// A file or folder of the host.
    Host(OsString, Access),
    /// A writable folder over one that is never changed.
    Layers(Layers),
    /// What an earlier mount shows at this path, once more.
    Again(OsString),
    /// A symbolic link to this path.
    Link(OsString),
    /// A file with this text.
    Text(String),
    /// An empty, read-only folder that hides what a mount before it shows there.
    Mask,
    /// A read-only folder with these files.
    Folder(Texts),
}

/// Names of files, and the text of each.
pub type Texts = Vec<(String, String)>;

/// What `/sys/fs/cgroup` has of one controller. Runtimes such as Java's and Go's size themselves by it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShownCgroup {
    /// Its name.
    pub controller: String,
    /// Files in place of the kernel's, if no cgroup of the sandbox's own has its limits. The kernel's are mounted
    /// under them all the same, since those runtimes look in the mount table first.
    pub files: Option<Texts>,
}

/// The folders of the host that make an overlay.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Layers {
    pub lower: OsString,
    pub upper: OsString,
    /// Empty, and on the filesystem of `upper`.
    pub work: OsString,
    /// For a root caller: an empty folder, at which `lower` is first mounted as the workload's own.
    pub borrowed_at: Option<OsString>,
}

/// What the workload may do with a path of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    /// Read.
    Read,
    /// Read and write, as its host user.
    Write,
    /// Read and write as the folder's owner, through an id-mapped mount. This is for a root caller,
    /// whose workload would otherwise be a stranger to the folder.
    WriteAsOwner,
}

impl Layout {
    /// Whether the workload writes anywhere as another user than itself.
    pub fn borrows_an_owner(&self) -> bool {
        let mut contents = self.mounts.iter().map(|mount| &mount.content);
        contents.any(|content| matches!(content, Content::Host(_, Access::WriteAsOwner)))
    }
}

impl Launch {
    /// A guest that ends with this process, and has no socket and no limits.
    pub fn new(env: Vec<(String, OsString)>) -> Self {
        Self {
            env,
            creator: std::process::id(),
            dir: None,
            cgroups: Vec::new(),
            shown_cgroups: Vec::new(),
            limits_memory: false,
            max_processes: None,
            shm_size: None,
        }
    }

    /// The bytes for the launcher's stdin.
    pub fn encode(&self, isolation: &Isolation) -> io::Result<Vec<u8>> {
        let body = postcard::to_stdvec(&(self, isolation)).map_err(io::Error::other)?;
        Ok([&(body.len() as u32).to_be_bytes()[..], &body].concat())
    }

    /// Reads what [`encode`](Self::encode) made, and not a byte more.
    pub(crate) fn read(mut reader: impl Read) -> io::Result<(Self, Isolation)> {
        let mut length = [0; 4];
        reader.read_exact(&mut length)?;
        let mut body = Vec::new();
        reader.take(u32::from_be_bytes(length).into()).read_to_end(&mut body)?;
        postcard::from_bytes(&body).map_err(io::Error::other)
    }
}

/// What a guest says before [`READY`]. Each field is as in a [`Probe`](crate::wire::Probe).
#[derive(Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Confinement {
    pub shm: Option<u64>,
    pub max_processes: Option<u64>,
    pub is_protected: bool,
}

impl Confinement {
    pub(crate) fn encode(&self) -> io::Result<Vec<u8>> {
        postcard::to_stdvec(self).map_err(io::Error::other)
    }

    /// A shim or a gateway says nothing, and so claims nothing.
    pub fn decode(report: &[u8]) -> Self {
        postcard::from_bytes(report).unwrap_or_default()
    }
}

/// The boot and the pid namespace that this process sees pids from.
pub fn pid_scope() -> io::Result<(String, u64)> {
    use std::os::unix::fs::MetadataExt;
    // No process outlives a boot, and every request of the host asks.
    static BOOT_ID: std::sync::OnceLock<String> = std::sync::OnceLock::new();
    let boot_id = match BOOT_ID.get() {
        Some(boot_id) => boot_id,
        None => {
            let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
            BOOT_ID.get_or_init(|| text.trim().into())
        }
    };
    Ok((boot_id.clone(), std::fs::metadata("/proc/self/ns/pid")?.ino()))
}

/// [`ROOT_CAPABILITIES`], as a set.
pub(crate) fn root_capabilities() -> rustix::thread::CapabilitySet {
    static SET: std::sync::LazyLock<rustix::thread::CapabilitySet> =
        std::sync::LazyLock::new(|| {
            ROOT_CAPABILITIES
                .into_iter()
                .filter_map(rustix::thread::CapabilitySet::from_name)
                .collect()
        });
    *SET
}
