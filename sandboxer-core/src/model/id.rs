//! The name of a sandbox.

use std::fmt;
use std::str::FromStr;

use sandboxer_guest::error::Context;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode, Result};

const PREFIX: &str = "sbx-";
const DIGITS: usize = 16;

/// `sbx-` and 16 hexadecimal digits: safe as the name of a file, a container or a pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "String")]
pub struct SandboxId(String);

impl SandboxId {
    pub(crate) const PREFIX: &str = PREFIX;

    pub(crate) fn random() -> Result<Self> {
        Ok(Self(format!("{PREFIX}{:0DIGITS$x}", random()?)))
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// From the kernel each time, so that a forked process does not repeat its parent's numbers.
pub(crate) fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
        .context(|| "cannot get random bytes")?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Whether `digits` could be a [`random`] number, as names have it.
pub(crate) fn is_random(digits: &str) -> bool {
    digits.len() == DIGITS && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl FromStr for SandboxId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.strip_prefix(PREFIX) {
            Some(digits) if is_random(digits) => Ok(Self(text.into())),
            _ => {
                Err(Error::new(ErrorCode::SandboxNotFound, format!("there is no sandbox {text:?}"))
                    .with_hint(
                        "an id is `sbx-` and 16 hexadecimal digits; `sandboxer list` shows them",
                    ))
            }
        }
    }
}

impl TryFrom<String> for SandboxId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl AsRef<str> for SandboxId {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
