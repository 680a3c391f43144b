//! A group's methods.

use pyo3::prelude::*;

use crate::call::{Call, Link};
use crate::outcome::Outcome;
use crate::sandbox::Sandbox;

#[pyclass(frozen, module = "sandboxer._native")]
pub struct Group(pub sandboxer_core::Group);

impl Group {
    /// Gives Python a new group.
    pub async fn hand_over(
        group: sandboxer_core::Group,
        link: &Link,
    ) -> sandboxer_core::Result<Outcome> {
        link.finish(Ok(Outcome::of(Self(group.clone()))));
        // Python may give up at the very moment at which the group is whole.
        if !link.is_taken().await {
            group.down().await?;
        }
        Ok(Outcome::none(()))
    }
}

#[pymethods]
impl Group {
    #[getter]
    fn id(&self) -> &str {
        self.0.id()
    }

    #[getter]
    fn warnings(&self) -> Vec<String> {
        self.0.warnings().into()
    }

    fn services(&self) -> Vec<(&str, Sandbox)> {
        self.0.services().map(|(name, sandbox)| (name, Sandbox(sandbox.clone()))).collect()
    }

    fn status(&self, py: Python) -> PyResult<Call> {
        let group = self.0.clone();
        Call::run(py, async move { Ok(Outcome::record("GroupStatus", &group.status().await?)) })
    }

    /// This goes on if Python gives up, so that it is not left half done.
    fn down(&self, py: Python) -> PyResult<Call> {
        let group = self.0.clone();
        Call::start(py, |_| async move { group.down().await.map(Outcome::none) })
    }
}
