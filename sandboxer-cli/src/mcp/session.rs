//! The server's sandbox: finding or making it, keeping it running, and leaving it for the next time.

use std::collections::HashMap;

use sandboxer_core::{Broker, Error, ErrorCode, Identity, Process, Result, Sandbox, State, embed};
use tokio::sync::{Mutex, OnceCell};

use crate::commands::{Context, SandboxArgs, create, request};
use crate::terminal::output;
use crate::terminal::signals::Signals;

pub struct Session {
    pub broker: Broker,
    pub sandbox: Sandbox,
    name: String,
    /// If not, it was running before, and goes on afterwards.
    is_ours_to_stop: bool,
    /// Each handle has its place in the output.
    pub processes: Mutex<HashMap<String, Process>>,
    /// Clients call tools side by side. Commands take turns, and so do changes to files.
    pub command_turn: Mutex<()>,
    pub file_turn: Mutex<()>,
    shell: OnceCell<&'static str>,
}

impl Session {
    pub async fn open(cx: &Context, mut args: SandboxArgs, identity: Identity) -> Result<Self> {
        let name = args
            .name
            .get_or_insert_with(|| {
                format!(
                    "mcp-{}-{}",
                    sandboxer_core::Timestamp::now().as_second(),
                    std::process::id()
                )
            })
            .clone();
        let known = cx.broker.list().project(&identity.project).await?.into_iter().find(|status| {
            status.name.as_ref() == Some(&name)
                && !matches!(status.state, State::Destroyed | State::Failed)
        });
        let (sandbox, is_ours_to_stop) = match known {
            Some(status) => {
                // A model must not get more than its user has asked for this time.
                if let Some(key) = embed::difference(
                    &cx.broker,
                    &request(cx, args, identity.clone()),
                    &status.sandbox_id,
                )? {
                    let message = format!("there is a sandbox {name:?} with another {key}");
                    return Err(Error::new(ErrorCode::AlreadyExists, message)
                        .with_hint("give the options that it was created with, or another name"));
                }
                let sandbox = cx.broker.attach(&status.sandbox_id, identity)?;
                sandbox.resume().await?;
                output::note(format_args!(
                    "going on in {name}, with the settings that it was created with"
                ));
                (sandbox, status.state != State::Ready)
            }
            None => (create(cx, args, identity, false, &mut Signals::catch()?).await?.0, true),
        };
        Ok(Self {
            broker: cx.broker.clone(),
            sandbox,
            name,
            is_ours_to_stop,
            processes: Mutex::default(),
            command_turn: Mutex::default(),
            file_turn: Mutex::default(),
            shell: OnceCell::new(),
        })
    }

    /// A conversation may rest for longer than a sandbox lives. Gives what the model has to know of that.
    pub async fn wake(&self) -> Result<Option<&'static str>> {
        let status = self.sandbox.status().await?;
        // Another server of that name stops it as it ends.
        if !matches!(status.state, State::Expired | State::Stopped) {
            return Ok(None);
        }
        self.sandbox.resume().await?;
        self.processes.lock().await.clear();
        Ok(Some(
            "[The sandbox was started again. Its files are as they were, and its processes have ended.]\n",
        ))
    }

    /// Models write for bash, which a small image may lack.
    pub async fn shell(&self) -> Result<&'static str> {
        let find = async || match self.sandbox.stat("/bin/bash").await {
            Err(error) if error.code() == ErrorCode::FileNotFound => Ok("sh"),
            found => found.map(|_| "/bin/bash"),
        };
        self.shell.get_or_try_init(find).await.copied()
    }

    pub async fn close(&self) -> Result<()> {
        if self.is_ours_to_stop && self.sandbox.status().await?.state == State::Ready {
            self.sandbox.stop().await?;
        }
        let name = &self.name;
        output::note(format_args!(
            "the work is in {name}: `sandboxer diff {name}`, `sandboxer apply {name}`"
        ));
        Ok(())
    }
}
