//! From a request to a running process, or to the reason why there is none.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;

use super::environment::Environment;
use crate::error::{Fault, FaultKind};
use crate::init::accounts::Account;
use crate::init::processes::marks::CARRIER;
use crate::sys::{Program, SpawnError, Step};

/// A command with everything about it decided.
pub struct Command {
    pub argv: Vec<OsString>,
    pub cwd: PathBuf,
    pub env: Environment,
    pub account: Option<Arc<Account>>,
    pub max_processes: Option<u64>,
}

impl Command {
    pub fn program<'a>(
        &'a self,
        stdio: [BorrowedFd<'a>; 3],
        has_terminal: bool,
        mark: u64,
    ) -> Result<Program<'a>, Fault> {
        Ok(Program {
            candidates: self.candidates().into_iter().map(c_string).collect::<Result<_, _>>()?,
            argv: self.argv.iter().map(c_string).collect::<Result<_, _>>()?,
            env: self.env.assignments().map(c_string).collect::<Result<_, _>>()?,
            cwd: c_string(&self.cwd)?,
            stdio,
            has_terminal,
            mark: (CARRIER.resource, mark),
            max_processes: self.max_processes,
            credentials: self.account.as_ref().map(|account| &account.credentials),
            oom_score: None,
        })
    }

    pub fn explain(&self, SpawnError { step, error }: SpawnError) -> Fault {
        let name = self.name();
        match (step, Errno::from_io_error(&error)) {
            (Step::Prepare, Some(Errno::AGAIN)) => Fault::new(
                FaultKind::Exhausted,
                "cannot start a process: the sandbox has as many as it may",
            ),
            (Step::Become, _) => {
                let user = self.account.as_ref().map_or("", |account| &account.name);
                Fault::os(format_args!("cannot become {user:?}"), error)
            }
            (Step::Prepare, _) => Fault::os("cannot start a process", error),
            (Step::Chdir, _) => Fault::os(format_args!("cannot run in {:?}", self.cwd), error),
            (Step::Exec, Some(Errno::NOENT)) => {
                let cause = if self.candidates().iter().any(|path| self.cwd.join(path).exists()) {
                    "the interpreter that it names is not in the sandbox"
                } else if name.as_bytes().contains(&b'/') {
                    "no such file in the sandbox"
                } else {
                    "no such program on the sandbox's PATH"
                };
                Fault::new(FaultKind::ProgramNotFound, format!("cannot run {name:?}: {cause}"))
            }
            (Step::Exec, Some(Errno::NOEXEC)) => {
                let message = format!("cannot run {name:?}: not a program, and it has no #! line");
                Fault::new(FaultKind::PermissionDenied, message)
            }
            (Step::Exec, _) => Fault::os(format_args!("cannot run {name:?}"), error),
        }
    }

    fn name(&self) -> &OsStr {
        self.argv.first().map_or(OsStr::new(""), OsString::as_os_str)
    }

    fn candidates(&self) -> Vec<PathBuf> {
        if self.name().as_bytes().contains(&b'/') {
            return vec![self.name().into()];
        }
        std::env::split_paths(self.env.path()).map(|dir| Path::join(&dir, self.name())).collect()
    }
}

fn c_string(text: impl Into<OsString>) -> Result<CString, Fault> {
    CString::new(text.into().into_vec())
        .map_err(|_| Fault::new(FaultKind::Invalid, "a command cannot hold a NUL byte"))
}
