//! How an image is named.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{Error, Result};

const DOCKER_HUB: &str = "docker.io";
const MAX_LENGTH: usize = 512;

/// A SHA-256, which is fit for a file's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Sha256::new_with_prefix(bytes).into()
    }

    pub fn from_hex(hex: &str) -> Option<Self> {
        (hex.len() == 64 && is_hex(hex)).then(|| Self(hex.into()))
    }

    pub fn parse(text: &str) -> Option<Self> {
        Self::from_hex(text.strip_prefix("sha256:")?)
    }

    pub fn hex(&self) -> &str {
        &self.0
    }
}

pub fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(format!("{:x}", hasher.finalize()))
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| format!("{text:?} is not a SHA-256 digest"))
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

/// A name in a registry, completed by Docker's rules.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub registry: String,
    pub repository: String,
    pub version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Version {
    Tag(String),
    Digest(Digest),
}

impl Name {
    pub fn parse(text: &str) -> Result<Self> {
        let hint = match text.starts_with(['/', '.', '~']) {
            true => "for a file, use `sandboxer images import FILE`",
            false => "write it as in python:3.12-slim, or registry.example:5000/team/app:1",
        };
        let refuse = |why: &str| {
            Err(Error::invalid(format!("{text:?} is not the name of an image: {why}"))
                .with_hint(hint))
        };
        let (rest, digest) =
            text.split_once('@').map_or((text, None), |(rest, it)| (rest, Some(it)));
        let (rest, tag) =
            rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((rest, "latest"));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, path) =
            rest.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, rest));
        let registry = if registry == "index.docker.io" { DOCKER_HUB } else { registry };

        let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_step = |step: &str| {
            step.starts_with(is_edge)
                && step.ends_with(is_edge)
                && step.chars().all(|c| is_edge(c) || "._-".contains(c))
        };
        if text.len() > MAX_LENGTH {
            return refuse("it is too long");
        }
        if !is_registry(registry) {
            return refuse("its registry is no host, with or without a port");
        }
        if !path.split('/').all(is_step) {
            return refuse("its repository must be of a-z, 0-9 and ._-/");
        }
        if !(1..=128).contains(&tag.len())
            || tag.starts_with(['.', '-'])
            || !tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        {
            return refuse("its tag must be 1 to 128 of A-Za-z0-9._-");
        }
        let version = match digest.map(Digest::parse) {
            None => Version::Tag(tag.into()),
            Some(Some(digest)) => Version::Digest(digest),
            Some(None) => return refuse("its digest must be sha256: and 64 digits"),
        };
        let library = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        Ok(Self {
            registry: registry.to_ascii_lowercase(),
            repository: format!("{library}{path}"),
            version,
        })
    }

    /// A name that can be given to an image, which one with a digest cannot.
    pub fn parse_tag(text: &str) -> Result<Self> {
        match Self::parse(text)? {
            name @ Self { version: Version::Tag(_), .. } if Digest::parse(text).is_none() => {
                Ok(name)
            }
            _ => Err(Error::invalid(format!(
                "an image cannot be given {text:?}, which has a digest"
            ))),
        }
    }
}

pub fn is_registry(host: &str) -> bool {
    host.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
        && host.chars().all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
}

/// The shortest form that means the same.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { registry, repository, version } = self;
        match repository.split_once('/') {
            Some(("library", name)) if registry == DOCKER_HUB && !name.contains('/') => {
                f.write_str(name)?
            }
            Some((first, _))
                if registry == DOCKER_HUB && !first.contains('.') && first != "localhost" =>
            {
                f.write_str(repository)?
            }
            _ => write!(f, "{registry}/{repository}")?,
        }
        match version {
            Version::Tag(tag) => write!(f, ":{tag}"),
            Version::Digest(digest) => write!(f, "@{digest}"),
        }
    }
}

/// What a profile's `image` can be.
#[derive(Debug, PartialEq, Eq)]
pub enum Reference {
    Name(Name),
    /// That of an image which is here already.
    Digest(Digest),
    /// A file or a folder of this host, and which of its images is meant.
    File(PathBuf, Option<String>),
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        if let Some(("oci" | "oci-archive" | "docker-archive", rest)) = text.split_once(':') {
            // As in Podman, the first colon ends the path.
            let (path, tag) =
                rest.split_once(':').map_or((rest, None), |(path, tag)| (path, Some(tag)));
            return Ok(Self::File(path.into(), tag.map(Into::into)));
        }
        Digest::parse(text)
            .map_or_else(|| Name::parse(text).map(Self::Name), |it| Ok(Self::Digest(it)))
    }
}

#[test]
fn names_are_completed_as_docker_completes_them() {
    let digest = Digest::of(b"");
    for (typed, registry, repository, shown) in [
        ("app", "docker.io", "library/app", "app:latest"),
        ("index.docker.io/library/app:1", "docker.io", "library/app", "app:1"),
        ("team/app:1.0_A", "docker.io", "team/app", "team/app:1.0_A"),
        ("docker.io/a.b/app", "docker.io", "a.b/app", "docker.io/a.b/app:latest"),
        ("localhost/app", "localhost", "app", "localhost/app:latest"),
        ("[::1]:5000/a/b/c:5000", "[::1]:5000", "a/b/c", "[::1]:5000/a/b/c:5000"),
        (&format!("app:1@{digest}"), "docker.io", "library/app", &format!("app@{digest}")),
    ] {
        let name = Name::parse(typed).unwrap();
        assert_eq!(
            (&*name.registry, &*name.repository, &*name.to_string()),
            (registry, repository, shown)
        );
        assert_eq!(Name::parse(shown).unwrap(), name);
    }
    for typed in [
        "",
        "App",
        "app:",
        "a//b",
        "../app",
        "a.b/../c",
        "app@sha256:1",
        "a b",
        "https://a.b/c",
        "a.b?/c",
    ] {
        assert!(Name::parse(typed).is_err(), "{typed}");
    }
}
