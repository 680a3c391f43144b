//! Running the host's git, so that it runs nothing which a repository names.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandboxer_guest::error::Context;

use super::object::{Object, is_id};
use super::repositories::git_dir_of;
use crate::host::{Tool, find_program};
use crate::state::StateDir;
use crate::{Error, ErrorCode, Result};

/// How long one git command may take.
pub const LIMIT: Duration = Duration::from_secs(3600);

/// How much of git's output is read into memory.
const MAX_READ: u64 = 256 << 20;

/// A repository's own config may name programs in its work tree, which an earlier apply has written. Or
/// the config itself may have been pulled from a sandbox.
pub const RUN_NOTHING: [&str; 4] = ["-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"];

/// Git would fetch a missing object by a command in that config. Only the environment overrules its
/// `protocol.NAME.allow`.
pub const FETCH_NOTHING: [(&str, &str); 2] =
    [("GIT_ALLOW_PROTOCOL", ""), ("GIT_NO_LAZY_FETCH", "1")];

/// Git, for one repository of the host. A command that fails is `backend_failed`.
pub struct Git {
    /// The options that choose the repository.
    place: [OsString; 2],
    tool: Tool,
    /// The uid and gid to run git as, when root works in another user's repository.
    owner: Option<[u32; 2]>,
    state: StateDir,
}

impl Git {
    /// For the repository whose top is `top`. `None` if there is none, or no git.
    pub fn at(state: &StateDir, top: &Path) -> Result<Option<Self>> {
        let git_dir = git_dir_of(top).and_then(|dir| dir.metadata().ok());
        let (Some(git_dir), Some(program)) = (git_dir, find_program("git")) else {
            return Ok(None);
        };
        let runs_as_owner = rustix::process::geteuid().is_root() && git_dir.uid() != 0;
        // In a hook, the caller's `GIT_DIR` and its kin would name another repository.
        let kept = ["PATH", "HOME"].into_iter().take(if runs_as_owner { 1 } else { 2 });
        let env = kept.filter_map(|name| Some((name.into(), std::env::var_os(name)?)));
        let env = env.chain(FETCH_NOTHING.map(|(name, value)| (name.into(), value.into())));
        Ok(Some(Self {
            place: ["-C".into(), top.into()],
            tool: Tool { guest: state.guest()?, program, env: env.collect() },
            owner: runs_as_owner.then(|| [git_dir.uid(), git_dir.gid()]),
            state: state.clone(),
        }))
    }

    /// For a git directory that we have made ourselves.
    pub fn in_scratch(&self, git_dir: &Path) -> Self {
        Self {
            place: ["--git-dir".into(), git_dir.into()],
            tool: self.tool.clone(),
            owner: None,
            state: self.state.clone(),
        }
    }

    /// The uid and gid that files in the repository must get, if they are not ours.
    pub fn owner(&self) -> Option<[u32; 2]> {
        self.owner
    }

    /// Runs a command, and gives its stdout.
    pub async fn run(&self, args: &[&str], stdin: Option<File>) -> Result<String> {
        self.start(args, stdin, None).await
    }

    /// Runs a command, and gives its stdout as a file with no name.
    pub async fn run_to_file(&self, args: &[&str], stdin: &[u8]) -> Result<File> {
        let action = || "cannot keep git's output";
        let mut file =
            self.state.in_scratch(|folder| Ok(tempfile::tempfile_in(folder).context(action)?))?;
        self.start(args, Some(input(stdin)?), Some(file.try_clone()?)).await?;
        file.rewind()?;
        Ok(file)
    }

    /// Runs a command whose stdout may be long, or no text.
    pub async fn read(&self, args: &[&str], stdin: &[u8]) -> Result<Vec<u8>> {
        let mut file = self.run_to_file(args, stdin).await?;
        if file.metadata()?.len() > MAX_READ {
            return Err(Error::new(ErrorCode::BackendFailed, "git's output is too large"));
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// A pack of all that `tips` lead to and `known` do not.
    pub async fn pack<'a>(
        &self,
        tips: impl IntoIterator<Item = &'a String>,
        known: impl IntoIterator<Item = &'a String>,
    ) -> Result<File> {
        let tips = tips.into_iter().map(|id| format!("{id}\n"));
        let revisions: String =
            tips.chain(known.into_iter().map(|id| format!("^{id}\n"))).collect();
        let args = ["pack-objects", "--revs", "--quiet", "--delta-base-offset", "--stdout"];
        self.run_to_file(&args, revisions.as_bytes()).await
    }

    /// Those of `ids` that the repository has.
    pub async fn present<'a>(&self, ids: impl Iterator<Item = &'a String>) -> Result<Vec<String>> {
        let lines: String = ids.map(|id| format!("{id}\n")).collect();
        let found = self.run(&CHECK_PRESENCE, Some(input(lines.as_bytes())?)).await?;
        Ok(ids_in(&found))
    }

    /// The object that each of `names` means, if there is one. No name may hold a line end.
    pub async fn objects(&self, names: &[impl AsRef<[u8]>]) -> Result<Vec<Option<Object>>> {
        let lines: Vec<_> = names.iter().flat_map(|name| [name.as_ref(), b"\n"]).collect();
        let output = self.read(&["cat-file", "--batch"], &lines.concat()).await?;
        let mut rest = &output[..];
        Ok(names.iter().map(|_| next_object(&mut rest)).collect())
    }

    /// The object that `name` means, if there is one.
    pub async fn object(&self, name: impl AsRef<[u8]>) -> Result<Option<Object>> {
        Ok(self.objects(&[name.as_ref()]).await?.pop().flatten())
    }

    /// The git directory that holds the objects.
    pub async fn common_dir(&self) -> Result<PathBuf> {
        let path = self.run(&["rev-parse", "--git-common-dir"], None).await?;
        Ok(Path::new(&self.place[1]).join(path.trim_end_matches('\n')))
    }

    async fn start(
        &self,
        args: &[&str],
        stdin: Option<File>,
        stdout: Option<File>,
    ) -> Result<String> {
        let mut argv = Vec::from(self.place.clone());
        argv.extend(RUN_NOTHING.iter().chain(args).map(Into::into));
        let mut tool = self.tool.clone();
        if let Some(ids) = self.owner {
            let [uid, gid] = ids.map(|id| id.to_string().into());
            argv.splice(..0, ["as".into(), uid, gid, tool.program.into()]);
            tool.program = tool.guest.clone();
        }
        let mut subprocess = tool.subprocess(argv).limit(LIMIT);
        if let Some(file) = stdin {
            subprocess = subprocess.stdin(file);
        }
        if let Some(file) = stdout {
            subprocess = subprocess.stdout(file);
        }
        subprocess.run().await
    }
}

/// Repeats each id of its input, with ` missing` after one that the repository lacks.
pub const CHECK_PRESENCE: [&str; 2] = ["cat-file", "--batch-check=%(objectname)"];

/// The lines of git's output that are an id and nothing else.
pub fn ids_in(output: &str) -> Vec<String> {
    output.lines().filter(|line| is_id(line)).map(String::from).collect()
}

/// Whether a pack holds any object. Its header ends with their number.
pub fn has_objects(pack: &File) -> io::Result<bool> {
    let mut count = [0; 4];
    std::os::unix::fs::FileExt::read_exact_at(pack, &mut count, 8)?;
    Ok(count != [0; 4])
}

/// `bytes`, as a command's stdin.
pub fn input(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

/// Takes one answer of `cat-file --batch`: `ID KIND SIZE` and the contents, or `NAME missing`.
fn next_object(rest: &mut &[u8]) -> Option<Object> {
    let line = rest.split_off(..=memchr::memchr(b'\n', rest)?)?;
    let words: Vec<_> = str::from_utf8(line).ok()?.split_whitespace().collect();
    let [id, kind, size] = words[..] else { return None };
    let size: usize = size.parse().ok()?;
    let body = rest.split_off(..=size)?[..size].to_vec();
    Some(Object { id: id.into(), kind: kind.into(), body })
}
