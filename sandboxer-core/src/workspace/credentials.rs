//! The well-known names of files and folders that hold credentials.

use std::path::Path;

/// The words that mark `.env.example` and its like as a template.
const TEMPLATES: [&str; 10] = [
    "default", "defaults", "dist", "example", "examples", "sample", "schema", "template", "tmpl",
    "tpl",
];

/// Whether the relative `path` is a credential or lies in a folder of them, by its name alone.
pub fn is_credential(path: &Path, is_folder: bool) -> bool {
    is_credential_in("", path, is_folder)
}

/// The same for a path that starts in a folder of the name `parent`.
pub fn is_credential_in<'a>(mut parent: &'a str, path: &'a Path, is_folder: bool) -> bool {
    let mut names = path.iter().map(|name| name.to_str().unwrap_or_default()).peekable();
    while let Some(name) = names.next() {
        // What a package manager has unpacked was published, and its tests may need it.
        if matches!(name, "node_modules" | "site-packages") {
            return false;
        }
        // `.env` is also a usual name for a virtualenv.
        let is_file = !is_folder && names.peek().is_none();
        if is_folder_of_secrets(parent, name) || is_file && is_file_of_secrets(parent, name) {
            return true;
        }
        parent = name;
    }
    false
}

#[rustfmt::skip]
fn is_folder_of_secrets(parent: &str, name: &str) -> bool {
    matches!(
        (parent, name),
        (_, ".ssh" | ".gnupg" | ".password-store" | ".secrets" | ".mozilla" | ".thunderbird")
            | (_, ".aws" | ".azure" | ".kube" | ".oci")
            | (".config", "gcloud" | "doctl" | "rclone" | "sops" | "op" | "sandboxer")
            | (".config", "gh" | "hub" | "glab-cli" | "github-copilot")
            | (".config", "google-chrome" | "chromium" | "BraveSoftware")
    )
}

#[rustfmt::skip]
fn is_file_of_secrets(parent: &str, name: &str) -> bool {
    let is_listed = matches!(
        (parent, name),
        (_, ".netrc" | "_netrc" | ".git-credentials" | ".gitcookies" | ".authinfo")
            | (_, ".npmrc" | ".pypirc" | ".dockercfg" | ".terraformrc" | ".sentryclirc")
            | (_, ".pgpass" | ".my.cnf" | ".mylogin.cnf" | ".s3cfg" | ".boto" | ".databrickscfg")
            | (_, ".vault-token" | ".vault_pass" | ".dev.vars" | ".claude.json" | "kubeconfig")
            | (_, "id_rsa" | "id_dsa" | "id_ecdsa" | "id_ecdsa_sk" | "id_ed25519" | "id_ed25519_sk")
            | (_, "credentials.json" | ".credentials.json" | "credentials.tfrc.json")
            | (_, "application_default_credentials.json" | "service-account.json")
            | (_, "terraform.tfstate" | "terraform.tfstate.backup")
            | (_, ".bash_history" | ".zsh_history" | ".python_history" | ".psql_history")
            | (_, ".mysql_history" | ".node_repl_history")
            | (".git" | "git" | ".gem" | ".cargo", "credentials" | ".credentials")
            | (".cargo", "credentials.toml")
            | (".docker", "config.json")
            | ("containers" | ".composer" | "composer" | ".codex", "auth.json")
            | ("pypoetry", "auth.toml")
            | ("pip" | ".pip", "pip.conf")
            | ("uv", "uv.toml")
            | ("credentials", "credentials.toml")
            | (".m2", "settings.xml" | "settings-security.xml")
            | (".gradle", "gradle.properties")
            | (".huggingface" | "huggingface", "token" | "stored_tokens")
            | (".kaggle", "kaggle.json")
            | (".streamlit", "secrets.toml")
            | ("config", "master.key")
    );
    is_listed || is_dotenv(name)
}

/// Such as `.env`, `.env.local`, `.envrc` and `production.env`.
fn is_dotenv(name: &str) -> bool {
    let rest = name.strip_prefix(".envrc").or_else(|| name.strip_prefix(".env"));
    let starts_so = rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '-', '_']));
    // Go's own settings, without which a toolchain in the repo downloads nothing.
    let ends_so = name.ends_with(".env") && name != "go.env";
    let marks_a_template = |word: &str| TEMPLATES.iter().any(|it| it.eq_ignore_ascii_case(word));
    (starts_so || ends_so) && !name.split(['.', '-', '_']).any(marks_a_template)
}

#[test]
fn credentials_are_told_from_templates_and_from_code() {
    let credentials = ".env a/.env.local .envrc prod.env .ssh/known_hosts .config/gh/hosts.yml \
        a/.docker/config.json deploy/id_ed25519 .git/credentials";
    for path in credentials.split(' ') {
        assert!(is_credential(path.as_ref(), false), "{path}");
    }
    let others = ".env.example .env.local.sample example.env .environment .env/bin/python env.py \
        .docker/Dockerfile config.json id_rsa.pub gh/main.go node_modules/psl/.env";
    for path in others.split(' ') {
        assert!(!is_credential(path.as_ref(), false), "{path}");
    }
    assert!(is_credential(".aws".as_ref(), true));
    assert!(!is_credential(".env".as_ref(), true));
}
