//! What goes to stdout and stderr, for a person or for a program.

use std::error::Error as _;
use std::io::{self, IsTerminal, Write};

use console::style;
use sandboxer_core::{Error, Result};
use serde::Serialize;

use crate::terminal::table;

/// How many withheld credentials a note names. The JSON has them all.
const NAMED_CREDENTIALS: usize = 8;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// A pipe gets JSON, unless it is there for a command's output or a patch.
    pub fn new(json: bool, has_own_output: bool) -> Self {
        Self { json: json || !has_own_output && !io::stdout().is_terminal() }
    }

    /// Prints `value` as JSON, or as what `for_people` makes.
    pub fn show(&self, value: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<()> {
        if !self.json {
            return print(for_people());
        }
        print(serde_json::to_string_pretty(value).map_err(io::Error::from)? + "\n")
    }

    /// Prints one record as JSON, or as a table of its fields.
    pub fn show_record(&self, record: &impl Serialize) -> Result<()> {
        self.show(record, || table::fields(&serde_json::to_value(record).unwrap_or_default()))
    }

    pub fn error(&self, error: &Error) {
        if self.json && self.show(&serde_json::json!({ "error": error }), String::new).is_ok() {
            return;
        }
        say(style("error:").red(), format_args!("{error} [{}]", error.code()));
        if let Some(hint) = error.hint() {
            say(style("hint:").cyan(), hint);
        }
    }
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Whoever read our output has left, as `head` does.
pub fn is_broken_pipe(error: &Error) -> bool {
    let cause = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

pub fn warn(message: impl std::fmt::Display) {
    say(style("warning:").yellow(), message);
}

pub fn note(message: impl std::fmt::Display) {
    say(style("note:").cyan(), message);
}

/// Names the credentials that a copy left out, if there are any, and the `way` to bring them.
pub fn withheld(paths: &[impl std::fmt::Debug], way: &str) {
    let named = &paths[..paths.len().min(NAMED_CREDENTIALS)];
    let more = match paths.len() - named.len() {
        0 => String::new(),
        count => format!(" and {count} more"),
    };
    if !named.is_empty() {
        note(format_args!("withheld the credentials in {named:?}{more}; {way}"));
    }
}

/// Our name comes first: stderr may also carry the command's own words.
fn say(label: console::StyledObject<&str>, message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "sandboxer: {} {message}", label.for_stderr().bold());
}
