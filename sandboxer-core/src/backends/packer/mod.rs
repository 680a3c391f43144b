//! The `vm-packer` backend: a throwaway machine under QEMU, or one that already runs.

mod driver;
mod plan;

use async_trait::async_trait;
use driver::existing;
use driver::qemu::{self, Facts, Machine};
pub use plan::Settings;
use sandboxer_guest::plan::WORKDIR;
use sandboxer_guest::plan::remote::INIT_PID;

use crate::backend::kit::remote::{self, Link, RemoteDir, Runner, Ssh, quote};
use crate::backend::kit::vm::{AS_ROOT, SSH_CONFIG, SSH_HOST};
use crate::backend::kit::{IMAGE_BACKEND, launcher};
use crate::backend::{
    Backend, Capability, Created, Plan, Purpose, SandboxContext, Started, StateDir,
};
use crate::profile::Profile;
use crate::{Reachability, Result};

const NAME: &str = "vm-packer";

pub struct Packer;

/// A link to the SSH host, or else to this machine.
async fn link(state: &StateDir, profile: &Profile) -> Result<Link> {
    let ssh = Ssh::of(profile)?;
    if ssh.host.is_some() { ssh.link(state).await } else { Link::here(state) }
}

async fn connect(context: &SandboxContext) -> Result<Runner> {
    Runner::of(context, link(context.state_dir(), context.profile())).await
}

/// The machine of a sandbox that has been created.
async fn machine(context: &SandboxContext) -> Result<Machine<'_>> {
    let remote = RemoteDir::required(context)?;
    let settings = Settings::of(context.profile())?;
    Ok(Machine { context, settings, runner: connect(context).await?, remote })
}

#[async_trait]
impl Backend for Packer {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        IMAGE_BACKEND
    }

    async fn plan(&self, profile: &Profile) -> Result<Plan> {
        plan::plan(profile)
    }

    async fn create(&self, context: &SandboxContext) -> Result<Created> {
        RemoteDir::create(context, &connect(context).await?, Facts::default()).await?;
        let mut machine = machine(context).await?;
        if !machine.settings.existing {
            machine.make().await?;
            machine.remote.note(context)?;
        }
        Ok(Created::default())
    }

    /// QEMU cannot change what its network reaches, so a new guest always has a new boot.
    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        let turn = remote::turn(context).await?;
        if launcher::has_started(context) {
            self.stop(context).await?;
        }
        let mut machine = machine(context).await?;
        let plan = match (purpose, machine.settings.existing) {
            (Purpose::Work, true) => return existing::start(&mut machine).await,
            (Purpose::Work, false) => return machine.start().await,
            (Purpose::ReadFiles, true) => existing::plan(&machine).await?,
            (Purpose::ReadFiles, false) => machine.boot(false).await?,
        };
        let transport = machine.remote.start_for_reading(context, &machine.runner, &plan).await?;
        Ok(transport.holding(turn).into())
    }

    async fn stop(&self, context: &SandboxContext) -> Result<()> {
        RemoteDir::<Facts>::required(context)?.stop_all(context, connect(context).await).await
    }

    async fn remove(&self, context: &SandboxContext) -> Result<()> {
        if RemoteDir::<Facts>::of(context)?.is_none() {
            return Ok(());
        }
        let _turn = remote::turn(context).await?;
        self.stop(context).await?;
        let machine = machine(context).await?;
        if machine.settings.existing {
            existing::wipe(&machine).await?;
        }
        machine.remote.remove(context, &machine.runner).await
    }

    fn reachability(&self, context: &SandboxContext) -> Reachability {
        let profile = context.profile();
        let (Ok(ssh), Ok(settings), Ok(Some(remote))) =
            (Ssh::of(profile), Settings::of(profile), RemoteDir::<Facts>::of(context))
        else {
            return Reachability::default();
        };
        let Facts { login, port, .. } = &remote.facts;
        let user = quote([profile.user.as_ref().unwrap_or(login)]);
        // The shell needs a terminal whose session it can see from inside.
        let enter = format!(
            "exec {AS_ROOT} nsenter -t $(cat {INIT_PID}) -m -p runuser --pty -u {user} -- sh -c \"cd {WORKDIR}; exec sh\""
        );
        let in_its_folder = |line: &str| {
            let line = format!("cd {} && {line}", quote([remote.dir.to_string_lossy()]));
            ["sh".into(), "-c".into(), line]
        };
        if settings.existing {
            return ssh.reachability(&remote.workspace(), &in_its_folder(&enter));
        }
        let hop = quote(["ssh", "-t", "-F", SSH_CONFIG, SSH_HOST, &enter]);
        Reachability {
            // Never the host, where a harness would run commands with no sandbox around them.
            ssh: Some(format!("ssh://{login}@127.0.0.1:{port}")),
            ..ssh.reachability(WORKDIR.as_ref(), &in_its_folder(&hop))
        }
    }

    async fn examine(&self, state: &StateDir, profile: &Profile) -> Result<()> {
        let runner = Runner::connect(link(state, profile).await?).await?;
        if Settings::of(profile)?.existing {
            Ok(())
        } else {
            qemu::program(&runner).await.map(drop)
        }
    }
}
