//! JSON that says which version of its format it has.

use std::fmt::Display;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Error, ErrorCode, Result};

/// Parses JSON whose version is at most `known`. `what` names the file in an error.
pub(crate) fn parse_versioned<T: DeserializeOwned>(
    bytes: &[u8],
    known: u32,
    what: impl Display,
) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let damaged =
        |error| Error::new(ErrorCode::StateCorrupt, format!("{what} is damaged: {error}"));
    let Versioned { version } = serde_json::from_slice(bytes).map_err(damaged)?;
    if version > known {
        let message = format!("{what} has version {version}; this release reads {known}");
        return Err(Error::new(ErrorCode::StateTooNew, message).with_hint("upgrade sandboxer"));
    }
    serde_json::from_slice(bytes).map_err(damaged)
}
