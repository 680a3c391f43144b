//! The profile's `command`, which is started whenever the sandbox has been left with no process.

use sandboxer_guest::wire::{Exec, Item, Message, Request, Restart, Size, Spawn, Stream};

use super::Manager;
use crate::connection::{Channel, IDLE_TIMEOUT, within};
use crate::profile::MainCommand;
use crate::state::{ImageCommand, Record};
use crate::{AuditEntry, Error, ErrorCode, Result};

const TERMINAL: Size = Size { rows: 24, cols: 80 };

impl Manager {
    /// Starts it as a background process, if the profile has one. Gives the guest's answer.
    pub async fn start_command(&self, record: &Record, channel: &Channel) -> Result<Option<Item>> {
        let options = record.plan.service.as_ref().map(|service| &service.command);
        let (argv, cwd) = match (&record.profile.command, &record.image_command) {
            (None, _) => return Ok(None),
            (Some(MainCommand::Argv(argv)), _) => (argv, options.map(|it| &it.cwd)),
            (Some(MainCommand::Image), Some(ImageCommand { argv, cwd })) => (argv, Some(cwd)),
            (Some(MainCommand::Image), None) => {
                let message =
                    format!("the image has no ENTRYPOINT or CMD that {} can find", record.backend);
                return Err(Error::new(ErrorCode::Unsupported, message)
                    .with_hint("write out the program and its arguments in `command`"));
            }
        };
        let entry =
            AuditEntry { argv: argv.clone(), ..AuditEntry::new("command", Some(&record.identity)) };
        let pending = self.folder(&record.id)?.begin(entry)?;
        let started = async {
            let exec = Exec {
                argv: argv.iter().map(Into::into).collect(),
                cwd: cwd.map(Into::into),
                stdin: options.is_some_and(|it| it.has_stdin),
                ..Exec::default()
            };
            let spawn = Spawn {
                exec,
                pty: options.filter(|it| it.has_terminal).map(|_| TERMINAL),
                ring: record.ring_size(),
                attached: false,
                restart: options.map_or(Restart::Never, |it| it.restart),
            };
            match within(IDLE_TIMEOUT, channel.request(Request::Spawn(spawn))?.recv()).await? {
                answer @ Item::Message(Message::Process(_)) => Ok(Some(answer)),
                _ => Err(Error::from(Stream::out_of_turn())),
            }
        };
        pending
            .end(started.await)
            .map_err(|error| error.because("cannot start the profile's command"))
    }

    /// The same in a sandbox that has work, which a missing program must not put out of reach. Gives a
    /// warning if it fails.
    pub async fn restart_command(&self, record: &Record, channel: &Channel) -> Option<String> {
        let warning = self.start_command(record, channel).await.err()?.to_string();
        tracing::warn!(sandbox = %record.id, "{warning}");
        Some(warning)
    }
}
