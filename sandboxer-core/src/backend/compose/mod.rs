//! The `compose-ssh` backend: a repo's Compose project on an SSH host, with the guest as one service.
//!
//! The compose file is the repo's, and so not trusted. Compose is asked to resolve it; the result is
//! vetted and rewritten; and only that copy, outside the workspace, is ever brought up.

mod builds;
mod document;
mod environment;
mod file;
mod flavour;
mod health;
mod names;
mod project;
mod teardown;
mod vetting;

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use flavour::Flavour;
use project::{Facts, Project};
use serde::Deserialize;

use super::remote::{self, Outpost, Ssh, Steward};
use super::{Backend, Capability, Condition, Estate, Provisioned, Site, Transport, launcher};
use crate::profile::{Profile, duration_setting};
use crate::{Reachability, Result};

const NAME: &str = "compose-ssh";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    file: Option<PathBuf>,
    service: Option<String>,
    command: Option<Flavour>,
    #[serde(deserialize_with = "duration_setting")]
    timeout: Duration,
    allow_privileged: bool,
    allow_host_paths: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            file: None,
            service: None,
            command: None,
            timeout: Duration::from_secs(1800),
            allow_privileged: false,
            allow_host_paths: false,
        }
    }
}

pub(super) struct Compose;

async fn connect(estate: &Estate, profile: &Profile) -> Result<Steward> {
    Steward::connect(Ssh::of(profile)?.link(estate).await?).await
}

#[async_trait]
impl Backend for Compose {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        use Capability::*;
        &[
            Isolation,
            OwnerExec,
            Images,
            Accounts,
            Limits,
            NoNetwork,
            Gateway,
            SetupNetwork,
            Reopen,
            PrivateFolders,
        ]
    }

    async fn preflight(&self, profile: &Profile) -> Result<()> {
        profile.settings::<Settings>(NAME)?;
        Ssh::of(profile)?.required_host()?;
        if profile.limits.disk.is_some() {
            return Err(super::unsupported(
                NAME,
                "enforce limits.disk: the workspace is a folder of the SSH host",
            )
            .with_hint("give that user a quota, or use podman or docker on XFS"));
        }
        Ssh::program().map(drop)
    }

    async fn provision(&self, site: &Site) -> Result<Provisioned> {
        let (settings, steward) = (
            site.profile().settings::<Settings>(NAME)?,
            connect(&site.estate(), site.profile()).await?,
        );
        let flavour = Flavour::find(&steward, settings.command).await?;
        let outpost = Outpost::found(site, &steward, Facts::new(flavour)).await?;
        if let Some(files) = site.cargo.take() {
            site.cargo.delivered(steward.upload(files, &outpost.workspace(), site).await)?;
        }
        let mut project = Project { site, steward, outpost };
        let written = project.write(&settings).await?;
        project.bring_up(&written, settings.timeout).await?;
        let mut provisioned = project.start().await?;
        provisioned.warnings.extend(written.warnings);
        Ok(provisioned)
    }

    fn reachability(&self, site: &Site) -> Reachability {
        let (Ok(ssh), Ok(Some(outpost))) = (Ssh::of(site.profile()), Outpost::<Facts>::of(site))
        else {
            return Reachability::default();
        };
        let Facts { flavour, container, user, .. } = &outpost.facts;
        let user = format!("--user={}", site.profile().user.as_ref().unwrap_or(user));
        let command =
            [flavour.engine(), "exec", "-it", "--workdir=/workspace", &user, container, "sh"];
        ssh.reachability(&outpost.workspace(), &command.map(Into::into))
    }

    async fn destroy(&self, site: &Site) -> Result<()> {
        let Some(outpost) = Outpost::of(site)? else { return Ok(()) };
        let _turn = remote::turn(site).await?;
        match connect(&site.estate(), site.profile()).await {
            Ok(steward) => Project { site, steward, outpost }.tear_down().await,
            Err(error) => launcher::stop(site, false).await.and(Err(error)),
        }
    }

    async fn connect(&self, site: &Site) -> Result<Transport> {
        launcher::connect(site.dir()).await
    }

    async fn inspect(&self, site: &Site) -> Condition {
        launcher::inspect(site)
    }

    async fn switch_network(&self, site: &Site) -> Result<Provisioned> {
        let (outpost, steward) =
            (Outpost::required(site)?, connect(&site.estate(), site.profile()).await?);
        Project { site, steward, outpost }.switch_network().await
    }

    async fn reopen(&self, site: &Site) -> Result<Transport> {
        let turn = remote::turn(site).await?;
        let (outpost, steward) =
            (Outpost::required(site)?, connect(&site.estate(), site.profile()).await?);
        Ok(Project { site, steward, outpost }.salvage().await?.holding(turn))
    }

    async fn examine(&self, estate: &Estate, profile: &Profile) -> Result<()> {
        let steward = connect(estate, profile).await?;
        Flavour::find(&steward, profile.settings::<Settings>(NAME)?.command).await.map(drop)
    }
}
