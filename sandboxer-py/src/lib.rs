//! `sandboxer._native`, on which the Python package stands.
//!
//! Each method converts its arguments, starts the work on sandboxer's own threads, and returns a
//! `Call` that Python waits for. No Rust thread ever enters the interpreter, and no Python thread
//! ever waits in Rust. So the GIL, signals, threads at exit and `fork` need no care beyond Python's
//! own.

mod argument;
mod broker;
mod call;
mod diff;
mod frames;
mod group;
mod log;
mod options;
mod outcome;
mod process;
mod sandbox;
mod shell;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        broker::AuditEntries, broker::Broker, call::Call, diff::Diff, frames::data_frame,
        frames::parse_frame, frames::resize_frame, group::Group, log::take_log, process::Forward,
        process::Process, sandbox::Sandbox, shell::Shell,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn main(py: Python, argv: Vec<OsString>) -> u8 {
        py.detach(|| sandboxer_cli::main(argv))
    }

    #[pyfunction]
    fn failure(
        py: Python,
        outcome: &str,
        exit_code: Option<i32>,
        signal: Option<i32>,
        limits_reached: Vec<String>,
        refusals: Vec<String>,
        said: &str,
    ) -> PyResult<String> {
        let raise = |error| super::outcome::raise(py, &error);
        let outcome = outcome.parse().map_err(raise)?;
        let limits = limits_reached.iter().map(|limit| limit.parse().map_err(raise));
        let limits = limits.collect::<PyResult<Vec<_>>>()?;
        Ok(format!(
            "the command {}",
            sandboxer_core::embed::failure(outcome, exit_code, signal, &limits, &refusals, said)
        ))
    }

    #[pyfunction]
    fn output_text(kept: &[u8], total: u64) -> String {
        sandboxer_core::embed::output_text(kept, total)
    }
}
