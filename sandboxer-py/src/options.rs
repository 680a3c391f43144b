//! From keyword arguments to the library's structs of options.
//!
//! Serde reads the Python objects directly, so no JSON is made and bytes need not be UTF-8.

use std::fmt::Display;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDelta, PyDict, PyFloat, PyInt, PyString};
use sandboxer_core::options::refusal;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Expected, IntoDeserializer, Unexpected, Visitor};

use crate::argument::{self, Any};
use crate::outcome::raise;

/// The `**options` of a method.
pub type Keywords<'py> = Bound<'py, PyDict>;

/// A keyword that is `None` is left at its default.
pub fn parse<T: DeserializeOwned>(py: Python, keywords: Option<&Keywords>) -> PyResult<T> {
    let given = keywords.into_iter().flatten().filter(|(_, value)| !value.is_none());
    let fields = MapDeserializer::new(given.map(|(name, value)| (Object(name), Object(value))));
    serde_path_to_error::deserialize(fields).map_err(|error| {
        let name = error.path().to_string();
        error.into_inner().into_exception(py, &name)
    })
}

/// One argument that is written as an option is.
pub fn one<T: DeserializeOwned>(name: &str, value: Any) -> PyResult<T> {
    let py = value.py();
    T::deserialize(Object(value)).map_err(|error| error.into_exception(py, name))
}

struct Object<'py>(Any<'py>);

impl<'de> de::Deserializer<'de> for Object<'_> {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        let value = self.0;
        // A bool is also an int, so it is tried first.
        if value.is_instance_of::<PyBool>() {
            visitor.visit_bool(value.extract()?)
        } else if value.is_instance_of::<PyInt>() {
            match value.extract() {
                Ok(number) => visitor.visit_u64(number),
                // It is negative or huge, which no option takes.
                Err(_) => Err(de::Error::custom(format_args!("{value} is out of range"))),
            }
        } else if value.is_instance_of::<PyFloat>() {
            visitor.visit_f64(value.extract()?)
        } else if value.is_instance_of::<PyString>()
            || value.is_instance_of::<PyBytes>()
            || value.hasattr("__fspath__")?
        {
            match argument::word("an option", &value)?.into_string() {
                Ok(text) => visitor.visit_string(text),
                Err(bytes) => visitor.visit_byte_buf(bytes.into_encoded_bytes()),
            }
        } else if value.is_instance_of::<PyDelta>() {
            visitor.visit_f64(value.call_method0("total_seconds")?.extract()?)
        } else if value.hasattr("items")? {
            let mut pairs = Vec::new();
            for item in value.call_method0("items")?.try_iter()? {
                let (key, value) = item?.extract()?;
                pairs.push((Object(key), Object(value)));
            }
            MapDeserializer::new(pairs.into_iter()).deserialize_any(visitor)
        } else if let Ok(items) = value.try_iter() {
            let items = items.map(|item| item.map(Object)).collect::<PyResult<Vec<_>>>()?;
            SeqDeserializer::new(items.into_iter()).deserialize_any(visitor)
        } else {
            let type_name = value.get_type().name()?.to_string();
            Err(de::Error::invalid_type(Unexpected::Other(&type_name), &visitor))
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        if self.0.is_none() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Mistake> {
        visitor.visit_enum(<String as de::Deserialize>::deserialize(self)?.into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl IntoDeserializer<'_, Mistake> for Object<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[derive(Debug, thiserror::Error)]
enum Mistake {
    #[error("must be {expected}, not {found}")]
    WrongType { expected: String, found: String },
    #[error("{0}")]
    WrongValue(String),
    /// The object's own code raised this.
    #[error(transparent)]
    Raised(#[from] PyErr),
}

impl Mistake {
    fn into_exception(self, py: Python, name: &str) -> PyErr {
        match self {
            Self::WrongType { .. } => PyTypeError::new_err(format!("{name} {self}")),
            Self::WrongValue(cause) => raise(py, &refusal(&format!("{name}: {cause}"))),
            Self::Raised(error) => error,
        }
    }
}

impl de::Error for Mistake {
    fn custom<T: Display>(cause: T) -> Self {
        Self::WrongValue(cause.to_string())
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        let found = match found {
            // Text in the wrong place may be a secret, so it is not repeated.
            Unexpected::Str(_) => "a string".into(),
            found => found.to_string(),
        };
        Self::WrongType { expected: expected.to_string(), found }
    }
}
