//! A compose file's `profiles`. Each flavour treats them in its own way, so none gets to see an active one.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::backends::compose::plan::Settings;
use crate::compose::{entries, items};
use crate::model::printable;

/// Takes `profiles` off each service that is to run, and gives the names of the others. As in Compose, to name a
/// service activates its profiles.
pub fn activate(files: &mut [Value], settings: &Settings) -> Vec<String> {
    let mut profiles = BTreeMap::<String, BTreeSet<String>>::new();
    for (name, service) in services(files) {
        for profile in items(service.get_mut("profiles")).iter().filter_map(Value::as_str) {
            profiles.entry(name.clone()).or_default().insert(profile.into());
        }
    }
    let of_the_named = settings.service.as_ref().and_then(|name| profiles.get(name)).cloned();
    let active: BTreeSet<_> =
        settings.profiles.iter().cloned().chain(of_the_named.unwrap_or_default()).collect();
    profiles.retain(|_, its| its.is_disjoint(&active) && !active.contains("*"));
    for (_, service) in services(files).filter(|(name, _)| !profiles.contains_key(*name)) {
        service.as_object_mut().map(|fields| fields.remove("profiles"));
    }
    profiles.into_keys().collect()
}

/// Takes these services out of the resolved file, and gives the warning for that.
pub fn leave_out(document: &mut Value, names: &[String]) -> Option<String> {
    document.get_mut("services")?.as_object_mut()?.retain(|name, _| !names.contains(name));
    let list = printable(&names.join(", "));
    (!names.is_empty())
        .then(|| format!("not started, since compose-ssh.profiles has none of theirs: {list}"))
}

fn services(files: &mut [Value]) -> impl Iterator<Item = (&String, &mut Value)> {
    files.iter_mut().filter_map(|file| file.get_mut("services")).flat_map(entries)
}
