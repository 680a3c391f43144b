//! The `multipass` backend: an instance a sandbox, named by its id.

mod archive;
mod client;
mod restart;

use async_trait::async_trait;
use client::{Client, LONG};
use sandboxer_guest::launch::Keep;
use sandboxer_guest::remote::Ward;

use super::{check_limits, provisioned};
use crate::backend::remote::{self, Link, Outpost, SHORT, Steward};
use crate::backend::{
    Archive, Backend, Capability, Condition, Estate, Provisioned, Restart, Saved, Shelf, Site,
    Transport, launcher,
};
use crate::profile::{Limits, NetworkMode, Profile};
use crate::{Progress, Reachability, Result};

const NAME: &str = "multipass";
const DEFAULT_IMAGE: &str = "24.04";

pub(in crate::backend) struct Multipass;

struct Instance<'a> {
    site: &'a Site,
    name: &'a str,
    client: Client,
    steward: Steward,
    outpost: Outpost<()>,
}

impl<'a> Instance<'a> {
    /// `outpost` is `None` for a new one.
    async fn of(site: &'a Site, outpost: Option<Outpost<()>>) -> Result<Self> {
        let client = Client::new(&site.estate())?;
        let steward = Steward::connect(Link::here(&site.estate())?).await?;
        let outpost = match outpost {
            Some(outpost) => outpost,
            None => Outpost::found(site, &steward, ()).await?,
        };
        Ok(Self { site, name: site.id().as_str(), client, steward, outpost })
    }

    /// Has it stopped once no keeper is left.
    async fn ward(&self) -> Result<()> {
        // The workload can hold up a shutdown.
        let stop = r#"timeout 30 "$0" stop "$1" || "$0" stop --force "$1""#;
        let halt =
            [["sh", "-c", stop].map(Into::into).into(), self.client.argv(&[self.name])].concat();
        self.outpost
            .ward(&self.steward, &Ward { companion: Vec::new(), halt, patience: 2 * LONG + SHORT })
            .await
    }

    /// Gives the login's name, and what starts the guest.
    async fn enter(&self) -> Result<(String, Keep)> {
        let entrance = self.client.entrance(self.name);
        Ok((entrance.install(&self.steward, &self.outpost.dir).await?, entrance.plan()))
    }

    async fn start(&self) -> Result<(String, Keep)> {
        self.site.listener.tell(Progress::Engine { step: "starting the machine" });
        self.client.run(&["start", self.name]).await?;
        self.enter().await
    }

    async fn keep(&self, (login, plan): (String, Keep)) -> Result<Provisioned> {
        let asked = &self.site.profile().limits;
        let info = self.client.info(self.name).await?.unwrap_or_default();
        let found = Limits {
            memory: info["memory"]["total"].as_u64(),
            cpus: info["cpu_count"].as_str().and_then(|count| count.parse().ok()),
            disk: disk(&info, "total"),
            min_free_disk: Some(0),
            ..Limits::default()
        };
        asked.must_hold(&found)?;
        let kept = self.outpost.keep(self.site, &self.steward, &plan).await?;
        Ok(provisioned(kept, login, NetworkMode::Open, asked.clone()))
    }

    async fn copy_to(&self, name: &str) -> Result<()> {
        self.client.run(&["stop", self.name]).await?;
        self.client.run(&["clone", self.name, "--name", name]).await.map(drop)
    }

    /// Makes it as a copy of `source`, of the size that its profile gives.
    async fn clone_from(&self, source: &str) -> Result<()> {
        self.client.run(&["clone", source, "--name", self.name]).await?;
        for (key, value) in sizes(&self.site.profile().limits) {
            self.client.run(&["set", &format!("local.{}.{key}={value}", self.name)]).await?;
        }
        Ok(())
    }
}

fn disk(info: &serde_json::Value, field: &str) -> Option<u64> {
    info["disks"].as_object()?.values().next()?[field].as_str()?.parse().ok()
}

/// The machine's size, by the names that `launch` and `set` share.
fn sizes(limits: &Limits) -> impl Iterator<Item = (&str, u64)> {
    let sizes = [
        ("cpus", limits.cpus.map(|cpus| cpus as u64)),
        ("memory", limits.memory),
        ("disk", limits.disk),
    ];
    sizes.into_iter().filter_map(|(key, value)| Some((key, value?)))
}

#[async_trait]
impl Backend for Multipass {
    fn name(&self) -> &str {
        NAME
    }

    fn capabilities(&self) -> &[Capability] {
        use Capability::*;
        &[Isolation, OwnerExec, Images, Accounts, Limits, Gateway, Reopen, ColdSnapshots]
    }

    async fn preflight(&self, profile: &Profile) -> Result<()> {
        check_limits(NAME, &profile.limits)?;
        Client::program().map(drop)
    }

    async fn provision(&self, site: &Site) -> Result<Provisioned> {
        self.examine(&site.estate(), site.profile()).await?;
        let (instance, profile) = (Instance::of(site, None).await?, site.profile());
        instance.ward().await?;
        site.listener.tell(Progress::Engine { step: "launching the machine" });
        let options = sizes(&profile.limits).chain([("timeout", LONG.as_secs())]);
        let options: Vec<_> = options.map(|(key, value)| format!("--{key}={value}")).collect();
        let launch =
            ["launch", profile.image.as_deref().unwrap_or(DEFAULT_IMAGE), "--name", instance.name];
        instance
            .client
            .run(&launch.into_iter().chain(options.iter().map(String::as_str)).collect::<Vec<_>>())
            .await?;
        instance.keep(instance.enter().await?).await
    }

    fn archive(&self) -> Option<&dyn Archive> {
        Some(self)
    }

    async fn snapshot(&self, site: &Site, shelf: &Shelf) -> Result<Saved> {
        let instance = Instance::of(site, Some(Outpost::required(site)?)).await?;
        let Instance { steward, outpost, client, name, .. } = &instance;
        let size = client.info(name).await?.and_then(|info| disk(&info, "used")).unwrap_or(0);
        let saved = Saved { size, ..Saved::default() };
        if matches!(launcher::inspect(site), Condition::Ended { .. }) {
            outpost.disband(site, steward).await?;
            return instance.copy_to(&archive::instance(shelf)).await.map(|()| saved);
        }
        let _turn = remote::turn(site).await?;
        outpost.recall(steward).await?;
        let copied = instance.copy_to(&archive::instance(shelf)).await;
        match instance.start().await {
            Ok((_, plan)) => outpost.post(steward, &plan).await.and(copied).map(|()| saved),
            Err(error) => outpost.disband(site, steward).await.and(Err(error)),
        }
    }

    async fn restore(&self, site: &Site, shelf: &Shelf) -> Result<Provisioned> {
        let instance = Instance::of(site, None).await?;
        let source = archive::held(&instance.client, shelf).await?;
        instance.ward().await?;
        instance.clone_from(&source).await?;
        instance.keep(instance.start().await?).await
    }

    fn restart(&self) -> Result<&dyn Restart> {
        Ok(self)
    }

    fn reachability(&self, site: &Site) -> Reachability {
        let (engine, name) = (Some(NAME.into()), Some(site.id().to_string()));
        Reachability { engine, name, ..Reachability::default() }
    }

    async fn destroy(&self, site: &Site) -> Result<()> {
        let Some(outpost) = Outpost::of(site)? else { return Ok(()) };
        let _turn = remote::turn(site).await?;
        let Instance { client, name, outpost, steward, .. } =
            Instance::of(site, Some(outpost)).await?;
        // In this order, the ward has no machine to shut down with care.
        launcher::stop(site, false).await?;
        client.delete(name).await?;
        client.delete(&restart::set_aside(site)).await?;
        outpost.disband(site, &steward).await?;
        outpost.remove(site, &steward).await
    }

    async fn connect(&self, site: &Site) -> Result<Transport> {
        launcher::connect(site.dir()).await
    }

    async fn inspect(&self, site: &Site) -> Condition {
        launcher::inspect(site)
    }

    async fn reopen(&self, site: &Site) -> Result<Transport> {
        let turn = remote::turn(site).await?;
        let instance = Instance::of(site, Some(Outpost::required(site)?)).await?;
        instance.outpost.disband(site, &instance.steward).await?;
        instance.recover().await?;
        instance.ward().await?;
        let (_, plan) = instance.start().await?;
        Ok(instance.outpost.visit(site, &instance.steward, &plan).await?.holding(turn))
    }

    async fn examine(&self, estate: &Estate, _: &Profile) -> Result<()> {
        Client::new(estate)?.run(&["list", "--format=json"]).await.map(drop)
    }
}
