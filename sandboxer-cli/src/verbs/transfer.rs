//! `push` and `pull`.

use indicatif::{HumanBytes, HumanCount};
use sandboxer_core::{Result, Transfer, TransferReport};

use super::Context;
use crate::output;

pub async fn copy(cx: &Context, transfer: Transfer<'_>) -> Result<u8> {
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
