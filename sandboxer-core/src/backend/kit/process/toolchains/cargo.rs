//! Of cargo's settings, only where crates come from. The names in its cache depend on that.

use toml::{Table, Value};
use url::Url;

const ADDRESSES: [&str; 2] = ["index", "registry"];
const REPLACEMENT: &str = "replace-with";

/// The sources and registries of `config`, but for those whose address may hold a login.
pub fn sources(config: &str) -> Option<String> {
    let mut config: Table = config.parse().ok()?;
    config.retain(|key, _| ["source", "registries"].contains(&key));
    let mut known = Vec::new();
    for (name, source) in entries(&mut config) {
        source.retain(|key, value| {
            key == REPLACEMENT || ADDRESSES.contains(&key) && is_public(value)
        });
        known.extend(
            ADDRESSES
                .iter()
                .any(|key| source.contains_key(*key))
                .then(|| Value::from(name.as_str())),
        );
    }
    for (_, source) in entries(&mut config) {
        source.retain(|key, value| key != REPLACEMENT || known.contains(value));
    }
    // Cargo refuses a source with no address.
    for all in config.iter_mut().filter_map(|(_, all)| all.as_table_mut()) {
        all.retain(|_, source| source.as_table().is_some_and(|source| !source.is_empty()));
    }
    toml::to_string(&config).ok()
}

fn entries(config: &mut Table) -> impl Iterator<Item = (&String, &mut Table)> {
    let all = config.iter_mut().filter_map(|(_, all)| all.as_table_mut()).flatten();
    all.filter_map(|(name, source)| Some((name, source.as_table_mut()?)))
}

fn is_public(address: &Value) -> bool {
    let Some(url) = address.as_str().and_then(|text| Url::parse(text).ok()) else { return false };
    // Some registries take their token as a part of the path.
    let is_token = |part: &str| {
        part.len() >= 12 && part.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
    };
    (url.username().is_empty() || url.scheme() == "ssh")
        && url.password().is_none()
        && url.query().is_none()
        && !url.path().split(['/', '-', '.']).any(is_token)
}

#[test]
fn only_addresses_with_no_login_are_kept() {
    let config = r#"
        build.rustc-wrapper = "x"
        source.crates-io.replace-with = "vendored"
        source.vendored.directory = "/v"
        registries.plain = {index = "ssh://git@a.example/index", token = "secret"}
        registries.login.index = "sparse+https://me:secret@a.example/"
        registries.path.index = "sparse+https://a.example/t0kenAbCdEf12/index/""#;
    let expected = "source = {}\nregistries.plain.index = 'ssh://git@a.example/index'";
    assert_eq!(sources(config).unwrap().parse::<Table>(), expected.parse());
}
