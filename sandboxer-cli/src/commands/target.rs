//! The arguments that name a sandbox, and whose it is.

use clap::{Arg, Args};
use sandboxer_core::{Broker, Identity, Result, SandboxId, Status};

const IDENTITY: &str = "Identity";

/// What the help calls an argument that stands for a sandbox. Completion finds those arguments by it.
pub const SANDBOX: &str = "SANDBOX";

/// A sandbox to reach into.
#[derive(Args)]
pub struct Target {
    /// The sandbox's name, its id, or the first four or more digits of that
    #[arg(value_name = SANDBOX)]
    pub id: String,
    #[command(flatten)]
    pub identity: IdentityArgs,
    /// Act as this member, and not as the owner
    #[arg(long, env = "SANDBOXER_MEMBER", help_heading = IDENTITY)]
    pub member: Option<String>,
}

/// A sandbox, for a verb that needs no identity. One may be given all the same, so that a script
/// can pass the same flags to every verb.
#[derive(Args)]
#[command(mut_args = hide_all_but_project)]
pub struct Operator {
    /// The sandbox's name, its id, or the first four or more digits of that
    #[arg(value_name = SANDBOX)]
    id: String,
    #[command(flatten)]
    identity: IdentityArgs,
}

impl Operator {
    pub fn resolve(&self, broker: &Broker) -> Result<SandboxId> {
        broker.resolve(&self.id, self.identity.project.as_deref())
    }
}

/// As [`Operator`], for a verb that takes several sandboxes.
#[derive(Args)]
#[command(mut_args = hide_all_but_project)]
pub struct Several {
    /// Each sandbox's name, its id, or the first four or more digits of that
    #[arg(required = true, value_name = SANDBOX)]
    ids: Vec<String>,
    #[command(flatten)]
    identity: IdentityArgs,
}

impl Several {
    /// What was typed, and the id that it stands for. All are looked up before any is acted on, since a
    /// destroy changes what a name stands for.
    pub fn resolve(&self, broker: &Broker) -> Vec<(&str, Result<SandboxId>)> {
        let project = self.identity.project.as_deref();
        self.ids.iter().map(|typed| (typed.as_str(), broker.resolve(typed, project))).collect()
    }
}

fn hide_all_but_project(arg: Arg) -> Arg {
    if arg.get_id() == "project" {
        return arg.help("The project in which to look for a name [default: every project]");
    }
    let is_hidden = arg.get_help_heading() == Some(IDENTITY);
    arg.hide(is_hidden)
}

/// What a message calls a sandbox.
pub fn name_or_id(status: &Status) -> &str {
    status.name.as_deref().unwrap_or(status.sandbox_id.as_str())
}

#[derive(Args, Clone)]
#[command(about = None, long_about = None)]
pub struct IdentityArgs {
    /// Who acts [default: user]
    #[arg(long, env = "SANDBOXER_ACTOR", help_heading = IDENTITY)]
    actor: Option<String>,
    /// On what [default: default]
    #[arg(long, env = "SANDBOXER_PROJECT", help_heading = IDENTITY)]
    project: Option<String>,
    /// The harness's session
    #[arg(long, env = "SANDBOXER_SESSION_ID", help_heading = IDENTITY)]
    session_id: Option<String>,
    /// The harness's run
    #[arg(long, env = "SANDBOXER_RUN_ID", help_heading = IDENTITY)]
    run_id: Option<String>,
}

impl From<IdentityArgs> for Identity {
    fn from(args: IdentityArgs) -> Self {
        let mut identity = Self::default();
        identity.actor = args.actor.unwrap_or(identity.actor);
        identity.project = args.project.unwrap_or(identity.project);
        identity.session_id = args.session_id;
        identity.run_id = args.run_id;
        identity
    }
}
