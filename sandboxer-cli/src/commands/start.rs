//! The arguments of every verb that starts a command.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use sandboxer_core::options::SpawnOptions;

use super::values::{duration, variable};

#[derive(Args)]
pub struct StartArgs {
    /// The folder to start in, inside
    #[arg(long, value_name = "PATH")]
    pub cwd: Option<PathBuf>,
    /// Set a variable; a NAME alone takes its value from this environment
    #[arg(long, short, value_name = "NAME[=VALUE]", value_parser = OsStringValueParser::new().try_map(variable))]
    pub env: Vec<(OsString, OsString)>,
    /// Kill it after this long [default: the profile's for a plain command, else never]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    /// Run it as this account, on a backend that has accounts
    #[arg(long, short)]
    pub user: Option<String>,
    /// Name a credential route of the profile's catalog
    #[arg(long, value_name = "ROUTE")]
    pub credential_route: Vec<String>,
}

impl From<StartArgs> for SpawnOptions {
    fn from(args: StartArgs) -> Self {
        Self {
            cwd: args.cwd,
            env: args.env,
            timeout: args.timeout,
            user: args.user,
            credential_routes: args.credential_route,
            ..Self::default()
        }
    }
}
