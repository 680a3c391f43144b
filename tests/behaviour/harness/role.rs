//! The other programs that cases need. This executable plays them all, so it can be copied alone
//! to where another user may run it.

use std::ffi::OsString;
use std::process::ExitCode;

/// The `sandboxer` command.
pub const CLI: &str = "@sandboxer";

pub fn play() -> Option<ExitCode> {
    let args: Vec<OsString> = std::env::args_os().skip(1).collect();
    (args.first()? == CLI).then(|| sandboxer_cli::main(args).into())
}
