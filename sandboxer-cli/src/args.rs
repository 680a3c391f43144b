//! The command line. The doc comments are the help.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use sandboxer_core::{Error, Identity, SnapKind, State};

const EXAMPLES: &str = "\
Examples:
  sandboxer run --repo . -- python3 -m unittest     create, run, destroy
  sandboxer create --repo . --ttl 1h                keep one for an hour
  sandboxer exec sbx-... -- sh -c 'make | tail'     run something in it
  sandboxer diff sbx-...                            see what has changed in it
  sandboxer doctor                                  see what works on this host

Set SANDBOXER_LOG=debug for a trace on stderr.";

const EXIT_CODES: &str = "\
Exit codes:
  the command's own, or 128+N if signal N killed it
  124  it timed out
  126  it could not start
  127  its program was not found
  125  any other error";

/// Stateful, isolated places for AI agents to run commands
#[derive(Parser)]
#[command(name = "sandboxer", bin_name = "sandboxer", version, after_help = EXAMPLES, max_term_width = 100)]
pub struct Cli {
    #[command(subcommand)]
    pub verb: Verb,

    /// Print JSON, also on a terminal
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,

    /// Where state is kept [default: $SANDBOXER_STATE_DIR, or $XDG_STATE_HOME/sandboxer]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Global options")]
    pub state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Verb {
    /// Create a sandbox, run a command in it, and destroy it
    #[command(after_help = EXIT_CODES)]
    Run {
        #[command(flatten)]
        sandbox: SandboxArgs,
        #[command(flatten)]
        command: CommandArgs,
        #[command(flatten)]
        identity: IdentityArgs,
    },
    /// Create a sandbox that lasts until it expires or is destroyed
    Create {
        #[command(flatten)]
        sandbox: SandboxArgs,
        #[command(flatten)]
        identity: IdentityArgs,
    },
    /// Run a command in a sandbox
    #[command(after_help = EXIT_CODES)]
    Exec {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        command: CommandArgs,
    },
    /// Open a shell in a sandbox; `~.` at the start of a line ends it
    #[command(after_help = EXIT_CODES)]
    Shell {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        start: StartArgs,
    },
    /// Start a command in the background
    Spawn {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        start: StartArgs,
        /// Give it a terminal, which every driver may type into
        #[arg(long, short)]
        tty: bool,
        /// The program and its arguments, best after `--`. No shell reads them
        #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
        argv: Vec<OsString>,
    },
    /// List a sandbox's background processes
    Processes(Target),
    /// Join a background process or a shared terminal; `~.` at the start of a line leaves a terminal
    #[command(after_help = EXIT_CODES)]
    Attach {
        #[command(flatten)]
        target: Target,
        /// The process's id
        process: String,
    },
    /// Kill a background process with all that it started, or send it a signal
    Kill {
        #[command(flatten)]
        target: Target,
        /// The process's id
        process: String,
        /// The signal's number
        #[arg(long, short, default_value_t = 9)]
        signal: i32,
    },
    /// Show a port of the sandbox on this host's 127.0.0.1, until interrupted
    Forward {
        #[command(flatten)]
        target: Target,
        /// The port inside
        port: u16,
        #[command(flatten)]
        host_port: HostPort,
    },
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
    /// Show a sandbox's status
    Get(Operator),
    /// List sandboxes, oldest first
    List {
        /// Only those in this state
        #[arg(long)]
        state: Option<State>,
        /// Only those of this project
        #[arg(long)]
        project: Option<String>,
    },
    /// Show where a sandbox is and how commands get to it
    Reachability(Operator),
    /// Move a sandbox's expiry
    SetTtl {
        #[command(flatten)]
        target: Target,
        /// Its time to live from now, such as 30m
        #[arg(value_parser = duration)]
        ttl: Duration,
    },
    /// Kill what runs in a sandbox and remove its files
    Destroy(Operator),
    /// Remove the sandboxes that ended long ago, and what crashes left
    Gc {
        /// How long ago they must have ended [default: 24h]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        older_than: Option<Duration>,
        /// Only say what would be removed
        #[arg(long)]
        dry_run: bool,
        /// Also remove those whose changes were never applied, pulled or snapshotted
        #[arg(long)]
        all: bool,
    },
    /// Show every request that was made of a sandbox
    Audit(Operator),
    /// Copy a file or a folder into a sandbox
    Push {
        #[command(flatten)]
        target: Target,
        /// What to copy
        host_path: PathBuf,
        /// The exact path that it gets inside
        path: PathBuf,
    },
    /// Copy a file or a folder out of a sandbox, even one that has expired
    Pull {
        #[command(flatten)]
        target: Target,
        /// What to copy, inside
        path: PathBuf,
        /// The exact path that it gets on the host
        host_path: PathBuf,
        /// Also replace files that have been changed on the host
        #[arg(long)]
        overwrite: bool,
        /// Give up if it is larger than this [default: 16GiB]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_bytes: Option<u64>,
    },
    /// Print what has changed in the workspace, as a patch for `git apply`
    Diff {
        #[command(flatten)]
        diff: DiffArgs,
        /// Only say how much has changed in each file
        #[arg(long, conflicts_with = "json")]
        stat: bool,
    },
    /// Make a folder of the host match the workspace, and bring its commits
    Apply {
        #[command(flatten)]
        diff: DiffArgs,
        /// The folder [default: the repo that the sandbox was created on]
        #[arg(value_hint = ValueHint::DirPath)]
        dir: Option<PathBuf>,
        /// Only check, and say what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// Put back what the last apply or pull in a folder replaced
    Undo {
        /// The folder
        #[arg(value_hint = ValueHint::DirPath)]
        dir: PathBuf,
    },
    /// Save a sandbox's files as they are now
    Snapshot {
        #[command(flatten)]
        target: Target,
        /// A name for the snapshot
        label: Option<String>,
        /// filesystem, workspace, podman, docker or multipass [default: the backend's own, else filesystem]
        #[arg(long)]
        kind: Option<SnapKind>,
        /// Take the label from any snapshot that has it
        #[arg(long, requires = "label")]
        replace: bool,
    },
    /// List, export, import and delete snapshots
    Snapshots {
        #[command(subcommand)]
        verb: Option<SnapshotsVerb>,
    },
    /// Return a sandbox's files to a snapshot, and end every process
    Rollback {
        #[command(flatten)]
        target: Target,
        /// The id or the label of the snapshot
        snapshot: String,
    },
    /// Create a sandbox with the files that another has now
    Fork {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        new: ForkIdentity,
    },
    /// List the profiles, or check one and show it in full
    Profiles {
        /// A name or a path
        profile: Option<PathBuf>,
        /// Print TOML, also when piped
        #[arg(long, requires = "profile", conflicts_with = "json")]
        toml: bool,
    },
    /// Try each backend, and say how to fix those that do not work
    Doctor {
        /// Try only this one
        backend: Option<String>,
    },
    /// Install what a backend needs with the system's package manager, after asking
    Install {
        backend: Installable,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Own sandboxes for harnesses, which reach them over HTTP on a Unix socket
    Serve(ServeArgs),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

impl Verb {
    /// Whether stdout and the exit code are a command's, and not ours.
    pub fn runs_a_command(&self) -> bool {
        matches!(
            self,
            Self::Run { .. } | Self::Exec { .. } | Self::Shell { .. } | Self::Attach { .. }
        )
    }

    /// Whether a pipe is there for something other than JSON.
    pub fn has_own_output(&self) -> bool {
        self.runs_a_command() || matches!(self, Self::Diff { .. })
    }
}

#[derive(Subcommand)]
pub enum SnapshotsVerb {
    /// List them, oldest first
    List,
    /// Write one to a file
    Export {
        /// Its id or its label
        snapshot: String,
        /// The file to write
        file: PathBuf,
        /// Also export files of credentials, and every variable of the profile
        #[arg(long)]
        with_secrets: bool,
    },
    /// Add the one in a file
    Import {
        /// A file from `export`
        file: PathBuf,
        /// A label for it [default: the one in the file]
        #[arg(long)]
        label: Option<String>,
        /// The project that the label belongs to [default: the one in the file]
        #[arg(long, env = "SANDBOXER_PROJECT")]
        project: Option<String>,
        /// Take the label from any snapshot that has it
        #[arg(long)]
        replace: bool,
        /// Give up if it expands to more than this [default: 64GiB]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_bytes: Option<u64>,
    },
    /// Delete one; sandboxes that were made from it go on working
    Delete {
        /// Its id or its label
        snapshot: String,
    },
}

/// The end of a forward that is on this host.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct HostPort {
    /// The port on this host [default: a free one]
    #[arg(long = "host-port", value_name = "HOST_PORT")]
    pub number: Option<u16>,
    /// Let other users of this host connect too
    #[arg(long)]
    pub shared: bool,
}

#[derive(Args)]
pub struct DiffArgs {
    #[command(flatten)]
    pub target: Target,
    /// Compare with this snapshot, and not with the workspace as it began
    #[arg(long, value_name = "SNAPSHOT")]
    pub since: Option<String>,
    /// Also take the files that git would ignore
    #[arg(long)]
    pub ignored: bool,
}

#[derive(Args)]
#[command(next_help_heading = "The fork's identity, where it differs")]
pub struct ForkIdentity {
    /// Who acts
    #[arg(long, value_name = "ACTOR")]
    pub new_actor: Option<String>,
    /// On what
    #[arg(long, value_name = "PROJECT")]
    pub new_project: Option<String>,
    /// The harness's session
    #[arg(long, value_name = "SESSION_ID")]
    pub new_session_id: Option<String>,
    /// The harness's run
    #[arg(long, value_name = "RUN_ID")]
    pub new_run_id: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Installable {
    Podman,
    Docker,
    Bwrap,
}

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

const IDENTITY: &str = "Identity";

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
        (identity.session_id, identity.run_id) = (args.session_id, args.run_id);
        identity
    }
}

#[derive(Args)]
pub struct SandboxArgs {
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
    /// Override the profile's image
    #[arg(long)]
    pub image: Option<String>,
    /// Override the profile's time to live
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub ttl: Option<Duration>,
    /// Override any key of the profile, such as network.mode=open
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    pub set: Vec<(String, String)>,
    /// Consent to a backend that has no isolation
    #[arg(long)]
    pub allow_unisolated: bool,
}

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

#[derive(Args)]
pub struct CommandArgs {
    #[command(flatten)]
    pub start: StartArgs,
    /// Run it in a terminal, joined to this one; `~.` at the start of a line ends it
    #[arg(long, short, conflicts_with_all = ["json", "max_output"])]
    pub tty: bool,
    /// How much of each stream --json keeps [default: the profile's]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_output: Option<u64>,
    /// Send its stderr into its stdout
    #[arg(long)]
    pub merge_stderr: bool,
    /// Pass on stdin, which is otherwise /dev/null
    #[arg(long, short)]
    pub interactive: bool,
    /// The program and its arguments, best after `--`. No shell reads them
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub argv: Vec<OsString>,
}

#[derive(Args)]
pub struct ServeArgs {
    /// Where to listen
    #[arg(long, value_name = "PATH")]
    pub socket: PathBuf,
    /// Let this group use the socket too
    #[arg(long)]
    pub group: Option<String>,
    /// A folder that repos may be taken from; can be repeated
    #[arg(long, value_name = "DIR")]
    pub allow_root: Vec<PathBuf>,
    /// A profile of yours to offer beside the built-in one; can be repeated
    #[arg(long, value_name = "NAME")]
    pub allow_profile: Vec<String>,
    /// How many sandboxes may be live
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = count())]
    pub max_sandboxes: usize,
    /// How many connections may be open
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = count())]
    pub max_connections: usize,
    /// How often to run gc
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = period)]
    pub gc_every: Duration,
    /// What gc removes: sandboxes that ended longer ago than this
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = duration)]
    pub gc_older_than: Duration,
}

fn count() -> impl TypedValueParser<Value = usize> {
    clap::builder::RangedU64ValueParser::new().range(1..=100_000)
}

fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|period| !period.is_zero())
        .ok_or("it must be more than zero".into())
}

fn with_hint(error: Error) -> String {
    error.hint().map_or_else(|| error.to_string(), |hint| format!("{error}; {hint}"))
}

fn duration(text: &str) -> Result<Duration, String> {
    sandboxer_core::parse_duration(text).map_err(with_hint)
}

fn size(text: &str) -> Result<u64, String> {
    sandboxer_core::parse_size(text).map_err(with_hint)
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) =
        text.split_once('=').ok_or("expected KEY=VALUE, such as exec.timeout=30s")?;
    Ok((key.trim().into(), value.into()))
}

fn split_assignment(text: &OsString) -> Option<(OsString, OsString)> {
    let mut parts =
        text.as_bytes().splitn(2, |byte| *byte == b'=').map(std::ffi::OsStr::from_bytes);
    Some((parts.next()?.into(), parts.next()?.into()))
}

fn repo_input(text: OsString) -> Result<PathBuf, &'static str> {
    let input = split_assignment(&text).filter(|(name, _)| name == "repo");
    input.map(|(_, path)| path.into()).ok_or("the only input is `repo`: write repo=PATH")
}

fn variable(text: OsString) -> Result<(OsString, OsString), &'static str> {
    let inherited = || Some((text.clone(), std::env::var_os(&text)?));
    split_assignment(&text).or_else(inherited).ok_or("it has no value here or in the environment")
}

#[test]
fn the_definition_is_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
