//! The user's terminal: results, tables, patches and progress going out, and keys and signals
//! coming in.

pub mod interactive;
pub mod log;
pub mod output;
pub mod patch;
pub mod process_output;
pub mod progress;
pub mod signals;
pub mod table;
