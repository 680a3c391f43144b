//! Completion in a shell. The shell's script calls this program, which can so offer the sandboxes that exist.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;

use clap::{Arg, Command, CommandFactory};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCompleter, CompleteEnv, CompletionCandidate, Shell};
use sandboxer_core::{Result, State, Status};

use crate::Cli;
use crate::commands::SANDBOX;

/// The script sets this to the name of its shell.
const VARIABLE: &str = "SANDBOXER_COMPLETE";
const PROGRAM: &str = "sandboxer";

pub fn script(shell: Shell) -> Result<Vec<u8>> {
    let shells = Shells::builtins();
    let completer = shells.completer(&shell.to_string());
    let completer = completer.ok_or(io::Error::from(io::ErrorKind::Unsupported))?;
    let mut script = Vec::new();
    completer.write_registration(VARIABLE, PROGRAM, PROGRAM, PROGRAM, &mut script)?;
    Ok(script)
}

/// Prints the candidates if a shell's script has made this call, and says whether one has.
pub fn answer(args: &[OsString]) -> Result<bool, clap::Error> {
    // The script's call is `sandboxer -- WORDS...`.
    let words = args.get(2..).unwrap_or_default();
    let command = || offering_sandboxes(Cli::command(), state_dir_in(words));
    let current_dir = std::env::current_dir().ok();
    CompleteEnv::with_factory(command).var(VARIABLE).try_complete(args, current_dir.as_deref())
}

/// The line is unfinished, so clap would give up before it has seen all of it.
fn state_dir_in(words: &[OsString]) -> Option<PathBuf> {
    let flag = words.iter().position(|word| word.as_encoded_bytes().starts_with(b"--state-dir"))?;
    match words[flag].to_str()?.split_once('=') {
        Some((_, path)) => Some(path.into()),
        // Bash makes a word of the `=`.
        None => words[flag + 1..].iter().find(|word| *word != "=").map(PathBuf::from),
    }
}

fn offering_sandboxes(command: Command, state_dir: Option<PathBuf>) -> Command {
    let offer = |arg: Arg| {
        if arg.get_value_names().is_none_or(|names| names != [SANDBOX]) {
            return arg;
        }
        let state_dir = state_dir.clone();
        arg.add(ArgValueCompleter::new(move |typed: &OsStr| {
            let statuses = list(state_dir.clone()).unwrap_or_default();
            candidates(&statuses, &typed.to_string_lossy())
        }))
    };
    command.mut_subcommands(|verb| verb.mut_args(offer))
}

fn list(state_dir: Option<PathBuf>) -> Result<Vec<Status>> {
    let broker = crate::broker(state_dir)?;
    crate::runtime()?.block_on(broker.list().into_future())
}

/// For each sandbox that is not destroyed: its name if that fits, or else its id if that does.
fn candidates(statuses: &[Status], typed: &str) -> Vec<CompletionCandidate> {
    let candidate = |status: &Status| {
        let mut words = status.name.as_deref().into_iter().chain([status.sandbox_id.as_str()]);
        let word = words.find(|word| word.starts_with(typed))?;
        Some(CompletionCandidate::new(word).help(Some(status.state.to_string().into())))
    };
    statuses
        .iter()
        .filter(|status| status.state != State::Destroyed)
        .filter_map(candidate)
        .collect()
}
