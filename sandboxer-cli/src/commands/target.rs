//! The arguments that name a sandbox, and whose it is.

use clap::Args;
use sandboxer_core::Identity;

const IDENTITY: &str = "Identity";

/// A sandbox to reach into.
#[derive(Args)]
pub struct Target {
    /// The sandbox's id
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
#[command(mut_args = |arg| { let hidden = arg.get_help_heading() == Some(IDENTITY); arg.hide(hidden) })]
pub struct Operator {
    /// The sandbox's id
    pub id: String,
    #[command(flatten)]
    _identity: IdentityArgs,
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
