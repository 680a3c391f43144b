//! The `compose-ssh` backend: a repo's Compose project on an SSH host, with the guest as one service.
//!
//! The compose file is the repo's, and so not trusted. Compose is asked to resolve it; the result is
//! vetted and rewritten; and only that copy, outside the workspace, is ever brought up.

mod driver;
mod plan;

use std::path::Path;

use async_trait::async_trait;
use driver::flavour::Flavour;
use driver::project::{Facts, Project};
pub use plan::Settings;
use sandboxer_guest::plan::WORKDIR;

use crate::backend::kit::IMAGE_BACKEND;
use crate::backend::kit::remote::{self, RemoteDir, Runner, Ssh};
use crate::backend::{
    Backend, Capability, Created, Plan, Purpose, SandboxContext, Started, StateDir,
};
use crate::profile::Profile;
use crate::{Reachability, Result};

const NAME: &str = "compose-ssh";

pub struct Compose;

async fn connect(context: &SandboxContext) -> Result<Runner> {
    Runner::of(context, Ssh::of(context.profile())?.link(context.state_dir())).await
}

/// The project of a sandbox that has been created.
async fn project(context: &SandboxContext) -> Result<Project<'_>> {
    let remote = RemoteDir::required(context)?;
    Ok(Project { context, runner: connect(context).await?, remote })
}

#[async_trait]
impl Backend for Compose {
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
        let settings: Settings = context.profile().settings(NAME)?;
        let runner = connect(context).await?;
        let flavour = Flavour::find(&runner, settings.command).await?;
        let remote = RemoteDir::create(context, &runner, Facts::new(flavour)).await?;
        // Compose needs the repo's files for its builds and its mounts.

        if let Some(files) = context.copy.take() {
            context.copy.delivered(runner.upload(files, &remote.workspace(), context).await)?;
        }
        let mut project = Project { context, runner, remote };
        let workdir = project.choose_workdir().await?;
        let written = project.write(&settings, &workdir).await?;
        project.bring_up(&written, settings.timeout).await?;
        // A snapshot has all of its workspace.
        if workdir != Path::new(WORKDIR) && !context.is_restored {
            project.seed_workspace(&workdir).await?;
        }
        let image_command = project.image_command().await?;
        Ok(Created {
            workdir: Some(workdir),
            image_command,
            warnings: written.warnings,
            ..Created::default()
        })
    }

    async fn start(&self, context: &SandboxContext, purpose: Purpose) -> Result<Started> {
        let project = project(context).await?;
        if purpose == Purpose::Work && !context.has_been_ready() {
            project.leave_setup().await?;
            return project.start().await;
        }
        let turn = remote::turn(context).await?;
        self.stop(context).await?;
        match purpose {
            Purpose::Work => project.resume(&context.profile().settings(NAME)?).await,
            Purpose::ReadFiles => Ok(project.read_files().await?.holding(turn).into()),
        }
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
        project(context).await?.tear_down().await
    }

    fn reachability(&self, context: &SandboxContext) -> Reachability {
        let (Ok(ssh), Ok(Some(remote))) =
            (Ssh::of(context.profile()), RemoteDir::<Facts>::of(context))
        else {
            return Reachability::default();
        };
        let Facts { flavour, container, user, .. } = &remote.facts;
        let user = format!("--user={}", context.profile().user.as_ref().unwrap_or(user));
        let command =
            [flavour.engine(), "exec", "-it", "--workdir=/workspace", &user, container, "sh"];
        ssh.reachability(&remote.workspace(), &command.map(Into::into))
    }

    async fn examine(&self, state: &StateDir, profile: &Profile) -> Result<()> {
        let runner = Runner::connect(Ssh::of(profile)?.link(state).await?).await?;
        Flavour::find(&runner, profile.settings::<Settings>(NAME)?.command).await.map(drop)
    }
}
