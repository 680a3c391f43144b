//! A diff's methods.

use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sandboxer_core::embed::WithOptions;

use crate::argument::{self, Any};
use crate::call::Call;
use crate::options::{self, Keywords};
use crate::outcome::{Outcome, raise};

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Diff(sandboxer_core::Diff);

impl Diff {
    /// The diff, its changes, its branches, and what it omits and reverts. Paths are bytes: they need not be UTF-8.
    pub fn outcome(diff: sandboxer_core::Diff) -> Outcome {
        Outcome::new(move |py| {
            let bytes = |path: &PathBuf| PyBytes::new(py, path.as_os_str().as_encoded_bytes());
            let changes: Vec<_> = diff
                .changes
                .iter()
                .map(|change| (bytes(&change.path), change.kind.as_str()))
                .collect();
            let omitted: Vec<_> = diff.omitted.iter().map(bytes).collect();
            let reverted: Vec<_> = diff.reverted.iter().map(bytes).collect();
            let branches = Outcome::record("Branch", &diff.branches).into_object(py)?;
            (Self(diff), changes, branches, omitted, reverted).into_py_any(py)
        })
    }
}

#[pymethods]
impl Diff {
    #[staticmethod]
    fn unpack(py: Python, packed: &[u8], state_dir: Option<PathBuf>) -> PyResult<Py<PyAny>> {
        let diff = sandboxer_core::Diff::from_bytes(packed, state_dir);
        Self::outcome(diff.map_err(|error| raise(py, &error))?).into_object(py)
    }

    fn pack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, &self.0.to_bytes().map_err(|error| raise(py, &error))?))
    }

    fn patch(&self, py: Python) -> PyResult<Call> {
        let diff = self.0.clone();
        Call::run(py, sandboxer_core::embed::blocking(move |_| diff.patch().map(Outcome::bytes)))
    }

    #[pyo3(signature = (folder, **options))]
    fn apply(&self, py: Python, folder: Option<Any>, options: Option<&Keywords>) -> PyResult<Call> {
        let diff = self.0.clone();
        let options = options::parse(py, options)?;
        let folder = folder.map(|folder| argument::host_path("dir", &folder)).transpose()?;
        Call::run(py, async move {
            let apply = folder.map_or_else(|| diff.apply_to_source(), |folder| diff.apply(folder));
            Ok(Outcome::record("ApplyReport", &apply.with_options(options).await?))
        })
    }
}
