//! Running commands: one at a time in the foreground, or as background processes.

pub mod background;
mod environment;
pub mod exec;
mod job;
mod output;
mod pipe;
mod ring;
mod slots;
mod start;
mod tail;
mod terminal;
