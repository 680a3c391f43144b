//! From Python's values to the library's.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};
use sandboxer_core::Identity;

pub type Any<'py> = Bound<'py, PyAny>;

fn wrong_type(name: &str, expected: &str, value: &Any) -> PyErr {
    let found = value.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{name} must be {expected}, not {found}"))
}

/// Text is UTF-8, whatever this process's locale. A lone surrogate stands for a byte, as in `os`.
fn text_or_bytes(value: &Any) -> PyResult<Option<Vec<u8>>> {
    if let Ok(text) = value.cast::<PyString>() {
        return match text.to_str() {
            Ok(text) => Ok(Some(text.into())),
            Err(_) => text_or_bytes(&text.call_method1("encode", ("utf-8", "surrogateescape"))?),
        };
    }
    Ok(value.cast::<PyBytes>().ok().map(|bytes| bytes.as_bytes().into()))
}

/// File contents or stdin.
pub fn data(name: &str, value: &Any) -> PyResult<Vec<u8>> {
    if value.is_instance_of::<PyByteArray>() || value.is_instance_of::<PyMemoryView>() {
        return data(name, &value.py().get_type::<PyBytes>().call1((value,))?);
    }
    text_or_bytes(value)?.ok_or_else(|| wrong_type(name, "bytes or str", value))
}

/// An argument, a variable or a path inside.
pub fn word(name: &str, value: &Any) -> PyResult<OsString> {
    let bytes = match text_or_bytes(value)? {
        None if value.hasattr("__fspath__")? => text_or_bytes(&value.call_method0("__fspath__")?)?,
        bytes => bytes,
    };
    bytes
        .map(OsString::from_vec)
        .ok_or_else(|| wrong_type(name, "str, bytes or os.PathLike", value))
}

/// A path of the host, in this process's own encoding. It is made absolute now, in case the working
/// directory changes before the work is done.
pub fn host_path(name: &str, value: &Any) -> PyResult<PathBuf> {
    let path = sandboxer_core::embed::at_home(reference(name, value)?);
    Ok(std::path::absolute(&path).unwrap_or(path))
}

/// A name, or a path of the host.
pub fn reference(name: &str, value: &Any) -> PyResult<PathBuf> {
    word(name, value)?;
    Ok(word(name, &value.py().import("os")?.call_method1("fsencode", (value,))?)?.into())
}

pub fn argv(value: &Any) -> PyResult<Vec<OsString>> {
    // Iterating over one string would give its letters.
    let is_string = value.is_instance_of::<PyString>() || value.is_instance_of::<PyBytes>();
    match value.try_iter() {
        Ok(items) if !is_string => items.map(|item| word("each item of argv", &item?)).collect(),
        _ => Err(wrong_type("argv", r#"a list such as ["sh", "-c", text]"#, value)),
    }
}

/// An id, a label, or a `Snapshot`.
pub fn snapshot(value: &Any) -> PyResult<String> {
    let name = value.getattr("snapshot_id").unwrap_or_else(|_| value.clone());
    name.extract().map_err(|_| wrong_type("snapshot", "an id, a label or a Snapshot", value))
}

pub fn identity(value: Any) -> PyResult<Identity> {
    let part =
        |name| value.getattr(name).map_err(|_| wrong_type("identity", "an Identity", &value));
    let mut identity = Identity::default();
    identity.actor = part("actor")?.extract()?;
    identity.project = part("project")?.extract()?;
    identity.session_id = part("session_id")?.extract()?;
    identity.run_id = part("run_id")?.extract()?;
    Ok(identity)
}
