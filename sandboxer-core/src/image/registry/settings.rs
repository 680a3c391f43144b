//! `registries.toml`: the mirrors of each registry, and which are plain HTTP.

use std::collections::HashMap;
use std::net::IpAddr;
use std::{fs, io};

use sandboxer_guest::error::Context;
use serde::Deserialize;

use crate::image::name::is_registry;
use crate::model::{printable, xdg_dir};
use crate::{Error, ErrorCode, Result};

/// The table of one registry.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Registry {
    mirrors: Vec<String>,
    plain_http: bool,
}

/// A registry or a mirror.
pub struct Place {
    /// With any port.
    pub host: String,
    /// What stands before each repository's name there.
    pub prefix: String,
    /// Whether it is asked in plain HTTP if it has no HTTPS.
    pub may_be_plain: bool,
    pub is_mirror: bool,
}

impl Place {
    pub fn is_loopback(&self) -> bool {
        let name = self
            .host
            .rsplit_once(':')
            .filter(|(_, port)| !port.ends_with(']'))
            .map_or(&*self.host, |it| it.0);
        name == "localhost"
            || name.trim_matches(['[', ']']).parse().is_ok_and(|it: IpAddr| it.is_loopback())
    }
}

/// Where to look for the images of `registry`, in order.
pub fn places(registry: &str) -> Result<Vec<Place>> {
    let path = xdg_dir("XDG_CONFIG_HOME", ".config").unwrap_or_default().join("registries.toml");
    let text = match fs::read_to_string(&path) {
        _ if path.is_relative() => String::new(),
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        text => text.context(|| format!("cannot read {path:?}"))?,
    };
    parse(&text, registry).map_err(|cause| {
        Error::new(ErrorCode::InvalidProfile, format!("{path:?} is wrong: {}", printable(&cause)))
            .with_hint(r#"give each registry a table, such as ["docker.io"], with `mirrors` or `plain_http`"#)
    })
}

fn parse(text: &str, registry: &str) -> Result<Vec<Place>, String> {
    let tables: HashMap<String, Registry> = toml::from_str(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        format!("line {}: {}", text[..start].matches('\n').count() + 1, error.message())
    })?;
    let place = |host: &str, prefix: &str, is_plain: bool, is_mirror| {
        let may_be_plain = is_plain || tables.get(host).is_some_and(|table| table.plain_http);
        let place = Place { host: host.into(), prefix: prefix.into(), may_be_plain, is_mirror };
        Place { may_be_plain: may_be_plain || place.is_loopback(), ..place }
    };
    let mut places = Vec::new();
    for mirror in tables.get(registry).into_iter().flat_map(|table| &table.mirrors) {
        let (scheme, rest) = mirror.split_once("://").unwrap_or(("https", mirror));
        let rest = format!("{}/", rest.trim_end_matches('/'));
        match rest.split_once('/') {
            Some((host, prefix)) if is_registry(host) && ["http", "https"].contains(&scheme) => {
                places.push(place(host, prefix, scheme == "http", true));
            }
            // It is not quoted, since it may hold a password.
            _ => {
                return Err(format!(
                    "a mirror of {registry} is not of the form [http://]HOST[:PORT][/PATH]"
                ));
            }
        }
    }
    places.push(place(registry, "", false, false));
    Ok(places)
}

#[test]
fn only_loopback_and_what_the_file_names_may_be_plain_http() {
    let text = "\u{feff}[\"a.test\"]\r\nmirrors = ['m.test', 'http://n.test:1/x/y/', 'o.test', '[::1]:5', '127.1.test']\n\
        [\"o.test\"]\nplain_http = true";
    let places = parse(text, "a.test").unwrap();
    let found: Vec<_> = places.iter().map(|it| (&*it.host, &*it.prefix, it.may_be_plain)).collect();
    let expected = [
        ("m.test", "", false),
        ("n.test:1", "x/y/", true),
        ("o.test", "", true),
        ("[::1]:5", "", true),
        ("127.1.test", "", false),
        ("a.test", "", false),
    ];
    assert_eq!(found, expected);
    assert!(parse("[a.test]\nmirrors = []", "a.test").err().unwrap().starts_with("line 1"));
}
