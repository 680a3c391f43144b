//! The image of each service, and what the compose file makes of its settings.

use std::path::{Path, PathBuf};

use futures_util::future::try_join_all;
use serde_json::Value;

use super::health::Health;
use super::spec::{BuildSpec, ServiceSpec, Spec};
use crate::Result;
use crate::broker::build_image;
use crate::build::Request;
use crate::image::{Digest, Intake};
use crate::lifecycle::Manager;
use crate::profile::{NetworkMode, Profile, Pull};
use crate::state::ImageCommand;

pub struct ServiceImage {
    pub digest: Digest,
    pub argv: Option<Vec<String>>,
    /// Where its command starts.
    pub workdir: PathBuf,
    pub runs_as_root: bool,
    pub health: Option<Health>,
    /// The credentials that were left out of its build's context.
    pub withheld: Vec<String>,
}

/// Builds and pulls them side by side. The store must be shared.
pub async fn obtain(
    manager: &Manager,
    spec: &Spec,
    profile: &Profile,
    intake: &Intake,
) -> Result<Vec<ServiceImage>> {
    let store = &manager.images();
    let obtain_one = async |service: &ServiceSpec| {
        // An image that is built gets no name in the store, where it could replace one that others use.
        let is_its_builder =
            |other: &&ServiceSpec| other.build.is_some() && other.image == service.image;
        let builder = spec.services.iter().find(is_its_builder);
        let (digest, withheld) = match service
            .build
            .as_ref()
            .or(builder.and_then(|it| it.build.as_ref()))
        {
            Some(build) => {
                let image =
                    build_image(manager, &request(build, profile), intake.listener.clone()).await?;
                (store.find(&image.digest)?.0, image.withheld)
            }
            None => {
                let name = service.image.as_deref().unwrap_or_default();
                (store.obtain_named(name, pull(service.pull, profile), intake).await?, Vec::new())
            }
        };
        let settings = store.full_config(&digest)?["config"].take();
        Result::<_>::Ok(ServiceImage::new(service, digest, &settings, withheld))
    };
    let all: Vec<_> = spec
        .services
        .iter()
        .map(|service| super::of_service(&service.name, obtain_one(service)))
        .collect();
    try_join_all(all).await
}

/// A profile that never pulls holds for the file too.
fn pull(asked: Option<Pull>, profile: &Profile) -> Pull {
    asked.filter(|_| profile.pull != Pull::Never).unwrap_or(profile.pull)
}

fn request(spec: &BuildSpec, profile: &Profile) -> Request {
    let mut request = Request::new(spec.build.clone(), profile.clone());
    request.profile.pull = pull(spec.pulls.then_some(Pull::Always), profile);
    // Whoever lists what the services may reach does not mean their builds to reach all.
    let listed = Some(profile.network.mode).filter(|mode| *mode == NetworkMode::Allowlist);
    if let Some(mode) =
        profile.group.build_network.or(listed).filter(|_| spec.build.network != NetworkMode::None)
    {
        request.build.network = mode;
    }
    Request { inline: spec.inline.clone(), no_cache: spec.no_cache, ..request }
}

impl ServiceImage {
    fn new(service: &ServiceSpec, digest: Digest, settings: &Value, withheld: Vec<String>) -> Self {
        let strings = |key: &str| {
            serde_json::from_value::<Vec<String>>(settings[key].clone()).unwrap_or_default()
        };
        // An `entrypoint` takes the image's `CMD` away.
        let own_command = if service.entrypoint.is_some() { Vec::new() } else { strings("Cmd") };
        let entrypoint = service.entrypoint.clone().unwrap_or_else(|| strings("Entrypoint"));
        let command =
            ImageCommand::new(&entrypoint, service.command.as_ref().unwrap_or(&own_command), None);
        let own_workdir = Path::new(settings["WorkingDir"].as_str().unwrap_or_default());
        let workdir = Path::new("/").join(service.working_dir.as_deref().unwrap_or(own_workdir));
        let user = service.user.as_deref().or(settings["User"].as_str()).unwrap_or_default();
        Self {
            digest,
            argv: command.map(|command| command.argv),
            workdir: workdir.components().collect(),
            runs_as_root: matches!(user.split(':').next(), Some("" | "root" | "0")),
            health: service.health.over(settings),
            withheld,
        }
    }
}
