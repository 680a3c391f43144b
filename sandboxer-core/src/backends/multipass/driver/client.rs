//! The `multipass` command.

use std::ffi::OsString;
use std::time::Duration;

use serde_json::Value;

use crate::host::{Tool, find_program};
use crate::state::StateDir;
use crate::{Error, ErrorCode, Result};

/// The time limit for a launch, which may download an image, and for what copies a disk.
pub const LONG: Duration = Duration::from_secs(1800);

pub struct Client(Tool);

impl Client {
    pub fn program() -> Result<std::path::PathBuf> {
        find_program("multipass").ok_or_else(|| {
            let message = "Multipass is not installed: there is no `multipass` on PATH";
            Error::new(ErrorCode::BackendUnavailable, message)
                .with_hint("run `sudo snap install multipass`")
        })
    }

    pub fn new(state: &StateDir) -> Result<Self> {
        Tool::with_our_environment(state, Self::program()?).map(Self)
    }

    pub fn argv(&self, args: &[&str]) -> Vec<OsString> {
        self.0.argv(args)
    }

    pub async fn run(&self, args: &[&str]) -> Result<String> {
        let ran = self.0.subprocess(args).limit(LONG + Duration::from_secs(60)).run().await;
        ran.map_err(|error| match error.message() {
            said if said.contains("multipass socket") => error
                .reword(ErrorCode::BackendUnavailable, |said| {
                    format!("Multipass cannot be reached: {said}")
                })
                .with_hint("start its daemon, and use an account that may open its socket"),
            _ => error.because(&format!("`multipass {}` failed", args[0])),
        })
    }

    /// What it says of an instance, if there is one.
    pub async fn info(&self, name: &str) -> Result<Option<Value>> {
        match self.run(&["info", "--format=json", name]).await {
            Err(error) if error.message().contains("does not exist") => Ok(None),
            json => Ok(Some(
                serde_json::from_str::<Value>(&json?).unwrap_or_default()["info"][name].clone(),
            )),
        }
    }

    /// Deletes an instance for good. Finding none is a success.
    pub async fn delete(&self, name: &str) -> Result<()> {
        // Later releases always purge, and want `--force` where there is no terminal to ask on.
        let help = self.run(&["help", "delete"]).await?;
        let flags = ["--purge", "--force"].into_iter().filter(|flag| help.contains(flag));
        match self.run(&["delete", name].into_iter().chain(flags).collect::<Vec<_>>()).await {
            Err(error) if error.message().contains("does not exist") => Ok(()),
            deleted => deleted.map(drop),
        }
    }
}
