//! `push` and `pull`.

use std::path::PathBuf;

use clap::Subcommand;
use indicatif::{HumanBytes, HumanCount};
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::TransferOptions;
use sandboxer_core::{Result, Transfer, TransferReport};

use super::Context;
use super::target::Target;
use super::values::size;
use crate::terminal::output;

#[derive(Subcommand)]
pub enum Verb {
    /// Copy a file or a folder into a sandbox
    Push {
        #[command(flatten)]
        target: Target,
        /// What to copy
        host_path: PathBuf,
        /// The exact path that it gets inside
        path: PathBuf,
    },
    /// Copy a file or a folder out of a sandbox, even one that has expired
    Pull {
        #[command(flatten)]
        target: Target,
        /// What to copy, inside
        path: PathBuf,
        /// The exact path that it gets on the host
        host_path: PathBuf,
        /// Also replace files that have been changed on the host
        #[arg(long)]
        overwrite: bool,
        /// Give up if it is larger than this [default: 16GiB]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_bytes: Option<u64>,
    },
}

impl Verb {
    /// Returns the exit code.
    pub async fn run(self, cx: &Context) -> Result<u8> {
        match self {
            Self::Push { target, host_path, path } => {
                copy(cx, cx.attach(target)?.upload(host_path, path)).await
            }
            Self::Pull { target, path, host_path, overwrite, max_bytes } => {
                let options = TransferOptions { overwrite, max_bytes, user: None };
                copy(cx, cx.attach(target)?.download(path, host_path).with_options(options)).await
            }
        }
    }
}

async fn copy(cx: &Context, transfer: Transfer<'_>) -> Result<u8> {
    super::long(|meter| transfer.on_progress(meter.listener()), |report| show(cx, &report)).await
}

fn show(cx: &Context, report: &TransferReport) -> Result<()> {
    for path in &report.omitted {
        output::warn(format_args!(
            "left out {path:?}: it is a pipe, a socket, a device or a git directory"
        ));
    }
    output::withheld(&report.withheld, "push one by its own name to copy it");
    let files = if report.files == 1 {
        "1 file".into()
    } else {
        format!("{} files", HumanCount(report.files))
    };
    cx.output.show(&report, || format!("copied {files}, {}\n", HumanBytes(report.bytes)))
}
