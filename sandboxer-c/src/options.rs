//! Options, from JSON.

use std::path::PathBuf;
use std::time::Duration;

use sandboxer_core::{Broker, BrokerBuilder, Result, parse_duration, parse_size};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::pointer::{Text, invalid};

pub fn parse<T: DeserializeOwned>(options: &Text) -> Result<T> {
    let text = if options.optional().is_some() { options.utf8("options")? } else { "{}" };
    // Serde would take a list for the fields in order.
    let object = serde_json::from_str::<serde_json::Map<_, _>>(text);
    object
        .and_then(T::deserialize)
        .map_err(|error| invalid(format!("the options are not valid: {error}")))
}

/// For a function that has no options yet, so that it can be given some.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// A duration or a size.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number or a string")]
pub enum Amount {
    Whole(u64),
    Fraction(f64),
    Text(String),
}

impl Amount {
    pub fn duration(self) -> Result<Duration> {
        parse_duration(&self.text())
    }

    pub fn size(self) -> Result<u64> {
        parse_size(&self.text())
    }

    fn text(self) -> String {
        match self {
            Self::Whole(number) => number.to_string(),
            Self::Fraction(number) => format!("{number:.9}"),
            Self::Text(text) => text,
        }
    }
}

pub fn broker(state_dir: Option<PathBuf>) -> Result<Broker> {
    state_dir.into_iter().fold(Broker::builder(), BrokerBuilder::state_dir).build()
}
