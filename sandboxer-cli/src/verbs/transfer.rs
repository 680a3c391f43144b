//! `push` and `pull`.

use indicatif::{HumanBytes, HumanCount};
use sandboxer_core::{Result, Transfer};

use super::Context;
use crate::output;
use crate::progress::Meter;
use crate::signals::Signals;

pub async fn copy(cx: &Context, transfer: Transfer<'_>) -> Result<u8> {
    let (mut signals, meter) = (Signals::catch()?, Meter::new());
    let report = tokio::select! {
        report = transfer.on_progress(meter.listener()) => report?,
        () = signals.arrival() => return Ok(signals.exit_code().unwrap_or(1)),
    };
    drop(meter);
    for path in &report.omitted {
        output::warn(format_args!("left out {path:?}: it is a pipe, a socket or a device"));
    }
    let files = if report.files == 1 {
        "1 file".into()
    } else {
        format!("{} files", HumanCount(report.files))
    };
    cx.output
        .show(&report, || format!("copied {files}, {}\n", HumanBytes(report.bytes)))
        .map(|()| 0)
}
