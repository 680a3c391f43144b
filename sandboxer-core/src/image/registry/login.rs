//! The logins that Docker and Podman have stored, in their files or with their helpers.

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};

use crate::model::printable;

/// The user name with which a registry takes an identity token for a password.
const TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";

pub struct Login {
    /// A user and a password.
    pub account: Option<(String, String)>,
    /// Where it is from, or why there is none: for the error of a refusal.
    pub origin: String,
}

/// This blocks, and may run a helper.
pub fn find(host: &str) -> Login {
    // Docker files the logins for its own registry under the first of these, and Podman under the second.
    let keys =
        if host == "docker.io" { vec!["https://index.docker.io/v1/", host] } else { vec![host] };
    let mut origin = "no login for it is stored".to_owned();
    for path in files() {
        for key in &keys {
            let Ok(file) = File::open(&path) else { break };
            let account =
                match docker_credential::get_credential_from_reader(BufReader::new(file), key) {
                    Ok(DockerCredential::UsernamePassword(user, password)) => (user, password),
                    Ok(DockerCredential::IdentityToken(token)) => (TOKEN_USER.into(), token),
                    Err(Failure::NoCredentialConfigured) => continue,
                    Err(Failure::HelperFailure { stdout, .. }) if stdout.contains("not found") => {
                        continue;
                    }
                    // A public image needs no login, so this is no failure yet.
                    Err(Failure::HelperFailure { helper, .. }) => {
                        origin =
                            format!("{}, which {path:?} names, has failed", printable(&helper));
                        continue;
                    }
                    Err(failure) => {
                        origin = format!("the logins in {path:?} cannot be used: {failure}");
                        continue;
                    }
                };
            return Login {
                account: Some(account),
                origin: format!("the login from {path:?} was used"),
            };
        }
    }
    Login { account: None, origin }
}

/// In the order in which Podman looks.
fn files() -> impl Iterator<Item = PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let or_home =
        |name, default| variable(name).or_else(|| Some(std::env::home_dir()?.join(default)));
    [
        variable("REGISTRY_AUTH_FILE"),
        variable("XDG_RUNTIME_DIR").map(|folder| folder.join("containers/auth.json")),
        or_home("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("containers/auth.json")),
        or_home("DOCKER_CONFIG", ".docker").map(|folder| folder.join("config.json")),
    ]
    .into_iter()
    .flatten()
}
