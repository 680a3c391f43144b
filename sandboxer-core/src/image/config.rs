//! The JSON documents of the OCI image specification, as far as they are used.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Digest, damaged};
use crate::model::printable;
use crate::state::ImageCommand;
use crate::{Error, ErrorCode, Result};

/// The most that a manifest or a configuration may hold.
pub const MAX_DOCUMENT: u64 = 16 << 20;
/// An overlay's options must fit in one page, with those of the layers that sandboxes add.
const MAX_LAYERS: usize = 256;
const STEP: &str = "a step of a sandboxer build";
/// The architectures that run here, best first.
pub const ARCHITECTURES: &[&str] =
    if cfg!(target_arch = "x86_64") { &["amd64", "386"] } else { &["arm64"] };

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| damaged(format_args!("its {what} cannot be read: {error}")))
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Platform {
    /// How well it suits this machine, lowest first. `None` if it does not run here.
    fn rank(&self) -> Option<(usize, bool)> {
        let place = ARCHITECTURES.iter().position(|it| *it == self.architecture)?;
        // A later variant needs instructions that a processor may lack.
        let is_later = !matches!(&*self.variant, "" | "v1" | "v8");
        (self.os == "linux").then_some((place, is_later))
    }
}

fn wrong_platform<'a>(offered: impl Iterator<Item = &'a Platform>) -> Error {
    // An index lists its attestations under the platform `unknown`.
    let offered = offered.filter(|it| it.os != "unknown");
    let offered: Vec<_> = offered.map(|it| format!("{}/{}", it.os, it.architecture)).collect();
    let offered = printable(&offered.join(", "));
    let message =
        format!("the image is for {offered}, and this machine is linux/{}", ARCHITECTURES[0]);
    Error::new(ErrorCode::Unsupported, message).with_hint("use a build of it for this machine")
}

/// A reference to a blob or to a manifest.
#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    #[cfg(feature = "registry")]
    pub size: u64,
    pub platform: Option<Platform>,
    #[serde(default)]
    pub annotations: std::collections::HashMap<String, String>,
}

impl Descriptor {
    pub fn check(&self, contents: &[u8]) -> Result<()> {
        match Digest::of(contents) {
            found if found == self.digest => Ok(()),
            found => Err(damaged(format_args!(
                "what should have the digest {} has {found}",
                self.digest
            ))),
        }
    }
}

/// An image's manifest, or an index of several.
#[derive(Deserialize)]
pub struct Manifest {
    pub config: Option<Descriptor>,
    #[serde(default)]
    pub layers: Vec<Descriptor>,
    #[serde(default)]
    pub manifests: Vec<Descriptor>,
}

impl Manifest {
    /// Of an index: the entry for this machine.
    pub fn for_this_machine(&self) -> Result<&Descriptor> {
        // An entry with no platform may be a further index.
        let rank =
            |it: &Descriptor| it.platform.as_ref().map_or(Some((usize::MAX, true)), Platform::rank);
        let best = self.manifests.iter().filter(|it| rank(it).is_some()).min_by_key(|it| rank(it));
        best.ok_or_else(|| match &self.manifests[..] {
            [] => damaged("its manifest is neither of the OCI format nor of Docker's version 2"),
            all => wrong_platform(all.iter().filter_map(|it| it.platform.as_ref())),
        })
    }
}

/// An image's configuration.
#[derive(Deserialize)]
pub struct Config {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Settings {
    user: Option<String>,
    env: Option<Vec<String>>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    working_dir: Option<String>,
}

impl Config {
    /// The configuration of an image that is nothing but one root filesystem.
    pub fn of_one_layer(diff_id: &Digest) -> Vec<u8> {
        let config = serde_json::json!({
            "os": "linux",
            "architecture": ARCHITECTURES[0],
            "config": {},
            "rootfs": { "type": "layers", "diff_ids": [diff_id] },
            "history": [{ "created_by": "sandboxer images import" }],
        });
        config.to_string().into()
    }

    /// The configuration of the files after a step of a build.
    pub fn of_step(diff_ids: &[Digest]) -> Vec<u8> {
        let mut config = serde_json::json!({ "comment": STEP });
        config["rootfs"] = serde_json::json!({ "type": "layers", "diff_ids": diff_ids });
        config.to_string().into()
    }

    pub fn is_of_step(config: &[u8]) -> bool {
        config.starts_with(format!(r#"{{"comment":"{STEP}","rootfs":"#).as_bytes())
    }

    /// Fails unless the image can run here.
    pub fn check(&self) -> Result<()> {
        let platform = Platform {
            os: self.os.clone(),
            architecture: self.architecture.clone(),
            ..Platform::default()
        };
        if platform.rank().is_none() && !self.architecture.is_empty() {
            return Err(wrong_platform([&platform].into_iter()));
        }
        match self.diff_ids().len() {
            0 => Err(Error::new(ErrorCode::Unsupported, "the image has no layers")),
            1..=MAX_LAYERS => Ok(()),
            _ => Err(Error::new(
                ErrorCode::TooLarge,
                format!("the image has more than {MAX_LAYERS} layers"),
            )),
        }
    }

    /// The digest of each layer's plain tar, bottom first.
    pub fn diff_ids(&self) -> &[Digest] {
        self.rootfs.diff_ids.as_deref().unwrap_or_default()
    }

    pub fn user(&self) -> &str {
        let user = self.config.as_ref().and_then(|it| it.user.as_deref());
        user.filter(|user| !user.is_empty()).unwrap_or("root")
    }

    pub fn workdir(&self) -> Option<&str> {
        self.config.as_ref()?.working_dir.as_deref()
    }

    /// Each `ENV`. One with no value takes none from this host.
    pub fn env(&self) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.config.iter().flat_map(|it| it.env.iter().flatten());
        entries.filter_map(|entry| entry.split_once('='))
    }

    pub fn command(&self) -> Option<ImageCommand> {
        let Settings { entrypoint, cmd, .. } = self.config.as_ref()?;
        let [entrypoint, cmd] = [entrypoint, cmd].map(|words| words.as_deref().unwrap_or_default());
        ImageCommand::new(entrypoint, cmd, self.workdir())
    }
}
