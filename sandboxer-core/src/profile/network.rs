//! The table `[network]`.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use sandboxer_guest::plan::egress::{Destination, Rule};
use sandboxer_guest::plan::gateway::Upstream;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use super::{NetworkMode, Profile};
use crate::{Error, Result};

const MAX_RULES: usize = 4096;
const MAX_HOST_PORTS: usize = 64;

/// The `proxy` that stands for the one in the caller's environment.
const FROM_ENV: &str = "env";
/// In the order in which they count.
const PROXY_VARIABLES: [&str; 6] =
    ["https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"];
const PROXY_FORM: &str =
    "write \"http://USER:PASSWORD@HOST:PORT\", with %-escapes in the password, or \"env\"";

/// What the workload can reach.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Network {
    /// The mode once the sandbox is ready.
    pub mode: NetworkMode,
    /// The mode while `setup` runs, if it is another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setup_mode: Option<NetworkMode>,
    /// The names and addresses that `allowlist` lets through, and `internet` besides the public ones.
    pub allow: Vec<String>,
    /// Ports of the host's loopback that appear on the sandbox's.
    pub host_ports: Vec<u16>,
    /// The URL of the HTTP proxy that leads out of the host, or `env`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proxy: Option<String>,
    /// Files of the host with certificates that programs inside trust too.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ca_files: Vec<PathBuf>,
}

/// The entries that these are meant as. A URL with no path is its host, and `.name` is that name and those below it.
pub fn as_rules(typed: &[String]) -> Vec<String> {
    let rules = |text: &String| {
        let is_bare =
            |url: &Url| url.path().len() <= 1 && url.query().is_none() && url.username().is_empty();
        let url = Url::parse(text).ok().filter(|url| text.contains("://") && is_bare(url));
        match (
            url.as_ref().and_then(|url| Some((url.host_str()?, url.port()))),
            text.strip_prefix('.'),
        ) {
            (Some((host, Some(port))), _) => vec![format!("{host}:{port}")],
            (Some((host, None)), _) if text.to_ascii_lowercase().starts_with("http") => {
                vec![host.into()]
            }
            (None, Some(name)) => vec![name.into(), format!("*.{name}")],
            _ => vec![text.clone()],
        }
    };
    typed.iter().flat_map(rules).collect()
}

/// Fails unless `allow` is fit for `network.allow`. `mistake` makes the error from its cause.
pub fn check_allow(allow: &[String], mistake: impl Fn(String) -> Error) -> Result<()> {
    if allow.len() > MAX_RULES {
        return Err(mistake(format!("may have at most {MAX_RULES} entries")));
    }
    for text in allow {
        let Some(rule) = Rule::parse(text) else {
            let cause =
                format!("{text:?} is not a name, an address or a range, with an optional port");
            return Err(mistake(cause).with_hint(
                r#"write "pypi.org", "*.example.com", "example.com:22", "10.0.0.0/8:*" or "[fd00::1]:80""#,
            ));
        };
        if rule.is_for_localhost() {
            return Err(mistake(format!("{text:?} is the sandbox itself, and not the host"))
                .with_hint("list the port in network.host_ports"));
        }
    }
    Ok(())
}

impl Profile {
    /// Validates the table, and settles a mode that was left out. `written` is the table as it was given.
    pub(super) fn check_network(&mut self, written: &Value) -> Result<()> {
        self.network.allow = as_rules(&self.network.allow);
        let network = &self.network;
        check_allow(&network.allow, |cause| self.mistake("network.allow", cause))?;
        if network.host_ports.len() > MAX_HOST_PORTS {
            let cause = format!("may have at most {MAX_HOST_PORTS} ports");
            return Err(self.mistake("network.host_ports", cause));
        } else if network.host_ports.contains(&0) {
            return Err(self.mistake("network.host_ports", "holds port 0"));
        }
        if network.proxy.as_deref() != Some(FROM_ENV) {
            self.upstream()?;
        }
        let modes = [Some(network.mode), network.setup_mode];
        if network.proxy.is_some() && modes.contains(&Some(NetworkMode::Open)) {
            return Err(self
                .mistake("network.proxy", "has no effect in the mode \"open\"")
                .with_hint("use the mode \"internet\""));
        }
        let ca_files = network.ca_files.iter().map(|path| self.host_path("network.ca_files", path));
        self.network.ca_files = ca_files.collect::<Result<_>>()?;

        let Network { mode, setup_mode, allow, .. } = &self.network;
        let overrides = &self.origin.overrides["network"];
        let is_switched_off = !overrides["mode"].is_null() && overrides["allow"].is_null();
        match (mode, setup_mode) {
            _ if allow.is_empty() => {}
            (_, Some(NetworkMode::Allowlist)) => {}
            _ if written["mode"].is_null() => self.network.mode = NetworkMode::Allowlist,
            (_, Some(NetworkMode::Internet)) => {}
            (NetworkMode::None, _) if !is_switched_off => {
                return Err(self
                    .mistake("network.allow", "has no effect, since network.mode is \"none\"")
                    .with_hint("set network.mode to \"allowlist\", or leave one of the two out"));
            }
            _ => {}
        }
        Ok(())
    }

    /// The proxy that leads out of the host, if there is one.
    pub(crate) fn upstream(&self) -> Result<Option<Upstream>> {
        let mistake = |cause| self.mistake("network.proxy", cause).with_hint(PROXY_FORM);
        match self.network.proxy.as_deref() {
            None => Ok(None),
            Some(FROM_ENV) => from_variables(|name| std::env::var(name).ok()).map_err(mistake),
            Some(url) => parse_proxy(url).map(Some).map_err(mistake),
        }
    }
}

/// The error does not repeat the text, which may hold a password.
fn parse_proxy(text: &str) -> Result<Upstream, String> {
    let text = text.trim();
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url =
        Url::parse(&format!("{scheme}{text}")).map_err(|error| format!("is no URL: {error}"))?;
    if url.scheme() != "http" {
        return Err("must be an http:// proxy, which also carries HTTPS".into());
    }
    let is_bare = url.path() == "/" && url.query().is_none() && url.fragment().is_none();
    let host = url.host_str().filter(|_| is_bare);
    let address = host.and_then(|host| Destination::parse(host, url.port_or_known_default()));
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let login: Vec<u8> = percent_decode_str(&login).collect();
    Ok(Upstream {
        address: address.ok_or("must have a host and a port, and nothing after them")?,
        authorization: (login != b":").then(|| format!("Basic {}", BASE64_STANDARD.encode(login))),
        direct: Vec::new(),
    })
}

fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Option<Upstream>, String> {
    let first = |names: &[&'static str]| {
        names.iter().find_map(|name| Some((*name, get(name).filter(|it| !it.is_empty())?)))
    };
    let Some((name, url)) = first(&PROXY_VARIABLES) else { return Ok(None) };
    let mut upstream = parse_proxy(&url).map_err(|cause| format!("${name} {cause}"))?;
    let (_, exceptions) = first(&["no_proxy", "NO_PROXY"]).unwrap_or_default();
    for entry in exceptions.split([',', ' ']) {
        if entry == "*" {
            return Ok(None);
        }
        // As in curl, a name stands for those below it too, and IPv6 has no brackets.
        let entry = entry.trim_start_matches(['*', '.']);
        let spellings = [entry.into(), format!("*.{entry}"), format!("[{entry}]")];
        upstream.direct.extend(spellings.into_iter().filter(|it| Rule::parse(it).is_some()));
    }
    Ok(Some(upstream))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_read_as_curl_reads_it_and_its_password_is_never_repeated() {
        let proxy = parse_proxy("ann:p%40ss@Proxy.example:3128/").unwrap();
        assert_eq!(proxy.address.to_string(), "proxy.example:3128");
        assert_eq!(proxy.authorization.unwrap(), "Basic YW5uOnBAc3M=");
        for url in ["socks5://a:secret@b", "http://a:secret/x@b", "http://a:1#secret@b", ""] {
            assert!(!parse_proxy(url).err().unwrap().contains("secret"), "{url}");
        }
    }

    #[test]
    fn the_environment_gives_a_proxy_and_its_exceptions() {
        let with = |no_proxy: &str| {
            let get = |name: &str| match name {
                "HTTP_PROXY" => Some("[::1]:8080".into()),
                "https_proxy" => Some(String::new()),
                "no_proxy" => Some(no_proxy.into()),
                _ => None,
            };
            from_variables(get).unwrap().map(|proxy| proxy.direct.join(" "))
        };
        assert_eq!(with(".a.org, 10.0.0.0/8,::1").unwrap(), "a.org *.a.org 10.0.0.0/8 [::1]");
        assert_eq!(with("*"), None);
        assert!(from_variables(|_| None).unwrap().is_none());
    }
}
