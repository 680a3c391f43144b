//! The `with-folders` role: `with-folders DIR... serve FLAG...` makes the folders, and then serves.
//!
//! An image need not have the folder of a `VOLUME`, since the engine would mount one there.

use std::ffi::OsString;

use super::serve;
use crate::error::Fault;

pub fn run(mut args: impl Iterator<Item = OsString>) -> Result<(), Fault> {
    for folder in args.by_ref().take_while(|arg| arg != "serve") {
        // A workload may have put a file there, which must not keep its work out of reach.
        let _ = std::fs::create_dir_all(folder);
    }
    serve::Options::parse(args).and_then(serve::run)
}
