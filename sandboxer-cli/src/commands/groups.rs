//! `up` and `down`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueHint};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::UpOptions;
use sandboxer_core::profile::NetworkMode;
use sandboxer_core::{GroupStatus, Result, Status};
use serde_json::json;

use super::Context;
use super::target::{IdentityArgs, name_or_id};
use super::values::{assignments, duration, setting};
use crate::terminal::{output, table};

#[derive(Subcommand)]
pub enum Verb {
    /// Bring up the services of a compose file, each as a sandbox, with no engine
    Up(Box<UpArgs>),
    /// Destroy a group's services and its volumes
    Down {
        /// The group's name or its id
        group: String,
        /// The project in which to look for a name [default: every project]
        #[arg(long, env = "SANDBOXER_PROJECT")]
        project: Option<String>,
    },
}

#[derive(Args)]
pub struct UpArgs {
    /// A compose file, or its folder; several are merged [default: the one in this folder]
    #[arg(short, long, value_hint = ValueHint::AnyPath)]
    file: Vec<PathBuf>,
    /// The group's name; each service's sandbox is NAME-SERVICE [default: the file's, or its folder's]
    #[arg(long)]
    name: Option<String>,
    /// The folder that the files' paths start at, and cannot leave [default: that of the first file]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    project_dir: Option<PathBuf>,
    /// The value of a variable in the files; a NAME alone takes its value from this environment
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// A profile's name, or the path of one [default: agent-dev]
    #[arg(long)]
    profile: Option<PathBuf>,
    /// What the services reach beyond the group: none, allowlist, internet or open [default: none]
    #[arg(long, value_name = "MODE")]
    network: Option<NetworkMode>,
    /// A name, an address or a range that they can reach; without --network, they reach only these
    #[arg(long, value_name = "HOST")]
    allow: Vec<String>,
    /// Override the profile's time to live
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    ttl: Option<Duration>,
    /// Override any key of the profile, such as limits.memory=2GiB
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
    #[command(flatten)]
    identity: IdentityArgs,
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Up(args) => up(cx, *args).await,
            Self::Down { group, project } => {
                cx.broker.down(&group, project.as_deref()).await?;
                cx.output
                    .show(&json!({ "down": group }), || format!("{group} is down\n"))
                    .map(|()| 0)
            }
        }
    }
}

async fn up(cx: &Context, args: UpArgs) -> Result<u8> {
    let mut up = cx.broker.up(args.file).named_as_in_compose();
    if !args.allow.is_empty() {
        up = up.overrides(
            json!({ "network": { "mode": NetworkMode::Allowlist, "allow": args.allow } }),
        );
    }
    for (key, value) in args.set {
        up = up.set(key, value);
    }
    let up = up.with_options(UpOptions {
        name: args.name,
        project_dir: args.project_dir,
        env: Some(assignments(&args.env)),
        profile: args.profile,
        overrides: args.network.map(|mode| json!({ "network": { "mode": mode } })),
        ttl: args.ttl,
        identity: Some(args.identity.into()),
        detach: true,
        state_dir: None,
    });
    let mut group = None;
    let keep = |whole| {
        group = Some(whole);
        Ok(())
    };
    let code = super::long(|meter| up.on_progress(meter.listener()), keep).await?;
    let Some(group) = group else { return Ok(code) };
    let status = group.status().await?;
    status.warnings.iter().for_each(output::warn);
    cx.output.show(&status, || listing(&status)).map(|()| 0)
}

fn listing(group: &GroupStatus) -> String {
    let row = |status: &Status| {
        [
            status.service.clone().unwrap_or_default(),
            name_or_id(status).into(),
            status.state.to_string(),
        ]
    };
    let name = group.name.as_ref().unwrap_or(&group.group_id);
    let rows = table::rows(["SERVICE", "SANDBOX", "STATE"], group.services.iter().map(row));
    format!("{rows}{name} is up; `sandboxer down {name}` ends it\n")
}
