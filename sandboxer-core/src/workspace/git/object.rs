//! Git's objects: their ids, and the loose form in which they are stored.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use sha2::Digest;

/// The hash that a repository names its objects by.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Sha1,
    Sha256,
}

impl Format {
    /// The format of the repository that has the object `id`.
    pub fn of(id: &str) -> Self {
        if id.len() == 64 { Self::Sha256 } else { Self::Sha1 }
    }

    /// The id that stands for no object.
    pub fn null_id(self) -> String {
        "0".repeat(if self == Self::Sha256 { 64 } else { 40 })
    }

    /// The start of the config of a new repository.
    pub fn config(self) -> &'static str {
        match self {
            Self::Sha1 => "[core]\n\trepositoryformatversion = 0\n",
            Self::Sha256 => {
                "[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n"
            }
        }
    }

    /// The hash of all that `reader` gives, in hex.
    pub fn hash(self, mut reader: impl io::Read) -> io::Result<String> {
        let mut sha1 = sha1_smol::Sha1::new();
        let mut sha256 = sha2::Sha256::new();
        let mut chunk = [0; 32 << 10];
        while let length @ 1.. = reader.read(&mut chunk)? {
            match self {
                Self::Sha1 => sha1.update(&chunk[..length]),
                Self::Sha256 => sha256.update(&chunk[..length]),
            }
        }
        Ok(match self {
            Self::Sha1 => sha1.digest().to_string(),
            Self::Sha256 => to_hex(&sha256.finalize()),
        })
    }
}

/// An object, held in memory.
pub struct Object {
    pub id: String,
    pub kind: String,
    pub body: Vec<u8>,
}

impl Object {
    /// Stores an object in `git_dir`, and gives its id.
    pub fn store(git_dir: &Path, format: Format, kind: &str, body: &[u8]) -> io::Result<String> {
        let whole = [format!("{kind} {}\0", body.len()).as_bytes(), body].concat();
        let id = format.hash(&whole[..])?;
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&whole)?;
        let folder = git_dir.join("objects").join(&id[..2]);
        fs::create_dir_all(&folder)?;
        fs::write(folder.join(&id[2..]), encoder.finish()?)?;
        Ok(id)
    }

    /// The header lines of a commit, and what follows them: an empty line and the message.
    pub fn split(&self) -> (&[u8], &[u8]) {
        let end = memchr::memmem::find(&self.body, b"\n\n").map_or(self.body.len(), |at| at + 1);
        self.body.split_at(end)
    }

    /// The values of a commit's headers of this name.
    pub fn headers(&self, name: &str) -> Vec<String> {
        let lines = self.split().0.split(|byte| *byte == b'\n');
        let values =
            lines.filter_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b" "));
        values.map(|value| String::from_utf8_lossy(value).into()).collect()
    }
}

pub fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn is_hex(text: &[u8], lengths: &[usize]) -> bool {
    lengths.contains(&text.len())
        && text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether `text` is the full id of an object.
pub fn is_id(text: &str) -> bool {
    is_hex(text.as_bytes(), &[40, 64])
}
