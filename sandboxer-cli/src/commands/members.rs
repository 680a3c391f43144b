//! `grant`, `revoke` and `members`.

use clap::Subcommand;
use sandboxer_core::{Member, Result, Sandbox};

use super::Context;
use super::target::Target;
use crate::terminal::table;

#[derive(Subcommand)]
pub enum Verb {
    /// Make a member a driver of a sandbox
    Grant {
        #[command(flatten)]
        target: Target,
        /// The member's name
        name: String,
        /// Let them act as any account, root included
        #[arg(long)]
        sudo: bool,
    },
    /// Take a grant back, and end what that member started
    Revoke {
        #[command(flatten)]
        target: Target,
        /// The member's name
        name: String,
    },
    /// List a sandbox's drivers
    Members(Target),
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Grant { target, name, sudo } => {
                cx.output.show_record(&cx.attach(target)?.grant(name).sudo(sudo).await?)?
            }
            Self::Revoke { target, name } => revoke(cx, &cx.attach(target)?, &name).await?,
            Self::Members(target) => list(cx, &cx.attach(target)?).await?,
        }
        Ok(0)
    }
}

async fn list(cx: &Context, sandbox: &Sandbox) -> Result<()> {
    let members = sandbox.members().await?;
    let row = |member: &Member| {
        [
            member.name.clone(),
            member.user.clone().unwrap_or_default(),
            if member.sudo { "yes" } else { "" }.into(),
        ]
    };
    cx.output.show(&members, || table::rows(["MEMBER", "USER", "SUDO"], members.iter().map(row)))
}

async fn revoke(cx: &Context, sandbox: &Sandbox, name: &str) -> Result<()> {
    sandbox.revoke(name).await?;
    cx.output.show(&serde_json::json!({ "revoked": name }), || format!("revoked {name:?}\n"))
}
