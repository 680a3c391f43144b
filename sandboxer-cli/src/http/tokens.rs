//! Each sandbox's secret. Only its hash is kept: `tokens/SANDBOX_ID` in the state directory.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use blake3::Hash;
use sandboxer_core::{Error, Result, SandboxId};
use serde::{Deserialize, Serialize};

const PREFIX: &str = "sbt-";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    blake3: String,
}

pub struct Tokens(PathBuf);

impl Tokens {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let tokens = Self(state_dir.join("tokens"));
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(&tokens.0);
        made.map_err(|error| tokens.failed(error)).map(|()| tokens)
    }

    /// Gives a new token, and its hash.
    pub fn issue(&self, id: &SandboxId) -> Result<(String, Hash)> {
        let mut random = [0; 32];
        let token = rustix::rand::getrandom(&mut random[..], rustix::rand::GetRandomFlags::empty())
            .map(|_| format!("{PREFIX}{}", Hash::from_bytes(random)))
            .map_err(|errno| self.failed(errno.into()))?;
        let hash = blake3::hash(token.as_bytes());
        let stored = serde_json::json!(Stored { version: VERSION, blake3: hash.to_string() });
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(self.0.join(id.as_str()));
        let written = file.and_then(|mut file| file.write_all(stored.to_string().as_bytes()));
        written.map_err(|error| self.failed(error)).map(|()| (token, hash))
    }

    /// The sandboxes that have a file, each with its hash if that can be read.
    pub fn all(&self) -> Result<Vec<(SandboxId, Option<Hash>)>> {
        let read = |entry: io::Result<fs::DirEntry>| {
            let entry = entry.ok()?;
            let stored = serde_json::from_slice::<Stored>(&fs::read(entry.path()).ok()?).ok();
            let hash =
                stored.filter(|it| it.version == VERSION).and_then(|it| it.blake3.parse().ok());
            Some((entry.file_name().to_str()?.parse().ok()?, hash))
        };
        Ok(self.0.read_dir().map_err(|error| self.failed(error))?.filter_map(read).collect())
    }

    pub fn remove(&self, id: &SandboxId) {
        let _ = fs::remove_file(self.0.join(id.as_str()));
    }

    fn failed(&self, error: io::Error) -> Error {
        let message = format!("cannot keep tokens in {:?}: {error}", self.0);
        Error::new(Error::from(error).code(), message)
    }
}

/// Compares in constant time, as `blake3::Hash` always does.
pub fn matches(token: &[u8], hash: &Hash) -> bool {
    blake3::hash(token) == *hash
}

/// `text`, less anything that has the form of a token.
pub fn redact(text: &str) -> String {
    let mut parts = text.split(PREFIX);
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |safe, part| {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_hexdigit());
        if part.len() - rest.len() >= 16 { safe + "(a token)" + rest } else { safe + PREFIX + part }
    })
}
