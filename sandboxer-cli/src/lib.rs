//! The `sandboxer` command, as a function, so that other packages can ship it.

mod api;
mod commands;
mod completion;
mod http;
mod mcp;
mod terminal;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};
use commands::Context;
use sandboxer_core::{Broker, Error};
use terminal::output::{self, Output};

const EXAMPLES: &str = "\
Examples:
  sandboxer run --repo . -- python3 -m unittest     create, run, destroy
  sandboxer run --image python:3.12-slim -- python  run in an image, with no engine
  sandboxer create --repo . --name fix --ttl 1h     keep one for an hour
  sandboxer exec fix -- sh -c 'make | tail'         run something in it
  sandboxer diff fix                                see what has changed in it
  sandboxer apply fix                               bring that to the repo
  sandboxer resume fix && sandboxer sync fix        go on the next day, with your own edits
  sandboxer doctor                                  see what works on this host

Set SANDBOXER_LOG=debug for a trace on stderr.";

/// Stateful, isolated places for AI agents to run commands
#[derive(Parser)]
#[command(name = "sandboxer", bin_name = "sandboxer", version, after_help = EXAMPLES, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,

    /// Print JSON, also on a terminal
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,

    /// Where state is kept [default: $SANDBOXER_STATE_DIR, or $XDG_STATE_HOME/sandboxer]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Global options")]
    state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Verb {
    #[command(flatten)]
    Command(Box<commands::Verb>),
    /// Own sandboxes for harnesses, which reach them over HTTP on a Unix socket
    Serve(http::ServeArgs),
    /// Give a model a sandbox, as an MCP server on stdin and stdout; one of that --name is used again
    Mcp(Box<mcp::McpArgs>),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs a command line, whose first item is the program's name, and returns the exit code.
///
/// Unlike the library, this takes over the process: it handles signals and may leave a thread
/// reading stdin. Exit when it returns.
pub fn main(args: impl IntoIterator<Item = OsString>) -> u8 {
    let args: Vec<_> = args.into_iter().collect();
    match completion::answer(&args) {
        Ok(false) => {}
        Ok(true) => return 0,
        Err(error) => return usage(&error, &args),
    }
    let cli = match Cli::try_parse_from(&args) {
        Ok(cli) => cli,
        Err(error) => return usage(&error, &args),
    };
    terminal::log::start(matches!(&cli.verb, Verb::Command(verb) if verb.shows_warnings()));
    let runs_a_command = matches!(&cli.verb, Verb::Command(verb) if verb.runs_a_command());
    let is_mcp = matches!(&cli.verb, Verb::Mcp(_));
    let has_own_output =
        is_mcp || matches!(&cli.verb, Verb::Command(verb) if verb.has_own_output());
    let output = Output::new(cli.json, has_own_output);
    let failed = |error: Error| {
        output.error(&error);
        if runs_a_command { commands::CANNOT_RUN } else { 1 }
    };
    let runtime = match runtime() {
        Ok(runtime) => runtime,
        Err(error) => return failed(error),
    };
    let code = runtime.block_on(run(cli, output));
    if runs_a_command || is_mcp {
        // A read of our stdin, or a write to our stdout, may never return.
        runtime.shutdown_background();
    }
    code.unwrap_or_else(failed)
}

fn runtime() -> Result<tokio::runtime::Runtime, Error> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

fn broker(state_dir: Option<PathBuf>) -> Result<Broker, Error> {
    match state_dir {
        Some(path) => Broker::builder().state_dir(path).build(),
        None => Broker::new(),
    }
}

async fn run(cli: Cli, output: Output) -> Result<u8, Error> {
    let cx = Context { broker: broker(cli.state_dir)?, output };
    match cli.verb {
        Verb::Command(verb) => return verb.run(&cx).await,
        Verb::Serve(args) => http::run(&cx, args).await?,
        Verb::Mcp(args) => mcp::run(&cx, *args).await?,
        Verb::Completions { shell } => output::print(completion::script(shell)?)?,
    }
    Ok(0)
}

/// Wrong usage exits with 2, except where a 2 could be taken for the command's own.
fn usage(error: &clap::Error, args: &[OsString]) -> u8 {
    let _ = error.print();
    let matches = Cli::command().ignore_errors(true).try_get_matches_from(args);
    match matches.as_ref().ok().and_then(|matches| matches.subcommand_name()) {
        _ if !error.use_stderr() => 0,
        Some("run" | "exec" | "shell" | "attach") => commands::CANNOT_RUN,
        _ => 2,
    }
}

#[test]
fn the_definition_is_consistent() {
    Cli::command().debug_assert();
}
