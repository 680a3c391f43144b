//! A background process's methods, and a forward's.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::ReadOptions;
use sandboxer_core::{OutputStream, frames};

use crate::argument::{self, Any};
use crate::call::{Call, deliver, unless_cancelled};
use crate::options::{self, Keywords};
use crate::outcome::Outcome;

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Process(pub sandboxer_core::Process);

impl Process {
    fn call<F>(&self, py: Python, work: impl FnOnce(sandboxer_core::Process) -> F) -> PyResult<Call>
    where
        F: Future<Output = sandboxer_core::Result<Outcome>> + Send + 'static,
    {
        Call::run(py, work(self.0.clone()))
    }
}

#[pymethods]
impl Process {
    fn info(&self, py: Python) -> PyResult<Py<PyAny>> {
        Outcome::record("ProcessInfo", self.0.info()).into_object(py)
    }

    fn write(&self, py: Python, data: Any) -> PyResult<Call> {
        let data = argument::data("data", &data)?;
        self.call(py, |process| async move { process.write(data).await.map(Outcome::none) })
    }

    fn close_stdin(&self, py: Python) -> PyResult<Call> {
        self.call(py, |process| async move { process.close_stdin().await.map(Outcome::none) })
    }

    fn resize(&self, py: Python, rows: u16, cols: u16) -> PyResult<Call> {
        self.call(py, |process| async move { process.resize(rows, cols).await.map(Outcome::none) })
    }

    fn kill(&self, py: Python, signal: i32) -> PyResult<Call> {
        let process = self.0.clone();
        Call::start(py, |_| async move { process.kill(signal).await.map(Outcome::none) })
    }

    #[pyo3(signature = (**options))]
    fn read(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let process = self.0.clone();
        let options: ReadOptions = options::parse(py, options)?;
        let stream = options.stream.unwrap_or(OutputStream::Stdout);
        Call::start(py, |link| async move {
            let chunk = unless_cancelled(&link, process.read().with_options(options)).await?;
            let length = chunk.lost + chunk.data.len() as u64;
            let outcome =
                Outcome::new(move |py| (PyBytes::new(py, &chunk.data), chunk.lost).into_py_any(py));
            deliver(&link, outcome, || process.unread(stream, length)).await
        })
    }

    #[pyo3(signature = (**options))]
    fn wait(&self, py: Python, options: Option<&Keywords>) -> PyResult<Call> {
        let options = options::parse(py, options)?;
        self.call(py, |process| async move {
            process.wait().with_options(options).await.map(Outcome::exec_result)
        })
    }

    fn poll(&self, py: Python) -> PyResult<Call> {
        self.call(py, |process| async move {
            Ok(process.poll().await?.map_or(Outcome::none(()), Outcome::exec_result))
        })
    }

    fn next_frame(&self, py: Python, max_bytes: usize, max_rate: f64) -> PyResult<Call> {
        let process = self.0.clone();
        Call::start(py, |link| async move {
            let frame =
                unless_cancelled(&link, frames::next_data(&process, max_bytes, max_rate)).await?;
            let carried = frame.as_deref().map(frames::parse).transpose()?.flatten();
            let length = carried.map_or(0, |frame| frame.into_data().len() as u64);
            deliver(&link, Outcome::of(frame), || process.unread(OutputStream::Stdout, length))
                .await
        })
    }
}

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Forward(pub sandboxer_core::Forward);

#[pymethods]
impl Forward {
    #[getter]
    fn host_port(&self) -> u16 {
        self.0.host_port()
    }

    fn close(&self) {
        self.0.close();
    }
}
