//! `install`, the only part of sandboxer that ever changes the system.

use std::io::{self, BufRead, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use clap::ValueEnum;
use sandboxer_core::{Error, ErrorCode, Result};
use serde_json::json;

use super::Context;
use crate::terminal::table;

#[derive(Clone, Copy, ValueEnum)]
pub enum Installable {
    Podman,
    Docker,
    Bwrap,
}

/// Each package manager, with the arguments that install without asking again.
const MANAGERS: [(&str, &[&str]); 3] = [
    ("apt-get", &["install", "--yes"]),
    ("dnf", &["install", "--assumeyes"]),
    ("pacman", &["--sync", "--needed", "--noconfirm"]),
];

struct Needs {
    backend: &'static str,
    programs: &'static [&'static str],
    /// For each of `MANAGERS`.
    packages: [&'static [&'static str]; 3],
}

fn needs(backend: Installable) -> Needs {
    match backend {
        Installable::Podman => Needs {
            backend: "podman",
            programs: &["podman", "newuidmap"],
            packages: [&["podman", "uidmap"], &["podman", "shadow-utils"], &["podman"]],
        },
        Installable::Docker => Needs {
            backend: "docker",
            programs: &["docker", "dockerd"],
            packages: [&["docker.io"], &["moby-engine"], &["docker"]],
        },
        Installable::Bwrap => {
            Needs { backend: "bwrap", programs: &["bwrap"], packages: [&["bubblewrap"]; 3] }
        }
    }
}

pub async fn run(cx: &Context, backend: Installable, yes: bool) -> Result<()> {
    let needs = needs(backend);
    let name = needs.backend;
    let check =
        async || cx.broker.doctor().backend(name).await?.remove(0).error.map_or(Ok(()), Err);
    let command = match check().await {
        Ok(()) => None,
        // The programs are installed, so the fix is the error's hint and not a package.
        Err(error) if needs.programs.iter().all(|name| find(name).is_some()) => return Err(error),
        Err(_) => Some(command(&needs)?),
    };
    if let Some(argv) = &command {
        let line = table::command_line(argv);
        writeln!(io::stderr(), "sandboxer: to install {name}: {line}")?;
        if !yes && !consents()? {
            return Err(Error::new(ErrorCode::Cancelled, format!("{name} was not installed"))
                .with_hint(format!("pass --yes, or run it yourself: {line}")));
        }
        // Stdout is for our own result.
        let program = find(&argv[0]).ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        let status = Command::new(program).args(&argv[1..]).stdout(io::stderr()).status()?;
        if !status.success() {
            return Err(Error::new(ErrorCode::BackendFailed, format!("`{line}` failed: {status}"))
                .with_hint(
                    "if it could not find a package, update the system's package lists first",
                ));
        }
        check().await?;
    }
    let done = if command.is_some() { "is installed, and works" } else { "already works" };
    let report = json!({ "backend": name, "installed": command.is_some(), "command": command });
    cx.output.show(&report, || format!("{name} {done}\n"))
}

fn command(needs: &Needs) -> Result<Vec<String>> {
    let mut known = MANAGERS.iter().zip(needs.packages);
    let ((manager, options), packages) =
        known.find(|((name, _), _)| find(name).is_some()).ok_or_else(|| {
            Error::new(ErrorCode::Unsupported, "this system has none of apt, dnf and pacman")
                .with_hint(format!(
                    "install your system's equivalent of: {}",
                    needs.packages[0].join(" ")
                ))
        })?;
    let is_root = std::fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0);
    let sudo: &[&str] = if is_root { &[] } else { &["sudo"] };
    if sudo.iter().any(|name| find(name).is_none()) {
        let line = [&[*manager], *options, packages].concat().join(" ");
        return Err(Error::new(
            ErrorCode::PermissionDenied,
            "installing takes root, and there is no `sudo` on PATH",
        )
        .with_hint(format!("as root: {line}")));
    }
    Ok([sudo, &[manager], options, packages].concat().into_iter().map(Into::into).collect())
}

/// A daemon may be in `sbin`, which an ordinary user's `PATH` lacks. A relative entry could name a
/// repo that is not trusted.
fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let places = |dir: PathBuf| [dir.join(program), dir.with_file_name("sbin").join(program)];
    std::env::split_paths(&path).flat_map(places).find(|path| path.is_absolute() && path.is_file())
}

/// Asks for consent, which only a person at a terminal can give.
fn consents() -> io::Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(false);
    }
    write!(io::stderr(), "Run it? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().lock().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
