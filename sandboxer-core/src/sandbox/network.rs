//! Changing the network of a sandbox that runs.

use std::sync::Arc;

use sandboxer_guest::plan::egress::Rule;

use super::Sandbox;
use crate::backend::Capability;
use crate::model::unsupported;
use crate::options::NetworkOptions;
use crate::profile::{Network, NetworkMode, as_rules, check_allow};
use crate::state::{Presence, Record};
use crate::task::Cancel;
use crate::{AuditEntry, Error, ErrorCode, Result, Status};

/// A change of network, from [`Sandbox::set_network`]. Await it.
#[must_use = "nothing happens until it is awaited"]
pub struct SetNetwork<'a> {
    sandbox: &'a Sandbox,
    pub(crate) options: NetworkOptions,
    edits: Edits,
}

/// Changes to single entries of `network.allow`.
#[derive(Default)]
struct Edits {
    added: Vec<String>,
    denied: Vec<String>,
}

impl Sandbox {
    /// Moves the sandbox among the modes `none`, `allowlist` and `internet`, and ends the connections that
    /// are no longer allowed. The change holds through a resume, and forks inherit it.
    ///
    /// With no options, it only replaces a gateway that has died.
    pub fn set_network(&self) -> SetNetwork<'_> {
        SetNetwork { sandbox: self, options: NetworkOptions::default(), edits: Edits::default() }
    }

    async fn move_network(
        &self,
        options: NetworkOptions,
        edits: Edits,
        cancel: Cancel,
    ) -> Result<Status> {
        let (folder, manager) = (&self.0.folder, &self.0.manager);
        let lock = cancel.or(folder.lock()).await?;
        let mut before = Arc::unwrap_or_clone(cancel.or(self.admit()).await?);
        self.must_be_owner("change the network")?;
        let capabilities = manager.backend_for(&before)?.capabilities();
        if ![Capability::Gateway, Capability::NoNetwork].iter().all(|it| capabilities.contains(it))
        {
            return Err(unsupported(&before.backend, "change a sandbox's network"));
        }
        let mut record = before.clone();
        if before.enforced.network != NetworkMode::Open {
            change(&mut record.profile.network, options, edits)?;
            record.enforced.network = record.profile.network.mode;
        } else if options.mode.is_some() || options.allow.is_some() || !edits.is_empty() {
            return Err(open_is_fixed());
        }
        // A guest of another release is refused here, before its gateway is spoken to.
        self.channel(&record).await?;

        // A gateway that dies after this stays in the record, so that the change fails and the status says why.
        record.gateway.take_if(|it| it.process.presence() == Presence::Exited);
        let started = match record.shares_loopback {
            true => None,
            false => manager.start_gateway(&record, record.enforced.network).await?,
        };
        if let Some(started) = &started {
            record.gateway = Some(started.record.clone());
            before.gateway = record.gateway.clone();
        }
        // If this process is killed on the way, the record must not say less than the gateway allows.
        folder.with_reserve(|| folder.write(&lock, &widest(&before, &record)))?;

        let applied = async {
            manager.apply_network(&mut record).await?;
            folder.with_reserve(|| folder.write(&lock, &record))
        };
        if let Err(error) = applied.await {
            if manager.apply_network(&mut before).await.is_ok() {
                let _ = folder.write(&lock, &before);
            }
            return self.explained(Err(error)).await;
        }
        Ok(record.status())
    }
}

impl SetNetwork<'_> {
    /// The new mode. The default is the present one; or `allowlist`, if that is `none` and entries are given.
    pub fn mode(mut self, mode: NetworkMode) -> Self {
        self.options.mode = Some(mode);
        self
    }

    /// Replaces `network.allow`.
    pub fn allow(mut self, entries: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.options.allow = Some(entries.into_iter().map(Into::into).collect());
        self
    }

    /// Adds one entry to `network.allow`.
    pub fn also_allow(mut self, entry: impl Into<String>) -> Self {
        self.edits.added.push(entry.into());
        self
    }

    /// Removes one entry from `network.allow`. It is refused if what that names would still be allowed.
    pub fn deny(mut self, entry: impl Into<String>) -> Self {
        self.edits.denied.push(entry.into());
        self
    }

    async fn send(self) -> Result<Status> {
        let Self { sandbox, options, edits } = self;
        let given = [options.allow.as_deref().unwrap_or_default(), &edits.added].concat();
        let entry = AuditEntry {
            network: options.mode,
            allow: (options.allow.is_some() || !given.is_empty()).then_some(given),
            deny: edits.denied.clone(),
            ..sandbox.entry("set_network")
        };
        let work = |sandbox: Sandbox, cancel| async move {
            sandbox.move_network(options, edits, cancel).await
        };
        sandbox.change(entry, work).await
    }
}

crate::task::awaitable!(SetNetwork => Status);

impl Edits {
    fn is_empty(&self) -> bool {
        self.added.is_empty() && self.denied.is_empty()
    }
}

/// A record whose network reaches all that either of these does.
fn widest(before: &Record, after: &Record) -> Record {
    let [old, new] = [before, after].map(|record| &record.profile.network);
    let mut widest = if new.mode == NetworkMode::None || old.mode == NetworkMode::Internet {
        before.clone()
    } else {
        after.clone()
    };
    if old.mode.is_filtered() && new.mode.is_filtered() {
        let added = new.allow.iter().filter(|entry| !old.allow.contains(entry));
        widest.profile.network.allow = old.allow.iter().chain(added).cloned().collect();
    }
    widest
}

fn change(network: &mut Network, options: NetworkOptions, edits: Edits) -> Result<()> {
    let gives_entries =
        options.allow.as_ref().is_some_and(|allow| !allow.is_empty()) || !edits.added.is_empty();
    // A list that has no effect, such as one for `setup`, must not come to life beside a new entry.
    if network.mode == NetworkMode::None && gives_entries {
        network.allow.clear();
    }
    network.mode = match (options.mode, network.mode) {
        (Some(NetworkMode::Open), _) => return Err(open_is_fixed()),
        (Some(NetworkMode::None), _) if gives_entries => {
            return Err(Error::invalid("what is allowed has no effect in the mode \"none\""));
        }
        (None, NetworkMode::None) if gives_entries => NetworkMode::Allowlist,
        (asked, present) => asked.unwrap_or(present),
    };
    if let Some(allow) = options.allow {
        network.allow = as_rules(&allow);
    }
    let mistake = |cause| Error::invalid(format!("network.allow: {cause}"));
    let (added, denied) = (as_rules(&edits.added), as_rules(&edits.denied));
    check_allow(&[&added[..], &denied].concat(), mistake)?;
    for entry in added {
        network.allow.retain(|listed| Rule::parse(listed) != Rule::parse(&entry));
        network.allow.push(entry);
    }
    check_allow(&network.allow, mistake)?;
    denied.iter().try_for_each(|entry| deny(network, entry))
}

fn deny(network: &mut Network, entry: &str) -> Result<()> {
    let Some(denied) = Rule::parse(entry) else { return Ok(()) };
    let count = network.allow.len();
    network.allow.retain(|listed| Rule::parse(listed).as_ref() != Some(&denied));
    let overlaps = |listed: &&String| Rule::parse(listed).is_some_and(|it| it.overlaps(&denied));
    if network.mode == NetworkMode::Internet && !denied.is_for_private_addresses() {
        let message =
            format!("{entry:?} cannot be denied: \"internet\" reaches every public address");
        Err(Error::invalid(message).with_hint("change the mode to \"allowlist\""))
    } else if let Some(wider) = network.allow.iter().find(overlaps) {
        let message = format!("{entry:?} would still be allowed by {wider:?}");
        Err(Error::invalid(message).with_hint("deny that entry first"))
    } else if network.allow.len() == count {
        Err(Error::invalid(format!("{entry:?} is not in network.allow"))
            .with_hint("the status has the entries, as enforced.allow"))
    } else {
        Ok(())
    }
}

fn open_is_fixed() -> Error {
    Error::new(
        ErrorCode::Unsupported,
        "a sandbox that runs cannot enter or leave the mode \"open\"",
    )
    .with_hint("create it with \"internet\", which can be changed")
}
