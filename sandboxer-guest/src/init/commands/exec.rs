//! One command, from its request to its result.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::environment::Environment;
use super::output::{Output, ToHost};
use super::pipe::{Reader, Writer};
use super::shell::Turn;
use super::slots::Slots;
use super::start::Command;
use super::tail::Tail;
use super::terminal::Terminal;
use crate::error::{Context, Fault};
use crate::init::accounts::Account;
use crate::init::accounts::members::Member;
use crate::init::limits::memory::Memory;
use crate::init::limits::monitor::Monitor;
use crate::init::limits::polled::Polled;
use crate::init::processes::marks::Marks;
use crate::init::processes::pause::Gate;
use crate::init::processes::process_tree::ProcessTree;
use crate::init::processes::reaper::Reaper;
use crate::init::workers::Workers;
use crate::wire::{Claim, Exec, Exit, Message, Reached, Size, Stream};

const FOR_TERMINALS: [(&str, &str); 1] = [("TERM", "xterm-256color")];

/// Git refuses to work in a repository that another account owns.
const FOR_MEMBERS: [(&str, &str); 3] = [
    ("GIT_CONFIG_COUNT", "1"),
    ("GIT_CONFIG_KEY_0", "safe.directory"),
    ("GIT_CONFIG_VALUE_0", "*"),
];

/// What all commands of a sandbox share.
pub struct Commands {
    workdir: PathBuf,
    is_bare: bool,
    env: Environment,
    proxy_env: RefCell<Vec<(OsString, OsString)>>,
    profile_env: Vec<(OsString, OsString)>,
    pub memory: Memory,
    pub monitor: Monitor,
    pub polled: Polled,
    max_processes: Option<u64>,
    slots: Slots,
    /// For sandboxer's own commands, which neither wait for the workload's nor hold them up.
    upkeep_slots: Slots,
    pub gate: Gate,
    pub marks: Marks,
    reaper: Rc<Reaper>,
    null: File,
    /// For the calls on pipes, where the workload may hold their locks.
    pub(super) pipe_threads: Option<Workers>,
}

/// A command that has started.
pub struct Running {
    pub process_tree: ProcessTree,
    pub watch: Watch,
    pub stdin: Option<Writer>,
    pub stdout: Output,
    pub stderr: Option<Output>,
    pub terminal: Option<Terminal>,
}

/// What it takes to tell when and why a command ends.
pub struct Watch {
    exit: oneshot::Receiver<Exit>,
    timeout: Option<Duration>,
    begun: Begun,
    /// For a command of a kept shell.
    pub(super) turn: Option<Turn>,
}

/// How things stood just before a command started.
pub(super) struct Begun {
    at: Instant,
    /// By the workload's clock, which leaves out pauses.
    by_clock: Duration,
    oom_kills: Option<u64>,
}

/// How a command ended.
#[derive(Clone, Copy, Debug)]
pub struct Ended {
    pub exit: Exit,
    pub duration: Duration,
    pub reached: Reached,
}

impl From<Ended> for Message {
    fn from(Ended { exit, duration, reached }: Ended) -> Self {
        Self::Exited { exit, duration, reached }
    }
}

/// Whom a command runs as, and who asked for it.
#[derive(Clone)]
pub struct Actor {
    pub account: Option<Arc<Account>>,
    pub member: Option<Rc<Member>>,
}

impl Commands {
    pub fn new(
        claim: &Claim,
        trust_env: Vec<(String, String)>,
        reaper: Rc<Reaper>,
        memory: Memory,
        max_processes: Option<u64>,
        may_splice: bool,
    ) -> io::Result<Self> {
        let trust_env = trust_env.into_iter().map(|(name, value)| (name.into(), value.into()));
        let env = Environment::inherited(claim.is_bare).with(trust_env);
        Ok(Self {
            workdir: claim.workdir.clone().into(),
            is_bare: claim.is_bare,
            proxy_env: RefCell::default(),
            profile_env: env.expand(&claim.env),
            env,
            memory: memory.configured_by(claim),
            monitor: Monitor::new(claim),
            polled: Polled::new(claim.polled),
            max_processes,
            slots: Slots::new(claim.slots, claim.wait_for_slot),
            upkeep_slots: Slots::new(1, true),
            gate: Gate::default(),
            marks: Marks::new()?,
            reaper,
            null: File::open("/dev/null")?,
            pipe_threads: may_splice.then(Workers::default),
        })
    }

    /// Replaces the variables that tell later commands of the proxy.
    pub fn set_proxy(&self, variables: Vec<(String, String)>) {
        self.proxy_env.replace(self.env.expand(&variables));
    }

    pub fn workdir(&self) -> &Path {
        &self.workdir
    }

    /// A request's path, which starts at the working directory, or with `~` at the account's home.
    pub fn locate(&self, path: &OsStr, account: Option<&Account>) -> PathBuf {
        let home = || account.map(|it| it.home.clone()).or_else(|| std::env::var_os("HOME"));
        match Path::new(path).strip_prefix("~").ok().and_then(|below| Some((home()?, below))) {
            Some((home, below)) => Path::new(&home).iter().chain(below).collect(),
            None => self.workdir.join(path),
        }
    }

    pub async fn run(&self, exec: Exec, actor: Actor, stream: &Arc<Stream>) -> Result<(), Fault> {
        self.run_in(&self.slots, async { self.start(exec, actor, None) }, stream).await
    }

    pub async fn run_upkeep(
        &self,
        exec: Exec,
        actor: Actor,
        stream: &Arc<Stream>,
    ) -> Result<(), Fault> {
        self.run_in(&self.upkeep_slots, async { self.start(exec, actor, None) }, stream).await
    }

    /// Takes one of `slots`, awaits `start`, and passes on the output until the command has ended.
    pub(super) async fn run_in(
        &self,
        slots: &Slots,
        start: impl Future<Output = Result<Running, Fault>>,
        stream: &Arc<Stream>,
    ) -> Result<(), Fault> {
        let Some((slot, pass)) = slots.take(&self.gate, stream).await? else {
            let reached = Reached::default();
            let ended = Ended { exit: Exit::Cancelled, duration: Duration::ZERO, reached };
            return stream.send(&ended.into()).await;
        };
        let Running { process_tree, watch, stdin, mut stdout, mut stderr, .. } = start.await?;
        drop(pass);

        // Neither a full window nor a full pipe can hold up the end: they are waited on apart.
        let tail = Tail::new(1 + usize::from(stderr.is_some()));
        let supervise = async {
            let ended = tokio::select! {
                biased;
                ended = self.supervise(&process_tree, watch, stream.unwanted()) => ended,
                // Stdin stays open past the kill, so that input which was cut short never looks complete.
                never = feed(stdin, stream) => never,
            };
            drop(slot);
            tokio::select! {
                biased;
                () = tail.settle(&process_tree, &self.gate.clock) => {}
                () = stream.unwanted() => {}
            }
            tail.end();
            ended
        };
        let (out, err, ended) = tokio::join!(
            // The pipes first: they have mostly closed by the exit, which then sets no timer.
            biased;
            async { stdout.forward(&tail, &ToHost { stream, is_stderr: false }).await },
            async {
                let Some(stderr) = &mut stderr else { return Ok(()) };
                stderr.forward(&tail, &ToHost { stream, is_stderr: true }).await
            },
            async {
                tokio::select! {
                    biased;
                    ended = supervise => ended,
                    never = self.gate.clock.report_pauses(stream) => never,
                }
            },
        );
        if let Some(stderr) = stderr {
            stderr.drain();
        }
        stdout.drain();
        out?;
        err?;
        stream.send(&ended.into()).await
    }

    /// Waits until a command has exited, or has been ended by its timeout or by `cancel`.
    pub async fn supervise(
        &self,
        process_tree: &ProcessTree,
        watch: Watch,
        cancel: impl Future<Output = ()>,
    ) -> Ended {
        let clock = &self.gate.clock;
        let exit = tokio::select! {
            biased;
            Ok(exit) = watch.exit => self.memory.explain(exit, watch.begun.at, watch.begun.oom_kills),
            () = cancel => Exit::Cancelled,
            () = clock.sleep(watch.timeout.unwrap_or(Duration::MAX)) => Exit::TimedOut,
        };
        let duration = clock.now().saturating_sub(watch.begun.by_clock);
        // Before its processes are ended, which frees what they took.
        let reached = match exit {
            Exit::Code(0) | Exit::Cancelled => Reached::default(),
            _ => self.monitor.reached_since(watch.begun.at),
        };
        if matches!(exit, Exit::Cancelled | Exit::TimedOut) {
            match &watch.turn {
                Some(turn) => turn.abort(process_tree, self).await,
                None => process_tree.terminate(&self.marks, clock).await,
            }
        }
        let exit = if self.monitor.has_ended(process_tree) { Exit::OutOfDisk } else { exit };
        Ended { exit, duration, reached }
    }

    /// Starts a command. With `pty`, all three of its streams are a new terminal.
    pub fn start(&self, exec: Exec, actor: Actor, pty: Option<Size>) -> Result<Running, Fault> {
        let Actor { account, member } = actor.clone();
        if let Some(member) = &member {
            member.must_be_granted()?;
        }
        // Before the command, which may leave no room for a thread.
        self.pipe_threads.as_ref().map(Workers::keep_one).transpose()?;
        let terminal = pty.map(Terminal::open).transpose().context(|| "cannot open a terminal")?;
        let (stdin, stdout, stderr, theirs) = match &terminal {
            Some(terminal) => on_terminal(terminal),
            None => on_pipes(&exec, &self.pipe_threads),
        }
        .context(|| "cannot make a pipe")?;
        let or_else = |index: usize, other| theirs[index].as_ref().map_or(other, AsFd::as_fd);
        let their_stdin = or_else(0, self.null.as_fd());
        let their_stdout = or_else(1, their_stdin);
        let stdio = [their_stdin, their_stdout, or_else(2, their_stdout)];

        let cwd = exec
            .cwd
            .map_or_else(|| self.workdir.clone(), |cwd| self.locate(&cwd, account.as_deref()));
        let variables = |pairs: &[(&str, &str)]| {
            pairs.iter().map(|(name, value)| (name.into(), value.into())).collect::<Vec<_>>()
        };
        let mut env = self.env.clone();
        if terminal.is_some() {
            env = env.with(variables(&FOR_TERMINALS));
        }
        if let Some(account) = &account {
            env = env.with(
                account.variables().into_iter().filter(|(name, _)| !self.is_bare || name == "HOME"),
            );
            if member.is_some() {
                env = env.with(variables(&FOR_MEMBERS));
            }
            theirs.iter().flatten().for_each(|end| account.chown(end));
        }
        let env = env.with(self.proxy_env.borrow().iter().cloned());
        let of_profile: Vec<_> = self
            .profile_env
            .iter()
            .map(|(name, value)| (name.clone(), env.at_home(value)))
            .collect();
        let env = env.with(of_profile).with(exec.env);
        let command =
            Command { argv: exec.argv, cwd, env, account, max_processes: self.max_processes };
        let mark = self.marks.next();
        let program = command.program(stdio, terminal.is_some(), mark)?;
        let begun = self.begin();
        let spawned = self.memory.expendable(program, |program| self.reaper.spawn(program));
        let (leader, exit) = spawned.map_err(|error| command.explain(error))?;
        let watch = self.watch(begun, exit, exec.timeout, mark, &actor);
        let process_tree = ProcessTree { leader, mark, spares_leader: false };
        Ok(Running { process_tree, watch, stdin, stdout, stderr, terminal })
    }

    pub(super) fn begin(&self) -> Begun {
        Begun {
            at: Instant::now(),
            by_clock: self.gate.clock.now(),
            oom_kills: self.memory.kills(),
        }
    }

    /// Takes note of a command that has started.
    pub(super) fn watch(
        &self,
        begun: Begun,
        exit: oneshot::Receiver<Exit>,
        timeout: Option<Duration>,
        mark: u64,
        actor: &Actor,
    ) -> Watch {
        if let Some(member) = &actor.member {
            member.marks.borrow_mut().insert(mark);
        }
        self.monitor.note_start();
        self.polled.note_start();
        Watch { exit, timeout, begun, turn: None }
    }
}

/// Our ends of stdin, stdout and stderr, and the command's. One of those that is missing is the same
/// as the one before it.
type Ends = (Option<Writer>, Output, Option<Output>, [Option<OwnedFd>; 3]);

fn on_pipes(exec: &Exec, threads: &Option<Workers>) -> io::Result<Ends> {
    let output = || Reader::open(threads.clone()).map(|(ours, theirs)| (Output::new(ours), theirs));
    let (stdin, their_stdin) =
        exec.stdin.then(|| Writer::open(threads.clone())).transpose()?.unzip();
    let (stdout, their_stdout) = output()?;
    let (stderr, their_stderr) = (!exec.merge_stderr).then(output).transpose()?.unzip();
    Ok((stdin, stdout, stderr, [their_stdin, Some(their_stdout), their_stderr]))
}

fn on_terminal(terminal: &Terminal) -> io::Result<Ends> {
    let (keyboard, screen) = terminal.ends()?;
    let theirs = [Some(terminal.slave.try_clone()?), None, None];
    Ok((Some(keyboard), Output::new(screen), None, theirs))
}

/// Passes on stdin, and never returns. A command that does not read it all is no error.
async fn feed<T>(stdin: Option<Writer>, stream: &Stream) -> T {
    if let Some(stdin) = stdin {
        loop {
            match stream.recv_data().await {
                Ok(Some(data)) if stdin.write_all(data.clone()).await.is_ok() => {}
                Ok(_) => break,
                Err(_) => std::future::pending().await,
            }
        }
    }
    std::future::pending().await
}
