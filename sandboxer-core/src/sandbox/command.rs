//! What a caller asks to run, and the profile's say in it.

use std::ffi::{OsStr, OsString};

use sandboxer_guest::wire::{self, MAX_REQUEST};
use wildcard::WildcardBuilder;

use super::files::MAX_PATH;
use crate::connection::exec::Approved;
use crate::model::MAX_DURATION;
use crate::model::options::ExecOptions;
use crate::profile::{DEFAULT_MAX_OUTPUT, MAX_OUTPUT, is_route, is_variable_name};
use crate::state::Record;
use crate::{AuditEntry, Error, ErrorCode, Result};

const ROUTES_VARIABLE: &str = "SANDBOXER_CREDENTIAL_ROUTES";

/// A command as the caller gave it, not yet checked.
pub struct Command {
    pub argv: Vec<OsString>,
    pub options: ExecOptions,
}

/// The setters that `Exec`, `Spawn` and `OpenShell` share.
macro_rules! setters {
    () => {
        /// Starts the command in this folder. A relative path starts at the sandbox's `workdir`.
        pub fn cwd(mut self, path: impl AsRef<Path>) -> Self {
            self.options.cwd = Some(path.as_ref().into());
            self
        }

        /// Sets a variable, unless the profile's `deny_env` refuses its name.
        pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
            self.options.env.push((name.as_ref().into(), value.as_ref().into()));
            self
        }

        /// Sends the command's stderr into its stdout, in the order written.
        pub fn merge_stderr(mut self, merge: bool) -> Self {
            self.options.merge_stderr = merge;
            self
        }

        /// Runs the command as this account, on a backend that has accounts.
        pub fn user(mut self, user: impl Into<String>) -> Self {
            self.options.user = Some(user.into());
            self
        }

        /// Names routes of the profile's catalog. They are checked, audited, and listed with commas in
        /// `SANDBOXER_CREDENTIAL_ROUTES`. No credential is fetched or passed.
        pub fn credential_routes(
            mut self,
            routes: impl IntoIterator<Item = impl Into<String>>,
        ) -> Self {
            self.options.credential_routes.extend(routes.into_iter().map(Into::into));
            self
        }
    };
}
pub(super) use setters;

impl Command {
    /// Adds the command to `entry`. What is not a name or a route may be a secret put in the wrong
    /// place, and is not repeated here or in an error.
    pub fn describe(&self, entry: AuditEntry) -> AuditEntry {
        let options = &self.options;
        let or_withheld = |text: String, is_well_formed: bool| {
            if is_well_formed { text } else { "(malformed)".into() }
        };
        let names = options.env.iter().map(|(name, _)| name);
        let mut room = MAX_REQUEST;
        let fitting = self.argv.iter().map_while(|arg| {
            room = room.checked_sub(arg.len() + 1)?;
            Some(AuditEntry::text(arg))
        });
        AuditEntry {
            argv: fitting.collect(),
            cwd: options.cwd.as_ref().map(AuditEntry::text),
            env_names: names
                .map(|name| {
                    or_withheld(AuditEntry::text(name), is_variable_name(name.as_encoded_bytes()))
                })
                .collect(),
            credential_routes: options
                .credential_routes
                .iter()
                .map(|route| or_withheld(route.clone(), is_route(route)))
                .collect(),
            user: options.user.clone(),
            ..entry
        }
    }

    /// Checks the command against the profile, and fills in the profile's defaults.
    pub fn approve(self, record: &Record, has_stdin: bool) -> Result<Approved> {
        self.check_form()?;
        self.check_size()?;
        self.check_credentials(record)?;
        let Self { argv, mut options } = self;
        if !options.credential_routes.is_empty() {
            options.env.push((ROUTES_VARIABLE.into(), options.credential_routes.join(",").into()));
        }
        let policy = &record.profile.exec;
        let exec = wire::Exec {
            argv,
            cwd: options.cwd.map(Into::into),
            env: options.env,
            stdin: has_stdin,
            merge_stderr: options.merge_stderr,
            user: options.user,
            timeout: Some(options.timeout.unwrap_or(policy.timeout).min(MAX_DURATION)),
        };
        Ok(Approved {
            exec,
            shell: None,
            max_output: options.max_output.unwrap_or(policy.max_output) as usize,
            is_cap_chosen: options.max_output.is_some() || policy.max_output != DEFAULT_MAX_OUTPUT,
        })
    }

    /// The same for the text of a command, which is checked as an argument of its shell is.
    pub fn approve_for(mut self, shell: u64, record: &Record) -> Result<Approved> {
        self.argv.insert(0, "sh".into());
        let mut approved = self.approve(record, false)?;
        approved.exec.argv.remove(0);
        Ok(Approved { shell: Some(shell), ..approved })
    }

    fn check_form(&self) -> Result<()> {
        let Self { argv, options } = self;
        let has_nul = |text: &OsStr| text.as_encoded_bytes().contains(&0);
        let problem: String = if argv.first().is_none_or(|program| program.is_empty()) {
            "the argv is empty: it needs at least the name of a program".into()
        } else if let Some(index) = argv.iter().position(|arg| has_nul(arg)) {
            format!("argv[{index}] holds a NUL byte")
        } else if options.cwd.as_ref().is_some_and(|cwd| has_nul(cwd.as_os_str())) {
            "the cwd holds a NUL byte".into()
        } else if !options.env.iter().all(|(name, _)| is_variable_name(name.as_encoded_bytes())) {
            "the name of a variable is empty, or holds a `=` or a NUL byte".into()
        } else if let Some((name, _)) = options.env.iter().find(|(_, value)| has_nul(value)) {
            format!("the value of {name:?} holds a NUL byte")
        } else if options.timeout.is_some_and(|timeout| timeout.is_zero()) {
            "the timeout must be more than zero".into()
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }

    fn check_size(&self) -> Result<()> {
        let too_large = |message: &str| Error::new(ErrorCode::TooLarge, message);
        // The kernel takes no longer path. The guest's error would quote it, and not fit in a frame.
        if self.argv[0].len() >= MAX_PATH {
            return Err(too_large("the program's name is longer than 4095 bytes"));
        }
        if self.options.cwd.as_ref().is_some_and(|cwd| cwd.as_os_str().len() >= MAX_PATH) {
            return Err(too_large("the cwd is longer than 4095 bytes"));
        }
        if self.options.max_output.is_some_and(|bytes| bytes > MAX_OUTPUT) {
            return Err(too_large("max_output is at most 1GiB").with_hint("stream the output"));
        }
        Ok(())
    }

    fn check_credentials(&self, record: &Record) -> Result<()> {
        let refuse = |message: String, hint: &str| {
            Err(Error::new(ErrorCode::CredentialRefused, message).with_hint(hint))
        };
        for route in &self.options.credential_routes {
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
        for (name, _) in &self.options.env {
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

/// Whether `name` fits `pattern`, whatever the case. Only `*` is special: it is any run of bytes.
fn matches(pattern: &[u8], name: &[u8]) -> bool {
    let builder = WildcardBuilder::new(pattern).without_one_metasymbol().without_escape();
    // With no escapes, every pattern is valid.
    builder.case_insensitive(true).build().is_ok_and(|wildcard| wildcard.is_match(name))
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
        ("A?", "AB", false),
        ("A\\*", "A\\B", true),
    ] {
        assert_eq!(matches(pattern.as_bytes(), name.as_bytes()), expected, "{pattern} {name}");
    }
}
