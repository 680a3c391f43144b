//! The user's terminal: results, tables, patches and progress going out, and keys and signals
//! coming in.

pub mod interactive;
pub mod logs;
pub mod output;
pub mod patch;
pub mod progress;
pub mod signals;
pub mod table;
