//! `create`, and the first step of `run`.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueHint};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::CreateOptions;
use sandboxer_core::profile::{NetworkMode, Pull, Toolchain};
use sandboxer_core::{Create, Identity, Result, Sandbox, Status};
use serde_json::json;

use super::Context;
use super::values::{duration, repo_input, setting};
use crate::terminal::output;
use crate::terminal::progress::Meter;
use crate::terminal::signals::Signals;

#[derive(Args)]
pub struct SandboxArgs {
    /// A name to use in place of its id, which no other sandbox of the project has
    #[arg(long)]
    pub name: Option<String>,
    /// The folder to copy into the workspace
    #[arg(long, value_name = "PATH", value_hint = ValueHint::DirPath, conflicts_with = "input")]
    pub repo: Option<PathBuf>,
    /// The long form of --repo
    #[arg(long, value_name = "repo=PATH", value_parser = OsStringValueParser::new().try_map(repo_input))]
    pub input: Option<PathBuf>,
    /// Start from this snapshot, by id or label, and by default with its profile
    #[arg(long, conflicts_with_all = ["repo", "input"])]
    pub snapshot: Option<String>,
    /// A profile's name, or the path of one [default: agent-dev]
    #[arg(long)]
    pub profile: Option<PathBuf>,
    /// Override the profile's backend; `sandboxer doctor` lists them
    #[arg(long)]
    pub backend: Option<String>,
    /// Run in this image: a name in a registry, oci:DIR[:TAG] or docker-archive:FILE
    #[arg(long)]
    pub image: Option<String>,
    /// Run in the image of the Dockerfile in this folder, which is built first
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath, conflicts_with_all = ["image", "snapshot"])]
    pub build: Option<PathBuf>,
    /// When to fetch the image: missing, always or never [default: missing]
    #[arg(long, value_name = "WHEN")]
    pub pull: Option<Pull>,
    /// The workspace's path inside [default: /workspace, or with no repo the image's WORKDIR]
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// What it can reach: none, allowlist, internet or open [default: none]
    #[arg(long, value_name = "MODE")]
    pub network: Option<NetworkMode>,
    /// A name, an address or a range that it can reach; without --network, it reaches only these
    #[arg(long, value_name = "HOST")]
    pub allow: Vec<String>,
    /// Show the host's programs and caches of python, node, rust, go or java; or of all, with auto
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub toolchain: Vec<Toolchain>,
    /// Show a path of the host; MODE is read_only, layered or read_write
    #[arg(long, value_name = "SOURCE[:TARGET][:MODE]", value_hint = ValueHint::AnyPath)]
    pub mount: Vec<String>,
    /// Override the profile's time to live
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub ttl: Option<Duration>,
    /// Override any key of the profile, such as limits.memory=2GiB
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    pub set: Vec<(String, String)>,
    /// Consent to a backend that has no isolation
    #[arg(long)]
    pub allow_unisolated: bool,
}

pub async fn detached(cx: &Context, args: SandboxArgs, identity: Identity) -> Result<u8> {
    let mut signals = Signals::catch()?;
    match create(cx, args, identity, true, &mut signals).await {
        Ok((_, status)) => cx.output.show_record(&status).map(|()| 0),
        Err(error) => signals.exit_code().ok_or(error),
    }
}

pub async fn create(
    cx: &Context,
    args: SandboxArgs,
    identity: Identity,
    detach: bool,
    signals: &mut Signals,
) -> Result<(Sandbox, Status)> {
    let meter = Meter::new();
    let create = request(cx, args, identity).detach(detach).on_progress(meter.listener());
    let sandbox = create.cancel_on(signals.arrival()).await?;
    drop(meter);
    let status = sandbox.status().await?;
    status.warnings.iter().for_each(output::warn);
    output::withheld(&status.withheld, "workspace.include brings those that it lists");
    Ok((sandbox, status))
}

pub fn request(cx: &Context, args: SandboxArgs, identity: Identity) -> Create<'static> {
    let mut create = cx.broker.create();
    if !args.allow.is_empty() {
        let network = json!({ "mode": NetworkMode::Allowlist, "allow": args.allow });
        create = create.overrides(json!({ "network": network }));
    }
    // These come first, so that `--backend`, `--image` and `--ttl` win over them.
    for (key, value) in args.set {
        create = create.set(key, value);
    }
    if let Some(mode) = args.network {
        create = create.overrides(json!({ "network": { "mode": mode } }));
    }
    if !args.toolchain.is_empty() {
        create = create.overrides(json!({ "toolchains": args.toolchain }));
    }
    if !args.mount.is_empty() {
        let here = std::env::current_dir().unwrap_or_default();
        let absolute =
            |text: &String| if text.starts_with('~') { text.into() } else { here.join(text) };
        create =
            create.overrides(json!({ "mounts": Vec::from_iter(args.mount.iter().map(absolute)) }));
    }
    if let Some(pull) = args.pull {
        create = create.overrides(json!({ "pull": pull }));
    }
    if let Some(dir) = args.workdir {
        create = create.overrides(json!({ "workspace": { "dir": dir } }));
    }
    create.with_options(CreateOptions {
        name: args.name,
        profile: args.profile,
        repo: args.repo.or(args.input),
        snapshot: args.snapshot,
        backend: args.backend,
        image: args.image,
        build: args.build,
        ttl: args.ttl,
        identity: Some(identity),
        allow_unisolated: args.allow_unisolated,
        ..CreateOptions::default()
    })
}
