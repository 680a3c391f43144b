//! Finding the file that a tracee means, as path_resolution(7) has it.

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::process::{PidfdFlags, PidfdGetfdFlags};
use rustix::thread::CapabilitySet;

use super::call::{Call, require};
use super::nodes::Node;
use super::permissions::SEARCH;

const MAX_LINKS: usize = 40;
/// The names in one path, with those in its links. Others wait while it is walked.
const MAX_STEPS: usize = 4096;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// How a call names a file.
#[derive(Clone)]
pub struct Place {
    /// The descriptor that a relative path starts at, or `AT_FDCWD`.
    start: i32,
    /// If it is empty, the descriptor itself is meant.
    path: Vec<u8>,
    /// Whether a link at the end is followed.
    follows: bool,
}

impl Place {
    pub fn descriptor(fd: i32) -> Self {
        Self { start: fd, path: Vec::new(), follows: true }
    }

    pub fn at_path(path: &[u8]) -> Self {
        Self { start: libc::AT_FDCWD, path: path.into(), follows: true }
    }

    pub fn as_descriptor(&self) -> Option<i32> {
        self.path.is_empty().then_some(self.start)
    }

    pub fn following(self, follows: bool) -> Self {
        Self { follows, ..self }
    }

    /// Whether it ends in a slash.
    pub fn wants_folder(&self) -> bool {
        self.path.ends_with(b"/")
    }
}

/// A name in a folder.
pub struct Entry {
    pub folder: Node,
    pub name: Vec<u8>,
    /// What has that name, if anything does.
    pub node: Option<Node>,
    /// Whether a slash came after the name, in the path or in a link.
    pub wants_folder: bool,
}

impl Entry {
    /// Whether the name is `.` or `..`, which the kernel refuses to change before it looks at any permission.
    pub fn is_dots(&self) -> bool {
        matches!(&self.name[..], b"." | b"..")
    }
}

impl Call<'_> {
    /// The path in an argument.
    pub fn path(&self, index: usize) -> Result<Place> {
        self.place(libc::AT_FDCWD, index, 0)
    }

    /// The same, for a call that follows no link at its end.
    pub fn link(&self, index: usize) -> Result<Place> {
        self.place(libc::AT_FDCWD, index, libc::AT_SYMLINK_NOFOLLOW)
    }

    /// The descriptor in an argument.
    pub fn fd(&self, index: usize) -> Result<Place> {
        require(self.int(index) >= 0, Errno::BADF).map(|()| Place::descriptor(self.int(index)))
    }

    /// The descriptor in an argument and the path in the next, under the `AT_` flags of their call.
    pub fn at(&self, index: usize, flags: i32) -> Result<Place> {
        self.place(self.int(index), index + 1, flags)
    }

    fn place(&self, start: i32, index: usize, flags: i32) -> Result<Place> {
        let may_be_empty = flags & libc::AT_EMPTY_PATH != 0;
        let path = if may_be_empty && self.args[index] == 0 {
            Vec::new()
        } else {
            self.read_text(self.args[index])?
        };
        require(may_be_empty || !path.is_empty(), Errno::NOENT)?;
        Ok(Place { start, path, follows: flags & libc::AT_SYMLINK_NOFOLLOW == 0 })
    }

    /// The file at a place, which must exist.
    pub fn find(&self, place: &Place) -> Result<Node> {
        if place.path.is_empty() {
            return self.descriptor(place.start);
        }
        let follows = place.follows || place.wants_folder();
        let flags = if follows { OFlags::empty() } else { OFlags::NOFOLLOW };
        if let Some(found) = self.ask_the_kernel(place.start, &place.path, flags) {
            return found;
        }
        let entry = self.walk(self.start_of(place)?, &place.path, |_| follows)?;
        let node = entry.node.ok_or(Errno::NOENT)?;
        require(node.kind().is_dir() || !entry.wants_folder, Errno::NOTDIR).map(|()| node)
    }

    /// The name at a place, whose folder must exist.
    pub fn find_entry(&self, place: &Place) -> Result<Entry> {
        // The kernel makes no file whose name has a slash after it, and does not look where that leads.
        let follows = |wants_folder: bool| place.follows && !wants_folder;
        let last_slash = memchr::memrchr(b'/', &place.path).filter(|_| !place.wants_folder());
        if let Some((above, name)) = last_slash.map(|index| place.path.split_at(index + 1))
            && let Some(folder) = self.ask_the_kernel(place.start, above, OFlags::empty())
        {
            return self.walk(folder?, name, follows);
        }
        self.walk(self.start_of(place)?, &place.path, follows)
    }

    /// Looks up a whole path in one call, if no permission on the way matters. It gives up at another mount: in
    /// `/proc`, `self` and all that the tracer may open would be its own.
    fn ask_the_kernel(&self, start: i32, path: &[u8], flags: OFlags) -> Option<Result<Node>> {
        if !self.has(CapabilitySet::DAC_OVERRIDE) || self.task().is_chrooted {
            return None;
        }
        let rules = ResolveFlags::NO_XDEV;
        let opened = match path {
            [b'/', ..] => rustix::fs::openat2(CWD, path, HANDLE | flags, Mode::empty(), rules),
            _ => {
                let start = self
                    .descriptor(start)
                    .ok()
                    .filter(|it| it.stat.st_dev != self.tracer.files.proc_device)?;
                rustix::fs::openat2(&start.fd, path, HANDLE | flags, Mode::empty(), rules)
            }
        };
        (opened.as_ref().err() != Some(&Errno::XDEV)).then(|| Node::new(opened?))
    }

    pub fn descriptor(&self, fd: i32) -> Result<Node> {
        let tasks = &self.tracer.tasks;
        let opened = match fd {
            libc::AT_FDCWD => tasks.open(self.tracee, "cwd", HANDLE),
            // The guest's list of descriptors belongs to a root that the tracer is not.
            _ if self.task().is_guest => {
                let process = rustix::process::pidfd_open(
                    tasks.numbers(self.tracee)?.process,
                    PidfdFlags::empty(),
                )?;
                rustix::process::pidfd_getfd(process, fd, PidfdGetfdFlags::empty())
            }
            _ => tasks.open(self.tracee, format_args!("fd/{fd}"), HANDLE),
        };
        Node::new(opened.map_err(|errno| if errno == Errno::NOENT { Errno::BADF } else { errno })?)
    }

    fn root(&self) -> Result<Node> {
        Node::new(match self.task().is_chrooted {
            true => self.tracer.tasks.open(self.tracee, "root", HANDLE)?,
            false => rustix::fs::open("/", HANDLE, Mode::empty())?,
        })
    }

    fn start_of(&self, place: &Place) -> Result<Node> {
        if place.path.starts_with(b"/") { self.root() } else { self.descriptor(place.start) }
    }

    /// Takes one name at a time, and checks each folder. `follows` says whether a link at the end is followed,
    /// given whether a slash came after its name.
    fn walk(&self, mut folder: Node, path: &[u8], follows: impl Fn(bool) -> bool) -> Result<Entry> {
        let mut pending = names_last_first(path);
        let mut links = 0..MAX_LINKS;
        let mut wants_folder = path.ends_with(b"/");
        for _ in 0..MAX_STEPS {
            let name = pending.pop().unwrap_or_else(|| b".".into());
            require(folder.kind().is_dir(), Errno::NOTDIR)?;
            self.must_permit(&folder, SEARCH)?;
            let mut node = match self.step(&folder, &name) {
                Err(Errno::NOENT) if pending.is_empty() => {
                    return Ok(Entry { folder, name, node: None, wants_folder });
                }
                node => node?,
            };
            if node.kind() == FileType::Symlink && (follows(wants_folder) || !pending.is_empty()) {
                links.next().ok_or(Errno::LOOP)?;
                self.must_follow(&folder, &node, pending.is_empty())?;
                match self.target_of(&folder, &name, &node)? {
                    Target::Node(target) => node = target,
                    Target::Path(target) => {
                        if target.starts_with(b"/") {
                            folder = self.root()?;
                        }
                        wants_folder |= pending.is_empty() && target.ends_with(b"/");
                        pending.extend(names_last_first(&target));
                        continue;
                    }
                }
            }
            if pending.is_empty() {
                return Ok(Entry { folder, name, node: Some(node), wants_folder });
            }
            folder = node;
        }
        Err(Errno::LOOP)
    }

    fn step(&self, folder: &Node, name: &[u8]) -> Result<Node> {
        let stays = name == b".." && self.task().is_chrooted && self.root()?.is(&folder.stat);
        let name = if stays { b"." } else { name };
        match rustix::fs::openat(&folder.fd, name, HANDLE | OFlags::NOFOLLOW, Mode::empty()) {
            // The guest is naming one of its own descriptors.
            Err(Errno::ACCESS) if self.task().is_guest && self.is_own_descriptors(folder) => {
                self.descriptor(String::from_utf8_lossy(name).parse().map_err(|_| Errno::NOENT)?)
            }
            opened => Node::new(opened?),
        }
    }

    fn target_of(&self, folder: &Node, name: &[u8], link: &Node) -> Result<Target> {
        if link.stat.st_dev == self.tracer.files.proc_device {
            let own = || self.tracer.tasks.numbers(self.tracee);
            match name {
                b"self" => return Ok(Target::Path(own()?.inner_process.to_string().into())),
                b"thread-self" => {
                    return Ok(Target::Path(
                        format!("{}/task/{}", own()?.inner_process, own()?.inner_thread).into(),
                    ));
                }
                _ if self.is_of_the_system(link) => {}
                // The others lead to what a process has open, and have no path that could be trusted.
                _ => {
                    self.must_inspect(link)?;
                    return Node::new(rustix::fs::openat(&folder.fd, name, HANDLE, Mode::empty())?)
                        .map(Target::Node);
                }
            }
        }
        Ok(Target::Path(rustix::fs::readlinkat(&link.fd, "", Vec::new())?.into_bytes()))
    }
}

enum Target {
    Path(Vec<u8>),
    Node(Node),
}

fn names_last_first(path: &[u8]) -> Vec<Vec<u8>> {
    path.rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(Vec::from).collect()
}
