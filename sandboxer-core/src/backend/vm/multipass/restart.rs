//! Rolling back to a clone.
//!
//! Multipass cannot rename an instance. So the old one is cloned aside, and the snapshot is cloned in
//! its place.

use async_trait::async_trait;

use super::{Client, Instance, Multipass, archive};
use crate::backend::remote::{self, Outpost};
use crate::backend::{Provisioned, Restart, Shelf, Site, Staged, Tie, launcher};
use crate::profile::NetworkMode;
use crate::state::remove_tree;
use crate::{Enforced, Result};

/// In the sandbox's folder, while the clone that was set aside is the one with the sandbox's files.
const MARKER: &str = "set-aside.json";

pub fn set_aside(site: &Site) -> String {
    format!("{}-previous", site.id())
}

impl Instance<'_> {
    /// Undoes a rollback that failed or was killed. No guest may be running.
    pub(super) async fn recover(&self) -> Result<()> {
        if self.site.read_note::<bool>(MARKER)?.is_some() {
            self.client.delete(self.name).await?;
            self.client.run(&["clone", &set_aside(self.site), "--name", self.name]).await?;
            Multipass.finish(self.site).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Restart for Multipass {
    async fn stage(&self, site: &Site, shelf: &Shelf) -> Result<Staged> {
        let name = archive::held(&Client::new(&site.estate())?, shelf).await?;
        Ok(Staged { name, image_user: None })
    }

    /// The keeper here stays, and with it the tie.
    async fn start(&self, site: &Site, staged: Option<&Staged>, _: &Tie) -> Result<Provisioned> {
        let _turn = remote::turn(site).await?;
        let instance = Instance::of(site, Some(Outpost::required(site)?)).await?;
        let Instance { steward, outpost, client, name, .. } = &instance;
        outpost.recall(steward).await?;
        instance.recover().await?;
        if let Some(staged) = staged {
            client.delete(&set_aside(site)).await?;
            instance.copy_to(&set_aside(site)).await?;
            site.write_note(MARKER, &true)?;
            client.delete(name).await?;
            instance.clone_from(&staged.name).await?;
        }
        let (login, plan) = instance.start().await?;
        outpost.post(steward, &plan).await?;
        let enforced = Enforced {
            isolation: "vm".into(),
            network: NetworkMode::Open,
            limits: site.profile().limits.clone(),
            ..Enforced::default()
        };
        Ok(Provisioned {
            transport: Some(launcher::connect(site.dir()).await?),
            image_user: Some(login),
            ..Provisioned::new(sandboxer_guest::remote::WORKDIR, enforced)
        })
    }

    async fn finish(&self, site: &Site) -> Result<()> {
        remove_tree(&site.dir().join(MARKER))?;
        Client::new(&site.estate())?.delete(&set_aside(site)).await
    }
}
