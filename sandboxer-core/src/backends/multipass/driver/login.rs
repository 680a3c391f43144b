//! Setting up `ssh` to an instance.
//!
//! `multipass exec` drops what its stdin has past 2 MiB, and stalls on a large reply. So it carries only the keys.

use super::instance::Instance;
use crate::backend::kit::vm::{self, SSH_CONFIG, SSH_HOST};
use crate::{Error, ErrorCode, Result};

/// Takes our key in place of the one that a clone has from its source. Prints the login and the machine's key.
const EXCHANGE: &str = r#"
    set -e; umask 077; mkdir -p ~/.ssh; cd ~/.ssh; touch authorized_keys
    { grep -v ' sandboxer$' authorized_keys || true; echo "$0"; } >authorized_keys.new
    mv authorized_keys.new authorized_keys
    echo; id -un; cut -d' ' -f1,2 /etc/ssh/ssh_host_ed25519_key.pub"#;

impl Instance<'_> {
    /// Writes the files with which [`vm::argv`] reaches the machine. Gives the login's name.
    pub async fn let_ssh_in(&self) -> Result<String> {
        let failed = |what: &str| {
            Error::new(ErrorCode::BackendFailed, format!("the instance has no {what}"))
        };
        let dir = &self.remote.dir;
        let key = vm::make_key(&self.runner, dir).await?;
        let exec =
            ["exec", "--no-map-working-directory", self.name, "--", "sh", "-c", EXCHANGE, &key];
        let said = self.client.run(&exec).await?;
        let mut lines = said.lines().rev();
        let host_key = lines.next().unwrap_or_default();
        let login =
            lines.next().filter(|name| vm::is_login(name)).ok_or_else(|| failed("login"))?;

        // The first is the daemon's own way in. The rest are what the machine says of itself.
        let info = self.client.info(self.name).await?.unwrap_or_default();
        let address = info["ipv4"][0].as_str().and_then(|text| text.parse().ok());
        let config = vm::ssh_config(address.ok_or_else(|| failed("address"))?, 22, login);
        self.runner
            .write(&dir.join("known_hosts"), format!("{SSH_HOST} {host_key}\n").into(), 0o600)
            .await?;
        self.runner.write(&dir.join(SSH_CONFIG), config.into(), 0o600).await?;
        Ok(login.into())
    }
}
