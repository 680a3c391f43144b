//! A guest on the other machine that runs our commands, over one connection and with no shell between.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandboxer_guest::wire::{Claim, Exec, FileAction, FileCall, Item, Message, Request, Stream};

use super::Link;
use crate::backend::SandboxContext;
use crate::connection::exec::{self, Approved, Ends, Input};
use crate::connection::{Channel, IDLE_TIMEOUT, Lease, within};
use crate::model::{format_duration, printable};
use crate::workspace::{self, Selection};
use crate::{Error, ErrorCode, Outcome, Result};

/// The time limit of a command that has little to do.
pub const SHORT: Duration = Duration::from_secs(180);

const QUOTED_LINES: usize = 6;

/// A connection to that guest. When the last clone is dropped, the guest kills its commands and exits.
#[derive(Clone)]
pub struct Runner {
    link: Link,
    channel: Channel,
    home: PathBuf,
    _lease: Arc<Lease>,
}

impl Runner {
    pub async fn connect(link: Link) -> Result<Self> {
        let channel = Channel::open(link.runner().await?).await?;
        let claim = Claim {
            workdir: ".".into(),
            slots: 16,
            deadline: Duration::from_secs(24 * 3600),
            ..Claim::default()
        };
        let _lease = Arc::new(channel.claim(claim).await?);
        let mut runner = Self { link, channel, home: PathBuf::new(), _lease };
        runner.home = runner.script("pwd -P", [""; 0]).await?.trim_end_matches('\n').into();
        Ok(runner)
    }

    /// The runner that `context` has, or else a new one over `link`.
    pub async fn of(
        context: &SandboxContext,
        link: impl Future<Output = Result<Link>>,
    ) -> Result<Self> {
        let connect = async || Self::connect(link.await?).await;
        context.runner.get_or_try_init(connect).await.cloned()
    }

    pub fn link(&self) -> &Link {
        &self.link
    }

    pub fn home(&self) -> &Path {
        &self.home
    }

    /// The guest's executable there.
    pub fn guest(&self) -> PathBuf {
        self.home.join(&self.link.guest)
    }

    /// The stdout of a short command.
    pub async fn run(&self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        self.run_with(argv, None, SHORT).await
    }

    /// The stdout of a script of our own, which gets `args` as `$1` and so on.
    pub async fn script(
        &self,
        script: &'static str,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
    ) -> Result<String> {
        let args = args.into_iter().map(|arg| arg.as_ref().to_owned());
        self.run(
            ["sh", "-c", script, "sh"].map(Into::into).into_iter().chain(args).collect::<Vec<_>>(),
        )
        .await
    }

    /// The stdout of a command. A failure is `backend_failed`, with the last lines that it printed.
    pub async fn run_with(
        &self,
        argv: impl IntoIterator<Item = impl AsRef<OsStr>>,
        stdin: Option<Vec<u8>>,
        limit: Duration,
    ) -> Result<String> {
        let argv: Vec<_> = argv.into_iter().map(|arg| arg.as_ref().to_owned()).collect();
        let name = Path::new(&argv[0]).file_name().unwrap_or_default().display().to_string();
        let exec = Exec { argv, stdin: stdin.is_some(), timeout: Some(limit), ..Exec::default() };
        let command = Approved { exec, shell: None, max_output: 16 << 20, is_cap_chosen: false };
        let ends = Ends { stdin: stdin.map(|bytes| Input::Bytes(bytes.into())), ..Ends::default() };
        let result =
            exec::run(&self.channel, command, ends, limit, std::future::ready(false)).await?;
        if result.ok() {
            return Ok(result.stdout_text());
        }
        let said =
            if result.stderr.is_empty() { result.stdout_text() } else { result.stderr_text() };
        let lines: Vec<_> = said.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let message = match (result.outcome, &lines[lines.len().saturating_sub(QUOTED_LINES)..]) {
            (Outcome::TimedOut, _) => {
                format!("it did not finish within {}", format_duration(limit))
            }
            (_, []) => format!("{name} failed, and said nothing"),
            (_, lines) => printable(&lines.join("; ")),
        };
        Err(Error::new(ErrorCode::BackendFailed, message))
    }

    /// As [`run_with`](Self::run_with), in the folder `dir`.
    pub async fn run_in(
        &self,
        dir: &Path,
        argv: Vec<OsString>,
        stdin: Option<Vec<u8>>,
        limit: Duration,
    ) -> Result<String> {
        let enter = ["sh".into(), "-c".into(), r#"cd "$0" && exec "$@""#.into(), dir.into()];
        self.run_with(enter.into_iter().chain(argv), stdin, limit).await
    }

    /// Runs one of the guest's roles in `dir`.
    pub(super) async fn role(&self, role: &str, dir: &Path, stdin: Vec<u8>) -> Result<()> {
        self.run_with([self.guest().as_path(), role.as_ref(), dir], Some(stdin), 4 * SHORT)
            .await
            .map(drop)
    }

    fn call(&self, path: &Path, action: FileAction) -> Result<Stream> {
        self.channel.request(Request::File(FileCall { path: path.into(), action, user: None }))
    }

    pub async fn write(&self, path: &Path, contents: Vec<u8>, mode: u32) -> Result<()> {
        let stream = self.call(path, FileAction::Write { mode: Some(mode) })?;
        let send = async {
            stream.send_data(contents.into()).await?;
            stream.send(&Message::Done).await
        };
        // If sending fails, the guest's answer says why.
        let _ = within(IDLE_TIMEOUT, send).await;
        within(IDLE_TIMEOUT, stream.recv_done()).await
    }

    /// A file's contents, or `None` if there is no such file.
    pub async fn read(&self, path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>> {
        let stream = self.call(path, FileAction::Read { max_bytes, offset: 0, length: None })?;
        let mut contents = Vec::new();
        loop {
            match within(IDLE_TIMEOUT, stream.recv_data()).await {
                Ok(Some(more)) if (contents.len() + more.len()) as u64 <= max_bytes => {
                    contents.extend(more)
                }
                Ok(Some(_)) => return Err(Stream::out_of_turn().into()),
                Err(error) if error.code() == ErrorCode::FileNotFound => return Ok(None),
                end => return end.map(|_| Some(contents)),
            }
        }
    }

    pub async fn is_link(&self, path: &Path) -> Result<bool> {
        match within(IDLE_TIMEOUT, self.call(path, FileAction::Stat)?.recv()).await {
            Ok(Item::Message(Message::Info(info))) => {
                Ok(info.kind == sandboxer_guest::wire::FileKind::Symlink)
            }
            Ok(_) => Err(Stream::out_of_turn().into()),
            Err(error)
                if matches!(error.code(), ErrorCode::FileNotFound | ErrorCode::NotADirectory) =>
            {
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    pub async fn upload(
        &self,
        files: Selection,
        to: &Path,
        context: &SandboxContext,
    ) -> Result<sandboxer_guest::tree::Tally> {
        workspace::upload(files, self.call(to, FileAction::Upload)?, context.listener.clone(), None)
            .await
    }
}
