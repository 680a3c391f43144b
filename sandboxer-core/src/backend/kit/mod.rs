//! The parts that the built-in backends share.

pub mod container;
pub mod launcher;
pub mod process;
pub mod remote;
pub mod vm;
