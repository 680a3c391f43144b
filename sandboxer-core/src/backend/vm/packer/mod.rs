//! The `vm-packer` backend: a throwaway machine under QEMU, or one that already runs.

mod build;
mod existing;
mod login;
mod qemu;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use qemu::Machine;
use sandboxer_guest::remote::{INIT_PID, WORKDIR};
use serde::{Deserialize, Serialize};

use super::{AS_ROOT, check_limits};
use crate::backend::remote::{self, Link, Outpost, Ssh, Steward, quote};
use crate::backend::{
    Backend, Capability, Condition, Estate, Provisioned, Site, Transport, launcher,
};
use crate::profile::{Profile, duration_setting};
use crate::{Error, ErrorCode, Reachability, Result};

const NAME: &str = "vm-packer";

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    template: Option<PathBuf>,
    variables: BTreeMap<String, String>,
    existing: bool,
    login: Option<String>,
    identity_file: Option<PathBuf>,
    host_key: Option<String>,
    emulate: bool,
    qemu_args: Vec<String>,
    #[serde(deserialize_with = "duration_setting")]
    build_timeout: Duration,
    #[serde(deserialize_with = "duration_setting")]
    boot_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            template: None,
            variables: BTreeMap::new(),
            existing: false,
            login: None,
            identity_file: None,
            host_key: None,
            emulate: false,
            qemu_args: Vec::new(),
            build_timeout: Duration::from_secs(3600),
            boot_timeout: Duration::from_secs(300),
        }
    }
}

impl Settings {
    fn of(profile: &Profile) -> Result<Self> {
        let mut settings: Self = profile.settings(NAME)?;
        for (key, path) in
            [("template", &mut settings.template), ("identity_file", &mut settings.identity_file)]
        {
            let resolve = |path| profile.host_path(&format!("{NAME}.{key}"), path);
            *path = path.as_deref().map(resolve).transpose()?;
        }
        login::check(&settings, profile).map(|()| settings)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Facts {
    /// The account that is logged in to.
    login: String,
    /// Where a throwaway machine's SSH is, on the loopback of its host.
    port: u16,
}

pub(in crate::backend) struct Packer;

/// To the SSH host, or else to this machine.
async fn connect(estate: &Estate, profile: &Profile) -> Result<Steward> {
    let ssh = Ssh::of(profile)?;
    Steward::connect(if ssh.host.is_some() { ssh.link(estate).await? } else { Link::here(estate)? })
        .await
}

/// What is known of a sandbox that has been provisioned.
async fn find(site: &Site) -> Result<Machine<'_>> {
    let (outpost, settings) = (Outpost::required(site)?, Settings::of(site.profile())?);
    Ok(Machine { site, settings, steward: connect(&site.estate(), site.profile()).await?, outpost })
}

#[async_trait]
impl Backend for Packer {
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
        let settings = Settings::of(profile)?;
        Ssh::of(profile).and(Ssh::program())?;
        let choices = "give one of image, vm-packer.template and vm-packer.existing";
        match (&profile.image, &settings.template, settings.existing) {
            (None, None, true) => existing::check(profile),
            (Some(_), None, false) | (None, Some(_), false) => check_limits(NAME, &profile.limits),
            (None, None, false) => {
                Err(Error::new(ErrorCode::BackendUnavailable, "no machine is named to boot or use")
                    .with_hint(choices))
            }
            _ => Err(profile.mistake(NAME, format!("{choices}, and no more"))),
        }
    }

    async fn provision(&self, site: &Site) -> Result<Provisioned> {
        let settings = Settings::of(site.profile())?;
        let steward = connect(&site.estate(), site.profile()).await?;
        let outpost = Outpost::found(site, &steward, Facts::default()).await?;
        let mut machine = Machine { site, settings, steward, outpost };
        if machine.settings.existing {
            return existing::start(&mut machine).await;
        }
        machine.make().await?;
        machine.start().await
    }

    fn reachability(&self, site: &Site) -> Reachability {
        let profile = site.profile();
        let (Ok(ssh), Ok(settings), Ok(Some(outpost))) =
            (Ssh::of(profile), Settings::of(profile), Outpost::<Facts>::of(site))
        else {
            return Reachability::default();
        };
        let Facts { login, port } = &outpost.facts;
        let user = quote([profile.user.as_ref().unwrap_or(login)]);
        // The shell needs a terminal whose session it can see from inside.
        let enter = format!(
            "exec {AS_ROOT} nsenter -t $(cat {INIT_PID}) -m -p runuser --pty -u {user} -- sh -c \"cd {WORKDIR}; exec sh\""
        );
        let in_its_folder = |line: &str| {
            let line = format!("cd {} && {line}", quote([outpost.dir.to_string_lossy()]));
            ["sh".into(), "-c".into(), line]
        };
        if settings.existing {
            return ssh.reachability(&outpost.workspace(), &in_its_folder(&enter));
        }
        let hop = quote(["ssh", "-t", "-F", login::CONFIG, login::HOST, &enter]);
        Reachability {
            // Never the host, where a harness would run commands with no sandbox around them.
            ssh: Some(format!("ssh://{login}@127.0.0.1:{port}")),
            ..ssh.reachability(WORKDIR.as_ref(), &in_its_folder(&hop))
        }
    }

    async fn destroy(&self, site: &Site) -> Result<()> {
        if Outpost::<Facts>::of(site)?.is_none() {
            return Ok(());
        }
        let _turn = remote::turn(site).await?;
        let machine = match find(site).await {
            Ok(machine) => machine,
            Err(error) => return launcher::stop(site, false).await.and(Err(error)),
        };
        machine.outpost.disband(site, &machine.steward).await?;
        if machine.settings.existing {
            existing::wipe(&machine).await?;
        }
        machine.outpost.remove(site, &machine.steward).await
    }

    async fn connect(&self, site: &Site) -> Result<Transport> {
        launcher::connect(site.dir()).await
    }

    async fn inspect(&self, site: &Site) -> Condition {
        launcher::inspect(site)
    }

    /// QEMU cannot change what its network reaches, so the machine boots again.
    async fn switch_network(&self, site: &Site) -> Result<Provisioned> {
        let mut machine = find(site).await?;
        machine.outpost.disband(site, &machine.steward).await?;
        match machine.settings.existing {
            true => existing::start(&mut machine).await,
            false => machine.start().await,
        }
    }

    async fn reopen(&self, site: &Site) -> Result<Transport> {
        let (turn, mut machine) = (remote::turn(site).await?, find(site).await?);
        machine.outpost.disband(site, &machine.steward).await?;
        let plan = match machine.settings.existing {
            true => existing::plan(&machine).await?,
            false => machine.boot(false).await?,
        };
        Ok(machine.outpost.visit(site, &machine.steward, &plan).await?.holding(turn))
    }

    async fn examine(&self, estate: &Estate, profile: &Profile) -> Result<()> {
        let steward = connect(estate, profile).await?;
        if Settings::of(profile)?.existing {
            Ok(())
        } else {
            qemu::program(&steward).await.map(drop)
        }
    }
}
