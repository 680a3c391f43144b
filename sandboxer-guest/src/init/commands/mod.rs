//! Running commands: one at a time in the foreground, as background processes, or in a kept shell.

pub mod background;
mod environment;
pub mod exec;
mod job;
mod output;
mod pipe;
mod ring;
mod script;
pub mod shell;
mod slots;
mod start;
mod tail;
mod terminal;
