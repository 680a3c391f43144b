//! The profile's `[ssh]` table, and the system's OpenSSH.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use wildcard::WildcardBuilder;

use super::Link;
use crate::host::{Tool, find_program};
use crate::profile::Profile;
use crate::state::StateDir;
use crate::{Error, ErrorCode, Reachability, Result};

/// These outrank the user's configuration.
pub const OPTIONS: [&str; 14] = [
    "-T",
    // Nobody is there to answer a question, and a host's key is never taken on trust.
    "-oBatchMode=yes",
    "-oStrictHostKeyChecking=yes",
    "-oConnectTimeout=20",
    "-oServerAliveInterval=15",
    "-oServerAliveCountMax=3",
    // Nothing of ours is lent to a machine that runs a workload.
    "-oForwardAgent=no",
    "-oForwardX11=no",
    "-oClearAllForwardings=yes",
    // No Kerberos ticket. Unlike the option, this flag is known to a build without GSSAPI.
    "-k",
    "-oPermitLocalCommand=no",
    "-oRemoteCommand=none",
    // A server allows ten sessions on one connection.
    "-oControlPath=none",
    "-oLogLevel=ERROR",
];

/// Settings to override if `ssh -G` shows them, by the start of that line. An older OpenSSH would refuse
/// these options.
const IF_SET: [(&str, &str); 5] = [
    // From 9.5 on, that a server has dropped the connection is said only at the level that prints banners too.
    ("logverbose", "-oLogVerbose=packet.c:sshpkt_vfatal():*"),
    // The first `SetEnv` is the only one that counts, and it cannot be empty.
    ("setenv ", "-oSetEnv=SANDBOXER=1"),
    ("stdinnull yes", "-oStdinNull=no"),
    ("sessiontype ", "-oSessionType=default"),
    ("forkafterauthentication yes", "-oForkAfterAuthentication=no"),
];

/// What `ssh` needs in order to log in, even if a `SendEnv` matches it. Each holds only a path.
const NEEDED: [&str; 4] = ["PATH", "HOME", "SSH_AUTH_SOCK", "KRB5CCNAME"];

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Ssh {
    pub host: Option<String>,
    port: Option<u16>,
    identity_file: Option<PathBuf>,
    config_file: Option<PathBuf>,
    tunnel: Option<serde_json::Value>,
}

impl Ssh {
    pub fn of(profile: &Profile) -> Result<Self> {
        let mut ssh: Self = profile.settings("ssh")?;
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "@._-:/%[]+".contains(c);
        if ssh.host.as_ref().is_some_and(|host| {
            host.is_empty() || host.starts_with('-') || !host.chars().all(is_plain)
        }) {
            return Err(profile.mistake("ssh.host", "is not HOST, USER@HOST or an ssh:// address"));
        }
        for (key, path) in [
            ("ssh.identity_file", &mut ssh.identity_file),
            ("ssh.config_file", &mut ssh.config_file),
        ] {
            *path = path.as_deref().map(|path| profile.host_path(key, path)).transpose()?;
        }
        Ok(ssh)
    }

    pub fn program() -> Result<PathBuf> {
        find_program("ssh").ok_or_else(|| {
            Error::new(
                ErrorCode::BackendUnavailable,
                "OpenSSH is not installed: there is no `ssh` on PATH",
            )
            .with_hint("install your distribution's OpenSSH client")
        })
    }

    pub fn required_host(&self) -> Result<&str> {
        self.host.as_deref().ok_or_else(|| {
            Error::new(ErrorCode::BackendUnavailable, "no SSH host is set")
                .with_hint("set SANDBOXER_HOST, or ssh.host in the profile")
        })
    }

    /// The options that say where it is, and the host.
    fn destination(&self) -> Vec<String> {
        let path = |flag: &str, path: &Option<PathBuf>| {
            path.as_deref().map(|path| [flag.into(), path.display().to_string()])
        };
        let options = [
            path("-F", &self.config_file),
            path("-i", &self.identity_file),
            self.port.map(|port| ["-p".into(), port.to_string()]),
        ];
        options.into_iter().flatten().flatten().chain(self.host.clone()).collect()
    }

    pub async fn link(&self, state: &StateDir) -> Result<Link> {
        self.required_host()?;
        let mut ssh = Tool::with_our_environment(state, Self::program()?)?;
        let mut args: Vec<_> = OPTIONS.map(String::from).into();
        let show = [args.clone(), vec!["-G".into()], self.destination()].concat();
        let settings = ssh.subprocess(show).cancellable().run().await.map_err(explain)?;

        for (start, option) in IF_SET {
            if settings.lines().any(|line| line.starts_with(start)) {
                args.push(option.into());
            }
        }
        // A `SendEnv` adds to those before it, and no option takes it back. So `ssh` has nothing to send.
        let patterns = settings.lines().filter_map(|line| line.strip_prefix("sendenv "));
        // In a pattern of OpenSSH's, only `*` and `?` are special.
        for sent in
            patterns.flat_map(|it| WildcardBuilder::new(it.as_bytes()).without_escape().build())
        {
            ssh.env.retain(|(name, _)| {
                NEEDED.contains(&name.as_str()) || !sent.is_match(name.as_bytes())
            });
        }
        args.extend(self.destination());
        Link::new(state, ssh, args.into_iter().map(Into::into).collect(), explain)
    }

    /// How to reach a sandbox. On the SSH host, `command` opens a shell in it.
    pub fn reachability(&self, remote_dir: &Path, command: &[String]) -> Reachability {
        let line = match self.host {
            Some(_) => quote(
                ["ssh", "-t", "-akx", "-oClearAllForwardings=yes"]
                    .map(String::from)
                    .into_iter()
                    .chain(self.destination())
                    .chain([quote(command.iter().cloned())]),
            ),
            None => quote(command.iter().cloned()),
        };
        Reachability {
            ssh: self.host.clone(),
            remote_dir: Some(remote_dir.into()),
            ssh_command: Some(line),
            tunnel: self.tunnel.clone(),
            ..Reachability::default()
        }
    }
}

/// A line that a POSIX shell takes for these words.
pub fn quote(words: impl IntoIterator<Item = impl Into<String>>) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "@%+=:,./-_".contains(c);
    let quoted = |word: String| {
        if !word.is_empty() && word.chars().all(is_plain) {
            word
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    words.into_iter().map(Into::into).map(quoted).collect::<Vec<_>>().join(" ")
}

/// Adds the cause and the fix to an error that holds what `ssh` printed.
fn explain(error: Error) -> Error {
    let said = error.message().to_lowercase();
    let says = |words: &[&str]| words.iter().any(|words| said.contains(words));
    let (cause, hint) = if says(&["identification has changed"]) {
        let message =
            "the SSH host's key has changed, which could mean that someone is posing as it";
        return Error::new(ErrorCode::BackendUnavailable, message)
            .with_hint("find out why; `ssh` to it shows which entry of known_hosts is old");
    } else if says(&["host key verification failed"]) {
        (
            "the SSH host's key is not known",
            "connect to it once with `ssh`, and check its fingerprint",
        )
    } else if says(&["permission denied (", "too many authentication"]) {
        (
            "the SSH host refused the key",
            "set ssh.identity_file or load the key into an agent; a password cannot be asked for",
        )
    } else if says(&[
        "could not resolve",
        "connect to host",
        "timed out",
        "connection closed",
        "connection reset",
        "kex_exchange",
    ]) {
        ("the SSH host cannot be reached", "check ssh.host and ssh.port, and that `ssh` reaches it")
    } else {
        return error;
    };
    error.reword(ErrorCode::BackendUnavailable, |said| format!("{cause} ({said})")).with_hint(hint)
}
