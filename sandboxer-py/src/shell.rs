//! A kept shell's methods.

use pyo3::prelude::*;
use sandboxer_core::embed::run_as_exec;

use crate::argument::{self, Any};
use crate::call::{Call, run_streamed};
use crate::options::{self, Keywords};
use crate::outcome::Outcome;

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Shell(pub sandboxer_core::Shell);

#[pymethods]
impl Shell {
    #[pyo3(signature = (command, streamed, **options))]
    fn run(
        &self,
        py: Python,
        command: Any,
        streamed: [bool; 2],
        options: Option<&Keywords>,
    ) -> PyResult<Call> {
        let shell = self.0.clone();
        let command = argument::word("command", &command)?;
        let options = options::parse(py, options)?;
        Call::start(py, |link| async move {
            run_streamed(run_as_exec(shell.run(command), options), streamed, &link).await
        })
    }

    fn close(&self, py: Python) -> PyResult<Call> {
        let shell = self.0.clone();
        Call::start(py, |_| async move {
            shell.close().await;
            Ok(Outcome::none(()))
        })
    }
}
