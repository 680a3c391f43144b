//! What a caller asks to run, and the profile's say in it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use sandboxer_guest::wire::{self, MAX_REQUEST};

use crate::connection::exec::Approved;
use crate::model::MAX_DURATION;
use crate::profile::{DEFAULT_MAX_OUTPUT, MAX_OUTPUT, is_route, is_variable_name};
use crate::state::Record;
use crate::{AuditEntry, Error, ErrorCode, Result};

const ROUTES_VARIABLE: &str = "SANDBOXER_CREDENTIAL_ROUTES";

#[derive(Default)]
pub struct Command {
    pub argv: Vec<OsString>,
    pub cwd: Option<PathBuf>,
    pub env: Vec<(OsString, OsString)>,
    pub timeout: Option<Duration>,
    pub max_output: Option<u64>,
    pub merge_stderr: bool,
    pub user: Option<String>,
    pub credential_routes: Vec<String>,
}

/// The methods of every builder that has a `command`.
macro_rules! setters {
    () => {
        /// Starts it in this folder. A relative path starts at the sandbox's `workdir`.
        pub fn cwd(mut self, path: impl AsRef<Path>) -> Self {
            self.command.cwd = Some(path.as_ref().into());
            self
        }

        /// Sets a variable, unless the profile's `deny_env` refuses its name.
        pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
            self.command.env.push((name.as_ref().into(), value.as_ref().into()));
            self
        }

        /// Sends its stderr into its stdout, in the order written.
        pub fn merge_stderr(mut self, merge: bool) -> Self {
            self.command.merge_stderr = merge;
            self
        }

        /// Runs it as this account, on a backend that has accounts.
        pub fn user(mut self, user: impl Into<String>) -> Self {
            self.command.user = Some(user.into());
            self
        }

        /// Names routes of the profile's catalog. They are checked, audited, and listed with commas in
        /// `SANDBOXER_CREDENTIAL_ROUTES`. No credential is fetched or passed.
        pub fn credential_routes(
            mut self,
            routes: impl IntoIterator<Item = impl Into<String>>,
        ) -> Self {
            self.command.credential_routes.extend(routes.into_iter().map(Into::into));
            self
        }
    };
}
pub(super) use setters;

impl Command {
    /// Adds the command to `entry`. What is not a name or a route may be a secret put in the wrong
    /// place, and is not repeated here or in an error.
    pub fn describe(&self, entry: AuditEntry) -> AuditEntry {
        let or_withheld =
            |text: String, is_sound: bool| if is_sound { text } else { "(malformed)".into() };
        let names = self.env.iter().map(|(name, _)| name);
        let mut room = MAX_REQUEST;
        let fitting = self.argv.iter().map_while(|arg| {
            room = room.checked_sub(arg.len() + 1)?;
            Some(AuditEntry::text(arg))
        });
        AuditEntry {
            argv: fitting.collect(),
            cwd: self.cwd.as_ref().map(AuditEntry::text),
            env_names: names
                .map(|name| {
                    or_withheld(AuditEntry::text(name), is_variable_name(name.as_encoded_bytes()))
                })
                .collect(),
            credential_routes: self
                .credential_routes
                .iter()
                .map(|route| or_withheld(route.clone(), is_route(route)))
                .collect(),
            user: self.user.clone(),
            ..entry
        }
    }

    pub fn approve(mut self, record: &Record, has_stdin: bool) -> Result<Approved> {
        self.check_form()?;
        self.check_credentials(record)?;
        if !self.credential_routes.is_empty() {
            self.env.push((ROUTES_VARIABLE.into(), self.credential_routes.join(",").into()));
        }
        let policy = &record.profile.exec;
        let exec = wire::Exec {
            argv: self.argv,
            cwd: self.cwd.map(Into::into),
            env: self.env,
            stdin: has_stdin,
            merge_stderr: self.merge_stderr,
            user: self.user,
            timeout: Some(self.timeout.unwrap_or(policy.timeout).min(MAX_DURATION)),
        };
        Ok(Approved {
            exec,
            max_output: self.max_output.unwrap_or(policy.max_output) as usize,
            is_cap_chosen: self.max_output.is_some() || policy.max_output != DEFAULT_MAX_OUTPUT,
        })
    }

    fn check_form(&self) -> Result<()> {
        let has_nul = |text: &std::ffi::OsStr| text.as_encoded_bytes().contains(&0);
        let problem: String = if self.argv.first().is_none_or(|program| program.is_empty()) {
            "the argv is empty: it needs at least the name of a program".into()
        } else if let Some(index) = self.argv.iter().position(|arg| has_nul(arg)) {
            format!("argv[{index}] holds a NUL byte")
        } else if self.cwd.as_ref().is_some_and(|cwd| has_nul(cwd.as_os_str())) {
            "the cwd holds a NUL byte".into()
        } else if !self.env.iter().all(|(name, _)| is_variable_name(name.as_encoded_bytes())) {
            "the name of a variable is empty, or holds a `=` or a NUL byte".into()
        } else if let Some((name, _)) = self.env.iter().find(|(_, value)| has_nul(value)) {
            format!("the value of {name:?} holds a NUL byte")
        } else if self.timeout.is_some_and(|timeout| timeout.is_zero()) {
            "the timeout must be more than zero".into()
        } else if self.max_output.is_some_and(|bytes| bytes > MAX_OUTPUT) {
            return Err(Error::new(ErrorCode::TooLarge, "max_output is at most 1GiB")
                .with_hint("stream the output"));
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    fn check_credentials(&self, record: &Record) -> Result<()> {
        let refuse = |message: String, hint: &str| {
            Err(Error::new(ErrorCode::CredentialRefused, message).with_hint(hint))
        };
        for route in &self.credential_routes {
            if !is_route(route) {
                let message = "a credential route is not an id of the form [a-z0-9][a-z0-9._/-]*";
                return refuse(message.into(), "a route names a credential, and never holds one");
            }
            if !record.profile.credentials.routes.contains(route) {
                let message = format!(
                    "the credential route {route:?} is not in the catalog of {}",
                    record.profile_name
                );
                return refuse(message, "add it to credentials.routes in the profile");
            }
        }
        for (name, _) in &self.env {
            if name == ROUTES_VARIABLE {
                return refuse(
                    format!("a request may not set {ROUTES_VARIABLE}"),
                    "name credential routes instead",
                );
            }
            let denied = |pattern: &&String| matches(pattern.as_bytes(), name.as_encoded_bytes());
            if let Some(pattern) = record.profile.exec.deny_env.iter().find(denied) {
                let message = format!(
                    "a request may not set {name:?}: it matches {pattern:?} in exec.deny_env"
                );
                return refuse(
                    message,
                    "name a credential route instead, or change exec.deny_env in the profile",
                );
            }
        }
        Ok(())
    }
}

/// A pattern with `*` for any run of bytes, in either case.
fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let (pattern, name) = (pattern.to_ascii_uppercase(), name.to_ascii_uppercase());
    let mut parts = pattern.split(|byte| *byte == b'*');
    let Some(rest) = parts.next().and_then(|first| name.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let after = |rest: &'_ [u8], part: &[u8]| {
        (0..=rest.len()).find(|at| rest[*at..].starts_with(part)).map(|at| at + part.len())
    };
    parts
        .try_fold(rest, |rest, part| Some(&rest[after(rest, part)?..]))
        .is_some_and(|rest| rest.ends_with(last))
}

#[test]
fn a_star_matches_any_run() {
    for (pattern, name, expected) in [
        ("*TOKEN", "GITHUB_TOKEN", true),
        ("*TOKEN", "npm_token", true),
        ("*TOKEN", "TOKENIZERS_PARALLELISM", false),
        ("*SECRET*", "SECRET", true),
        ("*SECRET*", "AWS_SECRET_KEY", true),
        ("A*A", "A", false),
        ("A*B*B", "AB", false),
        ("PATH", "PATH", true),
        ("PATH", "PATHS", false),
    ] {
        assert_eq!(matches(pattern.as_bytes(), name.as_bytes()), expected, "{pattern} {name}");
    }
}
