//! The keys and the configuration with which its host logs in to a throwaway machine.
//!
//! With an `identity_file`, the image already has the account. Without one, a key pair is made for
//! this sandbox, and cloud-init is given its public half.

use std::net::Ipv4Addr;
use std::time::Duration;

use sandboxer_guest::error::Context;
use tokio::time::{Instant, sleep};

use super::qemu::{Machine, SEED};
use crate::backend::kit::remote::SHORT;
use crate::backend::kit::vm::{self, SSH_CONFIG, SSH_HOST};
use crate::model::format_duration;
use crate::{Error, ErrorCode, Result};

const SEEDED_LOGIN: &str = "sandbox";

impl Machine<'_> {
    async fn put(&self, name: &str, contents: impl Into<Vec<u8>>) -> Result<()> {
        self.runner.write(&self.remote.dir.join(name), contents.into(), 0o600).await
    }

    pub async fn make_keys(&mut self) -> Result<()> {
        let login = self.settings.login.as_deref().unwrap_or(SEEDED_LOGIN);
        self.remote.facts.login = login.into();
        if let Some(key) = &self.settings.host_key {
            self.put("known_hosts", format!("{SSH_HOST} {}\n", key.trim())).await?;
        }
        if let Some(path) = &self.settings.identity_file {
            let key = std::fs::read(path).context(|| format!("cannot read {path:?}"))?;
            return self.put("key", key).await;
        }
        let public = vm::make_key(&self.runner, &self.remote.dir).await?;
        let user = serde_json::json!({
            "name": login, "shell": "/bin/sh", "sudo": "ALL=(ALL) NOPASSWD:ALL", "ssh_authorized_keys": [public],
            // An sshd without PAM refuses a locked account, and no password has this hash.
            "lock_passwd": false, "passwd": "*",
        });
        let config = serde_json::json!({ "users": [user], "ssh_deletekeys": false, "ssh_genkeytypes": ["ed25519"] });
        self.put(&format!("{SEED}/user-data"), format!("#cloud-config\n{config}\n")).await?;
        self.put(&format!("{SEED}/meta-data"), format!("instance-id: {}\n", self.context.id()))
            .await
    }

    /// Returns once a login succeeds. Unless the profile has the machine's key, the first that it shows
    /// is noted: nobody else can answer on a port that our own QEMU holds.
    pub async fn log_in(&self) -> Result<()> {
        let facts = &self.remote.facts;
        let limit = self.settings.boot_timeout;
        let config = vm::ssh_config(Ipv4Addr::LOCALHOST.into(), facts.port, &facts.login);
        self.put(SSH_CONFIG, config).await?;
        let attempt = r#"
            port=$1; shift
            kill -0 "$(cat qemu.pid)" 2>/dev/null || { echo QEMU has exited >&2; exit 1; }
            [ -s known_hosts ] || for seconds in 2 2 2 15; do
                ssh-keyscan -T $seconds -t ed25519 -p "$port" 127.0.0.1 2>/dev/null | sed -n 's/^[^# ][^ ]*/vm/p' >known_hosts
                [ ! -s known_hosts ] || break
            done
            [ -s known_hosts ] || { echo its SSH server does not answer >&2; exit 1; }
            exec "$@""#;
        let start = ["sh", "-c", attempt, "sh", &facts.port.to_string()].map(Into::into);
        let argv = [&start[..], &vm::argv("true")].concat();
        let deadline = Instant::now() + limit;
        loop {
            let attempt = self.runner.run_in(&self.remote.dir, argv.clone(), None, SHORT);
            let error = match attempt.await {
                Err(error) if error.code() == ErrorCode::BackendFailed => error,
                done => return done.map(drop),
            };
            let said = error.message();
            let (message, hint) = if said.contains("QEMU has exited") {
                (
                    format!("the machine stopped as it booted{}", self.last_output().await),
                    "check the image and vm-packer.qemu_args",
                )
            } else if said.contains("Host key verification failed") {
                (
                    "the machine's SSH key is not the one that was expected".into(),
                    "check vm-packer.host_key",
                )
            } else if Instant::now() < deadline {
                sleep(Duration::from_millis(500)).await;
                continue;
            } else {
                (
                    format!(
                        "no login to the machine worked within {}: {said}",
                        format_duration(limit)
                    ),
                    "the image needs an SSH server, and either cloud-init or vm-packer.login and identity_file; \
                     if it is only slow, raise vm-packer.boot_timeout",
                )
            };
            return Err(Error::new(ErrorCode::BackendFailed, message).with_hint(hint));
        }
    }
}
