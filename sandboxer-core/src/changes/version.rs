//! Recognising a file without keeping its contents. Bases and the journal store these by position.

use std::fs::File;
use std::io;

use sandboxer_guest::tree::Mtime;
use sandboxer_guest::tree::bundle::Blob;
use sandboxer_guest::tree::inventory::{Info, Kind};
use serde::{Deserialize, Serialize};

/// A file or a link with certain contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub kind: Kind,
    pub digest: [u8; 32],
}

impl Version {
    pub fn of(blob: Blob, bundle: &File) -> io::Result<Self> {
        let mut versioner = Versioner::default();
        versioner.0.update_reader(blob.reader(bundle))?;
        Ok(versioner.finish(blob.kind))
    }

    /// Whether the two differ at most in being executable.
    pub fn has_contents_of(&self, other: &Self) -> bool {
        self.digest == other.digest && (self.kind == Kind::Link) == (other.kind == Kind::Link)
    }
}

/// Makes the [`Version`] of one file after another.
#[derive(Default)]
pub(crate) struct Versioner(blake3::Hasher);

impl Versioner {
    pub fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    pub fn finish(&mut self, kind: Kind) -> Version {
        let digest = self.0.finalize().into();
        self.0.reset();
        Version { kind, digest }
    }
}

/// Something that a path is known to have held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Known {
    Absent,
    Version(Version),
    /// An ignored file, which was never read. Every copy keeps its size and its time.
    Listed {
        size: u64,
        modified: Mtime,
    },
}

impl Known {
    pub fn listed(info: &Info) -> Self {
        Self::Listed { size: info.size, modified: info.modified }
    }
}

impl From<Option<Version>> for Known {
    fn from(version: Option<Version>) -> Self {
        version.map_or(Self::Absent, Self::Version)
    }
}
