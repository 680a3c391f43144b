//! The profile's `command`.

use serde_json::Value;

use crate::model::value::Written;
use crate::{Error, Result};

/// What runs in the background from the moment that a sandbox is ready.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MainCommand {
    /// The image's `ENTRYPOINT` and `CMD`.
    Image,
    /// A program and its arguments.
    Argv(Vec<String>),
}

impl Written for MainCommand {
    fn read(value: Value) -> Result<Self> {
        let hint =
            r#"write command = ["redis-server", "--port", "7000"], or "image" for the image's own"#;
        let argv: Vec<String> = match value {
            Value::String(word) if word == "image" => return Ok(Self::Image),
            Value::Array(items) => items.into_iter().map(String::read).collect::<Result<_>>()?,
            _ => {
                let message = r#"expected a list of arguments, or "image""#;
                return Err(Error::invalid(message).with_hint(hint));
            }
        };
        if argv.first().is_none_or(String::is_empty) {
            return Err(Error::invalid("names no program").with_hint(hint));
        }
        Ok(Self::Argv(argv))
    }

    fn written(&self) -> Value {
        match self {
            Self::Image => "image".into(),
            Self::Argv(argv) => argv.clone().into(),
        }
    }
}
