//! What a compose file says of each service.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use sandboxer_guest::wire::Restart;
use serde_json::Value;

use super::fields::Fields;
use super::health::HealthSpec;
use super::mounts::{self, Mount, Sources};
use super::networks::{Network, Networking};
use crate::compose::mistake;
use crate::image::ARCHITECTURES;
use crate::profile::{Build, Limits, NetworkMode, Pull};
use crate::{Error, ErrorCode, Result};

/// Any two that share a network have a link of their own.
const MAX_SERVICES: usize = 64;
/// The period that `cpu_quota` is of, in microseconds.
const CPU_PERIOD: f64 = 100_000.0;

pub struct Spec {
    pub services: Vec<ServiceSpec>,
    pub networks: Vec<Network>,
    /// The keys that have no effect here.
    pub ignored: Vec<String>,
}

pub struct ServiceSpec {
    pub name: String,
    pub image: Option<String>,
    pub pull: Option<Pull>,
    pub build: Option<BuildSpec>,
    pub entrypoint: Option<Vec<String>>,
    pub command: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub working_dir: Option<PathBuf>,
    pub networking: Networking,
    pub mounts: Vec<Mount>,
    pub needs: Vec<(String, Condition)>,
    pub health: HealthSpec,
    pub limits: Limits,
    pub capabilities: Vec<String>,
    pub restart: Restart,
    pub has_stdin: bool,
    pub has_terminal: bool,
}

pub struct BuildSpec {
    pub build: Build,
    pub inline: Option<String>,
    pub no_cache: bool,
    pub pulls: bool,
}

/// What a service must be before another starts.
#[derive(Clone, Copy, PartialEq)]
pub enum Condition {
    Started,
    Healthy,
    Completed,
}

impl Spec {
    pub fn read(document: Value) -> Result<Self> {
        let mut top = Fields::of(String::new(), document)?;
        let networks = Network::read_all(&mut top)?;
        let sources = Sources::read(&mut top)?;
        let tables = top.tables("services")?;
        top.finish()?;
        if tables.is_empty() {
            return Err(mistake("the compose file has no service"));
        } else if tables.len() > MAX_SERVICES {
            return Err(Error::new(
                ErrorCode::TooLarge,
                format!("a group may have {MAX_SERVICES} services"),
            ));
        }
        let names: BTreeSet<_> = tables.iter().map(|(name, _)| name.clone()).collect();
        let mut spec = Self { services: Vec::new(), networks, ignored: Vec::new() };
        for (name, fields) in tables {
            let service = spec.service(name, fields, &names, &sources)?;
            spec.services.push(service);
        }
        spec.must_have_no_circle().map(|()| spec)
    }

    pub fn number_of(&self, name: &str) -> Option<usize> {
        self.services.iter().position(|service| service.name == name)
    }

    fn service(
        &mut self,
        name: String,
        mut fields: Fields,
        names: &BTreeSet<String>,
        sources: &Sources,
    ) -> Result<ServiceSpec> {
        // The guest is an init, and every port is open to a service's peers.
        fields.skip(&["attach", "expose", "init", "labels", "profiles"]);
        let hints =
            ["cpu_shares", "mem_reservation", "memswap_limit", "stop_grace_period", "stop_signal"];
        self.ignored.extend(fields.ignore(&hints));
        let platform = fields.text("platform")?;
        let is_ours = |it: &String| {
            it.trim_start_matches("linux/").split('/').next() == Some(ARCHITECTURES[0])
        };
        if let Some(other) = platform.filter(|it| !is_ours(it) && it != "linux") {
            return Err(fields.refuse("platform", &other));
        }
        let networking = Networking::read(&name, &mut fields, &self.networks)?;
        let mut needs = needs(&mut fields, names)?;
        needs.extend(
            networking.links.iter().map(|(service, _)| (service.clone(), Condition::Started)),
        );
        let service = ServiceSpec {
            image: fields.text("image")?,
            pull: pull(&mut fields)?,
            build: fields.has("build").then(|| build(fields.table("build")?)).transpose()?,
            entrypoint: fields.words("entrypoint", shlex::split)?,
            command: fields.words("command", shlex::split)?,
            env: fields.variables("environment")?,
            user: fields.text("user")?,
            working_dir: fields.text("working_dir")?.map(Into::into),
            mounts: mounts::read(&name, &mut fields, sources)?,
            health: HealthSpec::read(fields.table("healthcheck")?)?,
            limits: self.limits(&mut fields)?,
            capabilities: fields.texts("cap_add")?,
            restart: fields.read("restart", restart)?.unwrap_or_default(),
            has_stdin: fields.flag("stdin_open")?.unwrap_or_default(),
            has_terminal: fields.flag("tty")?.unwrap_or_default(),
            networking,
            needs,
            name,
        };
        if service.image.is_none() && service.build.is_none() {
            return Err(fields.wrong("image", "it is missing, and so is `build`"));
        }
        fields.finish().map(|()| service)
    }

    fn limits(&mut self, fields: &mut Fields) -> Result<Limits> {
        let mut deploy = fields.table("deploy")?;
        if let Some(count) = deploy.text("replicas")?.filter(|count| count != "1") {
            return Err(deploy.refuse("replicas", &count));
        }
        let mut resources = deploy.table("resources")?;
        let mut reserved = resources.table("reservations")?;
        self.ignored.extend(reserved.ignore(&["cpus", "memory"]));
        let mut most = resources.table("limits")?;

        let period = fields.parsed("cpu_period")?.unwrap_or(CPU_PERIOD);
        let quota = fields.parsed::<f64>("cpu_quota")?.map(|quota| quota / period);
        let cpus = most.parsed("cpus")?.or(fields.parsed("cpus")?).or(quota);
        let pids = most.parsed::<i64>("pids")?.or(fields.parsed("pids_limit")?);
        // To an engine, 0 and -1 mean no limit.
        let limits = Limits {
            memory: most.size("memory")?.or(fields.size("mem_limit")?).filter(|bytes| *bytes > 0),
            cpus: cpus.filter(|cpus| *cpus > 0.0),
            pids: pids.and_then(|pids| pids.try_into().ok()).filter(|pids| *pids > 0),
            shm: fields.size("shm_size")?,
            ..Limits::default()
        };
        [deploy, resources, reserved, most].iter().try_for_each(Fields::finish).map(|()| limits)
    }

    fn must_have_no_circle(&self) -> Result<()> {
        let mut waiting: Vec<_> = self.services.iter().collect();
        loop {
            let names: Vec<_> = waiting.iter().map(|service| &service.name).collect();
            waiting.retain(|service| service.needs.iter().any(|(name, _)| names.contains(&name)));
            match waiting.len() {
                0 => return Ok(()),
                count if count == names.len() => {
                    return Err(mistake(format!("`depends_on` goes in a circle among {names:?}")));
                }
                _ => {}
            }
        }
    }
}

fn needs(fields: &mut Fields, names: &BTreeSet<String>) -> Result<Vec<(String, Condition)>> {
    let mut needs = Vec::new();
    for (name, mut need) in fields.tables("depends_on")? {
        let condition = need.read("condition", |text| match text {
            "service_started" => Ok(Condition::Started),
            "service_healthy" => Ok(Condition::Healthy),
            "service_completed_successfully" => Ok(Condition::Completed),
            _ => Err("Compose has no such condition"),
        });
        let condition = condition?.unwrap_or(Condition::Started);
        let is_required = need.flag("required")?.unwrap_or(true);
        // It is about `docker compose restart`.
        need.skip(&["restart"]);
        need.finish()?;
        if names.contains(&name) {
            needs.push((name, condition));
        } else if is_required {
            return Err(fields.wrong("depends_on", format!("there is no service {name:?}")));
        }
    }
    Ok(needs)
}

fn pull(fields: &mut Fields) -> Result<Option<Pull>> {
    match fields.text("pull_policy")?.as_deref() {
        None | Some("build" | "missing" | "if_not_present") => Ok(None),
        Some("always") => Ok(Some(Pull::Always)),
        Some("never") => Ok(Some(Pull::Never)),
        Some(other) => {
            let cause =
                format!("{other:?} is none of always, never, missing, if_not_present and build");
            Err(fields.wrong("pull_policy", cause))
        }
    }
}

fn build(mut fields: Fields) -> Result<BuildSpec> {
    let mut build = Build::of(fields.required("context")?.into());
    build.dockerfile = fields.text("dockerfile")?.map(Into::into);
    build.target = fields.text("target")?;
    build.args = fields.variables("args")?;
    build.network = match fields.text("network")?.as_deref() {
        None | Some("default") => build.network,
        Some("none") => NetworkMode::None,
        Some(other) => return Err(fields.refuse("network", other)),
    };
    let spec = BuildSpec {
        build,
        inline: fields.text("dockerfile_inline")?,
        no_cache: fields.flag("no_cache")?.unwrap_or_default(),
        pulls: fields.flag("pull")?.unwrap_or_default(),
    };
    fields.finish().map(|()| spec)
}

fn restart(text: &str) -> Result<Restart, &'static str> {
    match text.split_once(':').unwrap_or((text, "")) {
        ("no" | "false", "") => Ok(Restart::Never),
        ("always" | "unless-stopped", "") => Ok(Restart::Always),
        ("on-failure", "" | "0") => Ok(Restart::OnFailure(u32::MAX)),
        ("on-failure", most) => {
            most.parse().map(Restart::OnFailure).map_err(|_| "expected a number")
        }
        _ => Err("expected no, always, unless-stopped or on-failure"),
    }
}
