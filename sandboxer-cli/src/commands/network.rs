//! `network`.

use clap::Subcommand;
use sandboxer_core::Result;
use sandboxer_core::profile::NetworkMode;

use super::Context;
use super::target::Target;
use crate::terminal::output;

#[derive(Subcommand)]
pub enum Verb {
    /// Show or change what a running sandbox can reach
    Network {
        #[command(flatten)]
        target: Target,
        /// none, allowlist or internet [default: the present one]
        #[arg(long)]
        mode: Option<NetworkMode>,
        /// Add a name, an address or a range to network.allow, such as pypi.org or git.example.com:22
        #[arg(long, value_name = "HOST")]
        allow: Vec<String>,
        /// Remove an entry from network.allow, and end its connections
        #[arg(long, value_name = "HOST")]
        deny: Vec<String>,
    },
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        let Self::Network { target, mode, allow, deny } = self;
        let sandbox = cx.attach(target)?;
        let mut change = sandbox.set_network();
        if let Some(mode) = mode {
            change = change.mode(mode);
        }
        for entry in allow {
            change = change.also_allow(entry);
        }
        for entry in deny {
            change = change.deny(entry);
        }
        let status = change.await?;
        status.warnings.iter().for_each(output::warn);
        cx.output.show(&status, || {
            let entries = status.enforced.allow.iter().map(|entry| format!("  {entry}\n"));
            format!("{}\n{}", status.enforced.network, entries.collect::<String>())
        })?;
        Ok(0)
    }
}
