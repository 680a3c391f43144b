//! From the library's results and errors to Python's, whose classes are written in Python.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sandboxer_core::{Error, ExecResult};
use serde::Serialize;

/// A result that was reached on another thread, and is turned into an object by whoever takes it.
pub struct Outcome(Box<Convert>);

type Convert = dyn FnOnce(Python) -> PyResult<Py<PyAny>> + Send;

impl Outcome {
    pub fn new(convert: impl FnOnce(Python) -> PyResult<Py<PyAny>> + Send + 'static) -> Self {
        Self(Box::new(convert))
    }

    pub fn into_object(self, py: Python) -> PyResult<Py<PyAny>> {
        self.0(py)
    }

    pub fn none<T>(_: T) -> Self {
        Self::new(|py| Ok(py.None()))
    }

    pub fn of(value: impl for<'py> IntoPyObject<'py> + Send + 'static) -> Self {
        Self::new(|py| value.into_py_any(py))
    }

    pub fn bytes(bytes: Vec<u8>) -> Self {
        Self::new(move |py| PyBytes::new(py, &bytes).into_py_any(py))
    }

    /// An instance of `class` in `sandboxer.records`, or a list of them.
    pub fn record(class: &'static str, value: &impl Serialize) -> Self {
        let json = serde_json::to_string(value).unwrap_or_default();
        Self::new(move |py| {
            Ok(records(py)?.getattr(class)?.call_method1("_from_json", (json,))?.unbind())
        })
    }

    /// Output does not go through JSON, which would copy and escape it.
    pub fn exec_result(result: ExecResult) -> Self {
        Self::new(move |py| {
            let ExecResult { exit_code, signal, stdout_total, stderr_total, truncated, .. } =
                result;
            let (stdout, stderr) =
                (PyBytes::new(py, &result.stdout), PyBytes::new(py, &result.stderr));
            let (outcome, duration) = (result.outcome.as_str(), result.duration.as_secs_f64());
            let limits_reached: Vec<_> =
                result.limits_reached.iter().map(|limit| limit.as_str()).collect();
            let fields = (
                outcome,
                exit_code,
                signal,
                stdout,
                stderr,
                stdout_total,
                stderr_total,
                truncated,
                duration,
                limits_reached,
                result.network_refusals,
            );
            Ok(records(py)?.getattr("ExecResult")?.call1(fields)?.unbind())
        })
    }

    /// Nor do names, which need not be UTF-8.
    pub fn file_infos(infos: Vec<sandboxer_core::FileInfo>, as_list: bool) -> Self {
        Self::new(move |py| {
            let class = records(py)?.getattr("FileInfo")?;
            let convert = |info: &sandboxer_core::FileInfo| {
                let name = PyBytes::new(py, info.name.as_encoded_bytes());
                let fields = (
                    name,
                    info.kind.as_str(),
                    info.size,
                    info.mode,
                    info.modified_at.as_microsecond(),
                );
                class.call_method1("_from_parts", fields)
            };
            let mut objects = infos.iter().map(convert).collect::<PyResult<Vec<_>>>()?;
            if as_list { objects.into_py_any(py) } else { objects.pop().into_py_any(py) }
        })
    }
}

fn records(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: pyo3::sync::PyOnceLock<Py<PyModule>> = pyo3::sync::PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("sandboxer.records").map(Bound::unbind))?.bind(py))
}

pub fn raise(py: Python, error: &Error) -> PyErr {
    let parts = (error.code().as_str(), error.message(), error.hint());
    let exception =
        py.import("sandboxer.errors").and_then(|errors| errors.call_method1("_from_parts", parts));
    exception.map_or_else(|failure| failure, PyErr::from_value)
}
