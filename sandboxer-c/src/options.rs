//! Options, from JSON.

use sandboxer_core::options::refusal;
use sandboxer_core::{Broker, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::path::PathBuf;

use crate::pointer::Text;

pub fn parse<T: DeserializeOwned>(options: &Text) -> Result<T> {
    let text = if options.optional().is_some() { options.utf8("options")? } else { "{}" };
    let invalid = |cause: String| refusal(&format!("the options are not valid: {cause}"));
    // Serde would take a list for the fields in order.
    let object: serde_json::Map<_, _> =
        serde_json::from_str(text).map_err(|error| invalid(error.to_string()))?;
    serde_path_to_error::deserialize(object).map_err(|error| invalid(error.to_string()))
}

/// For a function that has no options yet, so that it can be given some.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

pub fn broker(state_dir: Option<PathBuf>) -> Result<Broker> {
    match state_dir {
        Some(path) => Broker::builder().state_dir(path).build(),
        None => Broker::builder().build(),
    }
}
