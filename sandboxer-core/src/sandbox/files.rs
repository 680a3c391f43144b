//! Calls on single files and folders. They obey the workload's permissions and take no exec slot.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use jiff::Timestamp;
use sandboxer_guest::wire::{
    self, FileAction, FileCall, Item, MAX_CHUNK, Message, Request, Stream,
};
use serde::Serialize;
use tracing::Instrument;

use super::Sandbox;
use crate::connection::{IDLE_TIMEOUT, within};
use crate::model::lossy;
use crate::model::options::{ReadFileOptions, RemoveOptions, WriteFileOptions};
use crate::{AuditEntry, Error, ErrorCode, Result};

/// The largest file that `read_file` returns unless it is told otherwise.
const MAX_READ: u64 = 256 << 20;
const MAX_ENTRIES: usize = 1_000_000;
/// Linux's `PATH_MAX`, which counts the closing NUL.
pub(super) const MAX_PATH: usize = 4096;

crate::model::words! {
    /// What is at a path.
    FileKind {
        /// A regular file.
        File,
        /// A folder.
        Directory,
        /// A symbolic link, which is not followed.
        Symlink,
        /// A pipe, a socket or a device.
        Other,
    }
}

/// A file, a folder or a link in a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct FileInfo {
    /// The last part of its path. In JSON, bytes that are not UTF-8 are replaced.
    #[serde(serialize_with = "lossy::one")]
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    pub name: OsString,
    /// What it is.
    pub kind: FileKind,
    /// Its size in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// When its contents last changed.
    #[cfg_attr(feature = "schema", schemars(with = "String", extend("format" = "date-time")))]
    pub modified_at: Timestamp,
}

impl FileInfo {
    fn from_guest(item: Item) -> Result<Self> {
        let Item::Message(Message::Info(info)) = item else {
            return Err(Stream::out_of_turn().into());
        };
        if info.name.len() > MAX_PATH {
            return Err(Stream::out_of_turn().into());
        }
        let kind = match info.kind {
            wire::FileKind::File => FileKind::File,
            wire::FileKind::Directory => FileKind::Directory,
            wire::FileKind::Symlink => FileKind::Symlink,
            wire::FileKind::Other => FileKind::Other,
        };
        let modified_at =
            Timestamp::new(info.mtime.seconds, info.mtime.nanos as i32).unwrap_or_default();
        Ok(Self { name: info.name, kind, size: info.size, mode: info.mode, modified_at })
    }
}

/// The request for one file call, once its path and mode have been checked.
pub(super) fn file_request(
    path: &Path,
    action: FileAction,
    user: Option<String>,
) -> Result<Request> {
    if let FileAction::Write { mode: Some(mode @ 0o1000..) } = action {
        return Err(Error::invalid(format!("the mode {mode:#o} has bits beyond 0o777")));
    }
    match path.as_os_str().as_encoded_bytes() {
        [] => Err(Error::invalid("the path is empty").with_hint("`.` is the working directory")),
        bytes if bytes.contains(&0) => Err(Error::invalid("the path holds a NUL byte")),
        bytes if bytes.len() >= MAX_PATH => {
            Err(Error::invalid("the path is longer than 4095 bytes"))
        }
        _ => Ok(Request::File(FileCall { path: path.into(), action, user })),
    }
}

impl Sandbox {
    /// Reads a whole file. A relative path starts at `workdir`; an absolute one is the sandbox's own.
    pub fn read_file(&self, path: impl AsRef<Path>) -> ReadFile<'_> {
        ReadFile { sandbox: self, path: path.as_ref().into(), options: Default::default() }
    }

    /// Reads a whole file, which must be UTF-8.
    pub async fn read_text(&self, path: impl AsRef<Path>) -> Result<String> {
        let path = path.as_ref();
        String::from_utf8(self.read_file(path).await?).map_err(|error| {
            Error::invalid(format!("{path:?} is not UTF-8 text"))
                .with_hint("use read_file")
                .with_source(error)
        })
    }

    /// Writes a whole file, or nothing. It makes the parents, and keeps the mode of an existing file.
    pub fn write_file(&self, path: impl AsRef<Path>, data: impl Into<Vec<u8>>) -> WriteFile<'_> {
        WriteFile {
            sandbox: self,
            path: path.as_ref().into(),
            data: data.into().into(),
            options: Default::default(),
        }
    }

    /// Removes a file, a link or an empty folder.
    pub fn remove(&self, path: impl AsRef<Path>) -> Remove<'_> {
        Remove { sandbox: self, path: path.as_ref().into(), options: Default::default() }
    }

    /// The entries of a folder, sorted by name; at most a million.
    pub fn list_dir(&self, path: impl AsRef<Path>) -> ListDir<'_> {
        ListDir { sandbox: self, path: path.as_ref().into() }
    }

    /// What is at a path. A link is not followed.
    pub fn stat(&self, path: impl AsRef<Path>) -> Stat<'_> {
        Stat { sandbox: self, path: path.as_ref().into() }
    }

    /// A call that changes nothing.
    async fn file_call<T, F: Future<Output = Result<T>>>(
        &self,
        op: &str,
        call: Call,
        exchange: impl FnOnce(Stream) -> F,
    ) -> Result<T> {
        let logged = async {
            let pending = self.0.folder.begin(self.about_file(op, &call))?;
            let result = async { self.explained(exchange(self.open(call).await?).await).await };
            pending.end(result.await)
        };
        logged.instrument(tracing::info_span!("file", op, sandbox = %self.id())).await
    }

    /// A call that changes a file. `data` is sent first, if there is any to send.
    async fn file_change(&self, op: &str, call: Call, data: Option<Bytes>) -> Result<()> {
        let entry = self.about_file(op, &call);
        let changed = self.change(entry, |sandbox, cancel| async move {
            let stream = cancel.or(sandbox.open(call)).await?;
            let exchange = async {
                let sent = match data {
                    Some(data) => send_contents(&stream, data).await,
                    None => Ok(()),
                };
                match sent {
                    Err(stalled) if !stream.is_unwanted() => Err(stalled),
                    // A guest that closed the stream early has said why.
                    _ => within(IDLE_TIMEOUT, stream.recv_done()).await,
                }
            };
            sandbox.explained(cancel.interrupting(&stream, exchange).await).await
        });
        changed.instrument(tracing::info_span!("file", op, sandbox = %self.id())).await
    }

    fn about_file(&self, op: &str, Call { path, user, .. }: &Call) -> AuditEntry {
        AuditEntry { path: Some(AuditEntry::text(path)), user: user.clone(), ..self.entry(op) }
    }

    /// Checks a call, and sends it.
    pub(super) async fn open(&self, Call { path, action, user }: Call) -> Result<Stream> {
        let record = self.admit().await?;
        self.may_name(&record, user.as_deref())?;
        let request = file_request(&path, action, user)?;
        let channel = self.channel(&record).await?;
        self.explained(channel.request(request)).await
    }
}

/// A call on one path, as the caller gave it.
pub(super) struct Call {
    pub path: PathBuf,
    pub action: FileAction,
    pub user: Option<String>,
}

async fn send_contents(stream: &Stream, mut data: Bytes) -> Result<()> {
    while !data.is_empty() {
        within(IDLE_TIMEOUT, stream.send_data(data.split_to(data.len().min(MAX_CHUNK)))).await?;
    }
    within(IDLE_TIMEOUT, stream.send(&Message::Done)).await
}

/// A read, from [`Sandbox::read_file`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct ReadFile<'a> {
    sandbox: &'a Sandbox,
    path: PathBuf,
    pub(crate) options: ReadFileOptions,
}

impl ReadFile<'_> {
    /// Fails with `too_large` if there is more than this to read. The default is 256 MiB.
    pub fn max_bytes(mut self, max_bytes: u64) -> Self {
        self.options.max_bytes = Some(max_bytes);
        self
    }

    /// Starts at this byte. Past the end of the file there is nothing to read.
    pub fn offset(mut self, offset: u64) -> Self {
        self.options.offset = Some(offset);
        self
    }

    /// Reads no more than this many bytes.
    pub fn length(mut self, length: u64) -> Self {
        self.options.length = Some(length);
        self
    }

    /// Reads as this account, on a backend that has accounts.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.options.user = Some(user.into());
        self
    }

    async fn send(self) -> Result<Vec<u8>> {
        let Self { sandbox, path, options: ReadFileOptions { max_bytes, offset, length, user } } =
            self;
        let max_bytes = max_bytes.unwrap_or(MAX_READ);
        let receive = |stream: Stream| async move {
            let mut contents = Vec::new();
            while let Some(chunk) = within(IDLE_TIMEOUT, stream.recv_data()).await? {
                contents.extend_from_slice(&chunk);
                if contents.len() as u64 > max_bytes {
                    return Err(Stream::out_of_turn().into());
                }
            }
            Ok(contents)
        };
        let call = Call {
            path,
            action: FileAction::Read { max_bytes, offset: offset.unwrap_or(0), length },
            user,
        };
        let read = sandbox.file_call("read_file", call, receive).await;
        read.map_err(|error| match error.code() {
            ErrorCode::TooLarge => error
                .with_hint("read a part with offset and length, raise max_bytes, or use download"),
            _ => error,
        })
    }
}

crate::task::awaitable!(ReadFile => Vec<u8>);

/// A write, from [`Sandbox::write_file`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct WriteFile<'a> {
    sandbox: &'a Sandbox,
    path: PathBuf,
    data: Bytes,
    pub(crate) options: WriteFileOptions,
}

impl WriteFile<'_> {
    /// Gives the file these permission bits, at most `0o777`. A new file otherwise gets `0o644`.
    pub fn mode(mut self, mode: u32) -> Self {
        self.options.mode = Some(mode);
        self
    }

    /// Writes as this account, on a backend that has accounts.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.options.user = Some(user.into());
        self
    }

    async fn send(self) -> Result<()> {
        let Self { sandbox, path, data, options: WriteFileOptions { mode, user } } = self;
        let call = Call { path, action: FileAction::Write { mode }, user };
        sandbox.file_change("write_file", call, Some(data)).await
    }
}

crate::task::awaitable!(WriteFile => ());

/// A removal, from [`Sandbox::remove`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Remove<'a> {
    sandbox: &'a Sandbox,
    path: PathBuf,
    pub(crate) options: RemoveOptions,
}

impl Remove<'_> {
    /// Removes a folder with all that is in it.
    pub fn recursive(mut self, recursive: bool) -> Self {
        self.options.recursive = recursive;
        self
    }

    async fn send(self) -> Result<()> {
        let action = FileAction::Remove { recursive: self.options.recursive };
        self.sandbox.file_change("remove", Call { path: self.path, action, user: None }, None).await
    }
}

crate::task::awaitable!(Remove => ());

/// A listing, from [`Sandbox::list_dir`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct ListDir<'a> {
    sandbox: &'a Sandbox,
    path: PathBuf,
}

impl ListDir<'_> {
    async fn send(self) -> Result<Vec<FileInfo>> {
        let path = &self.path;
        let receive = |stream: Stream| async move {
            let mut entries = Vec::new();
            while entries.len() <= MAX_ENTRIES {
                match within(IDLE_TIMEOUT, stream.recv()).await? {
                    Item::Message(Message::Done) => return Ok(entries),
                    item => entries.push(FileInfo::from_guest(item)?),
                }
            }
            Err(Error::new(
                ErrorCode::TooLarge,
                format!("{path:?} has more than {MAX_ENTRIES} entries"),
            ))
        };
        let call = Call { path: path.clone(), action: FileAction::List, user: None };
        self.sandbox.file_call("list_dir", call, receive).await
    }
}

crate::task::awaitable!(ListDir => Vec<FileInfo>);

/// A look at one path, from [`Sandbox::stat`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct Stat<'a> {
    sandbox: &'a Sandbox,
    path: PathBuf,
}

impl Stat<'_> {
    async fn send(self) -> Result<FileInfo> {
        let receive = |stream: Stream| async move {
            FileInfo::from_guest(within(IDLE_TIMEOUT, stream.recv()).await?)
        };
        let call = Call { path: self.path, action: FileAction::Stat, user: None };
        self.sandbox.file_call("stat", call, receive).await
    }
}

crate::task::awaitable!(Stat => FileInfo);
