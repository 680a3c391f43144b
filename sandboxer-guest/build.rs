//! Builds this crate a second time, as the static program that `embedded.rs` includes.
//!
//! Cargo cannot yet make a library depend on a binary, so this script writes a manifest of its own
//! and runs cargo on it. That manifest names only crates that this crate depends on too. They are
//! therefore already downloaded, and the build works offline.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

const DEPENDENCIES: &str = r#"
bytes = "1.10"
etherparse = "0.21"
httparse = "1.10"
if-addrs = "0.16"
ipnet = "2.10"
lexopt = "0.3"
libc = "0.2.172"
memchr = "2.7"
pem = "4"
postcard = { version = "1.1", default-features = false, features = ["use-std"] }
resolv-conf = "0.7"
rustix = { version = "1.1", features = ["event", "fs", "mount", "net", "pipe", "process", "pty", "rand", "stdio", "system", "termios", "thread", "time"] }
serde = { version = "1", features = ["derive"] }
serde_json = "1"
simple-dns = "0.13"
socket2 = { version = "0.6", features = ["all"] }
strum = { version = "0.27", features = ["derive"] }
tar = { version = "0.4.47", default-features = false }
tokio = { version = "1.49", features = ["io-util", "macros", "net", "rt", "sync", "time"] }
"#;

const RUSTFLAGS: &[&str] = &["-Ctarget-feature=+crt-static", "--cfg=standalone"];

/// What the outer build exports for its own sake: clippy, coverage, sanitizers, other folders.
const NOT_INHERITED: &[&str] =
    &["RUSTC_WORKSPACE_WRAPPER", "RUSTFLAGS", "CARGO_TARGET_DIR", "CARGO_BUILD_TARGET_DIR"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rustc-check-cfg=cfg(standalone)");
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=SANDBOXER_GUEST_BUILD_DIR");
    println!("cargo::rerun-if-env-changed=SANDBOXER_GUEST_TARGET");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("sandboxer runs on Linux only".into());
    }

    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    // docs.rs only reads the source, and mounts the registry read-only.
    let program = if env::var_os("DOCS_RS").is_some() { Vec::new() } else { build(&out_dir)? };

    let mut digest = DefaultHasher::new();
    digest.write(&program);
    println!("cargo::rustc-env=SANDBOXER_GUEST_DIGEST={:016x}", digest.finish());
    Ok(fs::write(out_dir.join("guest"), program)?)
}

fn build(out_dir: &Path) -> Result<Vec<u8>, Box<dyn Error>> {
    let dir = env::var_os("SANDBOXER_GUEST_BUILD_DIR").map_or(out_dir.join("build"), PathBuf::from);
    fs::create_dir_all(&dir)?;
    let turn = fs::File::create(dir.join("turn"))?;
    turn.lock()?;
    write_if_changed(&dir.join("Cargo.toml"), &manifest()?)?;
    write_if_changed(&dir.join("main.rs"), "fn main() { sandboxer_guest::program::main() }\n")?;

    // Start from the outer lock file, so that the guest holds the versions that it pins.
    let lock = dir.join("Cargo.lock");
    if let Some(outer) = out_dir.ancestors().map(|dir| dir.join("Cargo.lock")).find(|f| f.is_file())
    {
        fs::write(&lock, fs::read(outer)?)?;
    }
    // The guest shares no library with the host, so a build for glibc may embed one for musl.
    let target = env::var("SANDBOXER_GUEST_TARGET").or_else(|_| env::var("TARGET"))?;
    let mut output = cargo(&dir, &target)?;
    // That file may be an unrelated project's, and pin versions that were never downloaded.
    if !output.status.success() && fs::remove_file(&lock).is_ok() {
        output = cargo(&dir, &target)?;
    }
    if !output.status.success() {
        eprintln!("{}", String::from_utf8_lossy(&output.stderr));
        eprintln!("The guest is linked statically. On Fedora and RHEL that needs `glibc-static`,");
        eprintln!("or a musl target of rustup's in SANDBOXER_GUEST_TARGET.");
        return Err("cannot build the guest".into());
    }
    Ok(fs::read(dir.join("target").join(target).join("guest/guest"))?)
}

fn manifest() -> Result<String, env::VarError> {
    let library = format!("{}/src/lib.rs", env::var("CARGO_MANIFEST_DIR")?);
    let library = library.replace('\\', r"\\").replace('"', "\\\"");
    Ok(format!(
        r#"
[workspace]

[package]
name = "sandboxer-guest-static"
edition = "2024"
rust-version = "{rust}"

[lib]
name = "sandboxer_guest"
path = "{library}"

[[bin]]
name = "guest"
path = "main.rs"

[profile.guest]
inherits = "release"
opt-level = "s"
lto = true
codegen-units = 1
strip = true

[dependencies]{DEPENDENCIES}"#,
        rust = env::var("CARGO_PKG_RUST_VERSION")?,
    ))
}

fn cargo(dir: &Path, target: &str) -> Result<Output, Box<dyn Error>> {
    let mut cargo = Command::new(env::var("CARGO")?);
    for name in NOT_INHERITED {
        cargo.env_remove(name);
    }
    cargo
        .args(["build", "--offline", "--profile=guest", "--target", target, "--manifest-path"])
        .arg(dir.join("Cargo.toml"))
        .arg("--target-dir")
        .arg(dir.join("target"))
        .current_dir(dir)
        // A shared build folder would be locked by the cargo that is waiting for this script.
        .env("CARGO_BUILD_BUILD_DIR", dir.join("target"))
        .env("CARGO_ENCODED_RUSTFLAGS", RUSTFLAGS.join("\x1f"));
    Ok(cargo.output()?)
}

fn write_if_changed(path: &Path, text: &str) -> std::io::Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        Ok(())
    } else {
        fs::write(path, text)
    }
}
