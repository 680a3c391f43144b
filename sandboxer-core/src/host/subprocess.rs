//! Running a program of this machine, such as an engine's command line, to its end.
//!
//! The guest's `subprocess` role stands between us and the program; its module says why.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandboxer_guest::error::Context;
use sandboxer_guest::plan::subprocess::{CANCELLABLE, TIMED_OUT, TRAILER, UNCANCELLABLE};
use tokio::net::unix::pipe::Receiver;

use crate::model::{format_duration, printable};
use crate::state::StateDir;
use crate::{Error, ErrorCode, Result};

const DEFAULT_LIMIT: Duration = Duration::from_secs(120);

/// How much of the end of each stream is kept.
const MAX_STDOUT: usize = 16 << 20;
const MAX_STDERR: usize = 16 << 10;
const QUOTED_LINES: usize = 3;

/// The program of this name on `PATH`. A relative entry could name the very repo that is not trusted.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let is_program = |path: &PathBuf| {
        path.is_absolute()
            && path.is_file()
            && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok()
    };
    std::env::split_paths(&path).map(|dir| dir.join(name)).find(is_program)
}

/// A program, and the environment that it runs in.
#[derive(Clone)]
pub struct Tool {
    pub guest: PathBuf,
    pub program: PathBuf,
    pub env: Vec<(String, OsString)>,
}

impl Tool {
    pub fn with_our_environment(state: &StateDir, program: PathBuf) -> Result<Self> {
        let env =
            std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        Ok(Self { guest: state.guest()?, program, env: env.collect() })
    }

    pub fn argv(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Vec<OsString> {
        let args = args.into_iter().map(|arg| arg.as_ref().to_owned());
        [self.program.clone().into()].into_iter().chain(args).collect()
    }

    /// A run of the program. If its future is dropped, the program still runs to its end or its limit.
    pub fn subprocess(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Subprocess<'_> {
        let argv = self.argv(args);
        Subprocess {
            tool: self,
            argv,
            limit: DEFAULT_LIMIT,
            on_cancel: UNCANCELLABLE,
            stdin: None,
            stdout: None,
            on_line: None,
            until: None,
        }
    }
}

type LineCallback<'a> = &'a (dyn Fn(&str) + Sync);
type Condition<'a> = &'a (dyn Fn(&[u8]) -> bool + Sync);

#[must_use]
pub struct Subprocess<'a> {
    tool: &'a Tool,
    argv: Vec<OsString>,
    limit: Duration,
    on_cancel: &'static str,
    stdin: Option<File>,
    stdout: Option<File>,
    on_line: Option<LineCallback<'a>>,
    until: Option<Condition<'a>>,
}

impl<'a> Subprocess<'a> {
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Ends the program when the future is dropped, or this process dies.
    pub fn cancellable(self) -> Self {
        Self { on_cancel: CANCELLABLE, ..self }
    }

    /// Gives the program `file` as stdin. A lock on that is thus held for as long as the program runs.
    pub fn stdin(self, file: File) -> Self {
        Self { stdin: Some(file), ..self }
    }

    /// Sends its stdout to `file`, and not to the result.
    pub fn stdout(self, file: File) -> Self {
        Self { stdout: Some(file), ..self }
    }

    /// Shows `callback` the latest line, whenever the program writes to either stream.
    pub fn on_line(self, callback: LineCallback<'a>) -> Self {
        Self { on_line: Some(callback), ..self }
    }

    /// Ends it, as a success, once its stdout so far meets `condition`.
    #[cfg(feature = "kubernetes")]
    pub fn until(self, condition: Condition<'a>) -> Self {
        Self { until: Some(condition), ..self.cancellable() }
    }

    fn has_enough(&self, stdout: &[u8]) -> bool {
        self.until.is_some_and(|condition| condition(stdout))
    }

    /// Runs the program, and gives its stdout. A failure is `backend_failed`, with the end of its stderr.
    #[tracing::instrument(name = "subprocess", level = "debug", skip_all, fields(argv = ?self.argv.get(..2)))]
    pub async fn run(mut self) -> Result<String> {
        let name = Path::new(&self.argv[0]).file_name().unwrap_or_default().display().to_string();
        let action = || format!("cannot run {name}");
        let (handle, pipes) = self.start().await.context(action)?;
        let [stdout, stderr] = self.collect(pipes).await.context(action)?;
        // The helper exits at once. In a host that ignores SIGCHLD there is nothing to wait for.
        let _ = handle.wait();

        let (said, ending) = split_trailer(&stderr).unwrap_or((&stderr, b""));
        let said = String::from_utf8_lossy(said);
        let lines: Vec<_> = said.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let message = match (ending, &lines[lines.len().saturating_sub(QUOTED_LINES)..]) {
            _ if ending == b"0" || self.has_enough(&stdout) => {
                return Ok(String::from_utf8_lossy(&stdout).into());
            }
            _ if ending == TIMED_OUT.as_bytes() => {
                format!("{name} did not finish within {}", format_duration(self.limit))
            }
            (_, []) => {
                format!("{name} failed with status {}, and said nothing", ending.escape_ascii())
            }
            (_, lines) => printable(&lines.join("; ")),
        };
        tracing::debug!(argv = ?self.argv, %message, "a program failed");
        Err(Error::new(ErrorCode::BackendFailed, message))
    }

    async fn start(&mut self) -> io::Result<(duct::Handle, [Receiver; 2])> {
        let limit = self.limit.as_secs().to_string();
        let args = ["subprocess", self.on_cancel, &limit].map(OsString::from).into_iter();
        let (stdout, their_stdout) = io::pipe()?;
        let (stderr, their_stderr) = io::pipe()?;
        let command = duct::cmd(&self.tool.guest, args.chain(self.argv.clone()))
            .full_env(self.tool.env.iter().cloned())
            .stderr_file(their_stderr)
            .unchecked();
        let command = match self.stdout.take() {
            Some(file) => command.stdout_file(file),
            None => command.stdout_file(their_stdout),
        };
        let command = match self.stdin.take() {
            Some(file) => command.stdin_file(file),
            None => command.stdin_null(),
        };
        let pipes =
            [Receiver::from_owned_fd(stdout.into())?, Receiver::from_owned_fd(stderr.into())?];
        Ok((when_not_busy(move || command.start()).await?, pipes))
    }

    /// Reads up to the trailer, not to the end: a daemon that the program left may hold the pipes.
    async fn collect(&self, pipes: [Receiver; 2]) -> io::Result<[Vec<u8>; 2]> {
        let mut kept = [Vec::new(), Vec::new()];
        let mut is_open = [true, true];
        while is_open[1] && split_trailer(&kept[1]).is_none() && !self.has_enough(&kept[0]) {
            let index = tokio::select! {
                ready = pipes[0].readable(), if is_open[0] => ready.map(|()| 0)?,
                ready = pipes[1].readable() => ready.map(|()| 1)?,
            };
            let pipe = &pipes[index];
            match pipe.try_io(|| self.read(pipe, &mut kept[index], [MAX_STDOUT, MAX_STDERR][index]))
            {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                length => is_open[index] = length? > 0,
            }
        }
        while kept[0].len() < MAX_STDOUT
            && !self.has_enough(&kept[0])
            && self.read(&pipes[0], &mut kept[0], usize::MAX).unwrap_or(0) > 0
        {}
        Ok(kept)
    }

    fn read(&self, pipe: &Receiver, kept: &mut Vec<u8>, most: usize) -> io::Result<usize> {
        let mut chunk = [0; 8 << 10];
        let length = rustix::io::read(pipe, &mut chunk[..])?;
        let chunk = &chunk[..length];
        kept.extend_from_slice(chunk);
        kept.drain(..kept.len().saturating_sub(most));
        if let Some(callback) = self.on_line {
            let text =
                String::from_utf8_lossy(split_trailer(chunk).map_or(chunk, |(said, _)| said));
            let latest = text.rsplit(['\n', '\r']).map(str::trim).find(|line| !line.is_empty());
            if let Some(line) = latest {
                callback(&printable(line));
            }
        }
        Ok(length)
    }
}

/// Splits stderr into what the program wrote, and the helper's report of how it ended.
fn split_trailer(stderr: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = stderr.windows(TRAILER.len()).rposition(|window| window == TRAILER)?;
    let rest = &stderr[at + TRAILER.len()..];
    Some((&stderr[..at], &rest[..rest.iter().position(|byte| *byte == b'\n')?]))
}

/// Retries on `ETXTBSY`: if the guest's file was just written, another thread's child may have it open.
pub async fn when_not_busy<T>(mut spawn: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..200 {
        match spawn() {
            Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {}
            spawned => return spawned,
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    spawn()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell() -> (tempfile::TempDir, Tool) {
        let state = tempfile::tempdir().unwrap();
        let guest = StateDir::open(Some(state.path().into())).unwrap().guest().unwrap();
        (state, Tool { guest, program: "/bin/sh".into(), env: Vec::new() })
    }

    #[tokio::test]
    async fn a_failure_gives_the_last_words_and_a_daemon_holds_nothing_up() {
        let (_state, sh) = shell();
        let output =
            sh.subprocess(["-c", "sleep 3 & seq 100000"]).limit(Duration::from_secs(2)).run().await;
        assert_eq!(output.unwrap().lines().count(), 100_000);
        let error = sh.subprocess(["-c", "seq 100000 >&2; exit 3"]).run().await.unwrap_err();
        assert_eq!(error.message(), "99998; 99999; 100000");
        let error = sh.subprocess(["-c", "sleep 600"]).limit(Duration::from_secs(1)).run().await;
        assert_eq!(error.unwrap_err().message(), "sh did not finish within 1s");
    }

    #[tokio::test]
    async fn only_a_cancellable_subprocess_ends_with_its_future() {
        let (state, sh) = shell();
        for (name, is_cancellable) in [("cancelled", true), ("finished", false)] {
            let (path, started) = (state.path().join(name), tokio::sync::Notify::new());
            let script = ["-c", "echo started; sleep 1; touch \"$0\"", path.to_str().unwrap()];
            let tell = |_: &str| started.notify_one();
            let subprocess = sh.subprocess(script).on_line(&tell);
            tokio::select! {
                result = if is_cancellable { subprocess.cancellable() } else { subprocess }.run() => panic!("{result:?}"),
                () = started.notified() => {}
            }
        }
        while !state.path().join("finished").exists() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        assert!(!state.path().join("cancelled").exists());
    }
}
