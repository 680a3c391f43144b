//! Has programs trust the certificates of `network.ca_files`, besides those of their own system.
//!
//! No file of the system is changed, so its package manager works on, and no snapshot or image passes the
//! trust on. The files lie in `/dev/shm`, and variables name them.

use std::fs;
use std::io;

use crate::wire::{SYSTEM_BUNDLES, Trust};

const FOLDER: &str = "/dev/shm/.sandboxer-ca";

/// The variables that name a bundle in PEM.
const FOR_BUNDLE: [&str; 10] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "npm_config_cafile",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// Writes the files, and gives the variables.
pub fn install(trust: &Trust) -> io::Result<Vec<(String, String)>> {
    let system = SYSTEM_BUNDLES.iter().find_map(|path| read_bundle(path));
    let bundle = [system.as_deref().unwrap_or(&trust.fallback), "\n", &trust.added].concat();
    let [pem, jks, apt] =
        ["bundle.pem", "bundle.jks", "apt.conf"].map(|it| format!("{FOLDER}/{it}"));
    // The workload of an earlier guest may have left anything there.
    let _ = fs::remove_dir_all(FOLDER).or_else(|_| fs::remove_file(FOLDER));
    fs::create_dir(FOLDER)?;
    fs::write(&jks, java_key_store(&bundle))?;
    fs::write(&pem, bundle)?;
    fs::write(&apt, format!("Acquire::https::CaInfo \"{pem}\";\n"))?;

    let mut variables = Vec::from(FOR_BUNDLE.map(|name| (name.into(), pem.clone())));
    variables.push(("APT_CONFIG".into(), apt));
    let inherited = std::env::var("JAVA_TOOL_OPTIONS").unwrap_or_default();
    let java = format!("-Djavax.net.ssl.trustStore={jks} {inherited}");
    variables.push(("JAVA_TOOL_OPTIONS".into(), java.trim_end().into()));
    Ok(variables)
}

/// A workload may have put a pipe or a huge file in its place, which must not keep its work out of reach.
fn read_bundle(path: &str) -> Option<String> {
    fs::metadata(path).ok().filter(|it| it.is_file() && (1..4 << 20).contains(&it.len()))?;
    fs::read_to_string(path).ok()
}

/// The certificates in the JKS format, since a JVM reads no PEM.
fn java_key_store(bundle: &str) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();

    let mut certificates = pem::parse_many(bundle).unwrap_or_default();
    certificates.retain(|block| block.tag() == "CERTIFICATE");
    let mut store = [MAGIC, VERSION, certificates.len() as u32].map(u32::to_be_bytes).concat();
    for (alias, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&alias.to_string()));
        // When it was added.
        store.extend(0u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.contents().len() as u32).to_be_bytes());
        store.extend(certificate.contents());
    }
    // The place of a digest, which Java checks only if it is given a password.
    store.extend([0; 20]);
    store
}
