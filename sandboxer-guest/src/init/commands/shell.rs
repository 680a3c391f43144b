//! Kept shells: one process that runs command after command, and keeps its folder and its variables.
//!
//! The shell's own stdin and stdout carry only our lines and its exit codes. Each command is a [`Script`] that it
//! sources, with pipes of its own, so nothing that a command prints, reads or redirects can confuse the two.
//!
//! The shell is interactive, since only such a one outlives a syntax error, and drops a command on `SIGINT`.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::oneshot;

use super::exec::{Actor, Commands, Running};
use super::output::Output;
use super::pipe::Writer;
use super::script::Script;
use super::slots::Slots;
use super::tail::Tail;
use crate::error::{Fault, FaultKind};
use crate::init::processes::marks::CARRIER;
use crate::init::processes::process_tree::ProcessTree;
use crate::wire::{Exec, Exit, Message, Stream};

/// Bash takes no notice of a `SIGINT` that its child has not died of, but runs a trap before its next command.
const PRELUDE: &str =
    "exec 2>/dev/null; set +m; unset HISTFILE; trap 'trap - INT; \\command kill -s INT $$' URG\n";

const START_LIMIT: Duration = Duration::from_secs(30);
/// A shell whose command was ended is asked this often, this many times, whether it is free.
const ASK_INTERVAL: Duration = Duration::from_millis(50);
const MAX_ASKS: usize = 40;
/// How much is kept of what a shell says. An answer is far shorter.
const MAX_SAID: usize = 1024;

pub struct Shells {
    /// By mark, which no shell of an earlier guest has had.
    open: RefCell<HashMap<u64, Rc<Shell>>>,
    max_open: u32,
}

struct Shell {
    pid: Pid,
    actor: Actor,
    turn: Slots,
    input: Writer,
    /// The end of its own output.
    said: RefCell<Vec<u8>>,
    questions: Cell<u64>,
    /// Waits for the answer to the last question.
    asker: Cell<Option<oneshot::Sender<Exit>>>,
    has_ended: Cell<bool>,
}

/// A command that a shell is running.
pub struct Turn {
    shell: Rc<Shell>,
    script: Script,
}

impl Shells {
    pub fn new(max_open: u32) -> Self {
        Self { open: RefCell::default(), max_open }
    }

    /// Answers [`Request::Shell`](crate::wire::Request::Shell).
    pub async fn keep(
        &self,
        commands: &Commands,
        exec: Exec,
        actor: Actor,
        stream: &Stream,
    ) -> Result<(), Fault> {
        let pass = commands.gate.pass(stream).await?;
        if self.open.borrow().len() >= self.max_open as usize {
            return Err(Fault::new(
                FaultKind::Busy,
                format!("the sandbox already has {} shells", self.max_open),
            ));
        }
        let exec = Exec {
            argv: interactive(exec.argv),
            stdin: true,
            merge_stderr: true,
            timeout: None,
            ..exec
        };
        let Running { process_tree, watch, stdin, stdout, .. } =
            commands.start(exec, actor.clone(), None)?;
        drop(pass);
        let shell = Rc::new(Shell {
            pid: process_tree.leader,
            actor,
            turn: Slots::new(1, true),
            input: stdin.ok_or_else(Stream::out_of_turn)?,
            said: RefCell::default(),
            questions: Cell::new(0),
            asker: Cell::default(),
            has_ended: Cell::new(false),
        });
        self.open.borrow_mut().insert(process_tree.mark, Rc::clone(&shell));
        commands.monitor.shells.borrow_mut().push(shell.pid);

        let serve = async {
            let answer = shell.ask(PRELUDE).await;
            tokio::select! {
                _ = answer => stream.send(&Message::Shell(process_tree.mark)).await?,
                () = commands.gate.clock.sleep(START_LIMIT) => return Err(shell.did_not_start()),
                () = stream.unwanted() => {}
            }
            stream.unwanted().await;
            Ok(())
        };
        let (exit, served) = tokio::select! {
            biased;
            never = shell.listen(stdout) => never,
            ended = commands.supervise(&process_tree, watch, std::future::pending()) => {
                (ended.exit, Err(shell.did_not_start()))
            }
            served = serve => {
                // An interactive shell ignores `SIGTERM`.
                process_tree.kill(&commands.marks).await;
                (Exit::Signal(Signal::KILL.as_raw() as u8), served)
            }
        };
        self.open.borrow_mut().remove(&process_tree.mark);
        commands.monitor.shells.borrow_mut().retain(|pid| *pid != shell.pid);
        shell.has_ended.set(true);
        shell.answer(exit);
        served?;
        stream.send(&Message::Done).await
    }

    /// Answers [`Request::Run`](crate::wire::Request::Run).
    pub async fn run(
        &self,
        commands: &Commands,
        id: u64,
        exec: Exec,
        member: Option<&str>,
        stream: &Arc<Stream>,
    ) -> Result<(), Fault> {
        let shell = self.open.borrow().get(&id).cloned();
        let is_theirs =
            |shell: &Rc<Shell>| shell.actor.member.as_ref().map(|it| it.name.as_str()) == member;
        let shell = shell.filter(is_theirs).ok_or_else(has_ended)?;
        commands.run_in(&shell.turn, shell.begin(commands, exec), stream).await
    }
}

impl Shell {
    async fn begin(self: &Rc<Self>, commands: &Commands, mut exec: Exec) -> Result<Running, Fault> {
        let text = exec.argv.pop().unwrap_or_default();
        let (script, stdout, stderr) = Script::write(
            text,
            exec.merge_stderr,
            self.actor.account.clone(),
            &commands.pipe_threads,
        )
        .await?;
        if self.has_ended.get() {
            return Err(has_ended());
        }
        // The shell takes a new mark, which tells this command's processes from those of earlier ones.
        let mark = commands.marks.next();
        let line = format!("{}; {}\n", CARRIER.command(mark), script.line());
        let begun = commands.begin();
        let exit = self.ask(&line).await;
        let mut watch = commands.watch(begun, exit, exec.timeout, mark, &self.actor);
        watch.turn = Some(Turn { shell: Rc::clone(self), script });
        let process_tree = ProcessTree { leader: self.pid, mark, spares_leader: true };
        Ok(Running { process_tree, watch, stdin: None, stdout, stderr, terminal: None })
    }

    /// Has it run `lines`, and then tell their exit code. That takes a line of its own, which it reads even
    /// if it has dropped those.
    async fn ask(&self, lines: &str) -> oneshot::Receiver<Exit> {
        let (asker, answer) = oneshot::channel();
        self.asker.set(Some(asker));
        self.questions.update(|count| count + 1);
        let question = format!("{lines}\\command echo @{}=$?\n", self.questions.get());
        // If this fails the shell is ending, which is an answer too.
        let _ = self.input.write_all(question.into()).await;
        answer
    }

    fn answer(&self, exit: Exit) {
        if let Some(asker) = self.asker.take() {
            let _ = asker.send(exit);
        }
    }

    /// Looks for answers among its prompts. It never returns.
    async fn listen<T>(&self, mut output: Output) -> T {
        let take = async |bytes: bytes::Bytes| {
            let mut said = self.said.borrow_mut();
            said.extend_from_slice(&bytes);
            let text = String::from_utf8_lossy(&said);
            let rest =
                text.rsplit_once(&format!("@{}=", self.questions.get())).map(|(_, rest)| rest);
            if let Some(code) = rest.and_then(|rest| rest.split_once('\n')?.0.parse().ok()) {
                self.answer(Exit::Code(code));
            }
            let excess = said.len().saturating_sub(MAX_SAID);
            said.drain(..excess);
            Ok(())
        };
        let _ = output.forward(&Tail::new(1), &take).await;
        std::future::pending().await
    }

    fn did_not_start(&self) -> Fault {
        let said = String::from_utf8_lossy(&self.said.borrow()).trim().to_owned();
        Fault::new(
            FaultKind::Invalid,
            format!("the program does not answer as a POSIX shell does; it said {said:?}"),
        )
    }

    fn signal(&self, signal: Signal) {
        if !self.has_ended.get() {
            let _ = kill_process(self.pid, signal);
        }
    }
}

impl Turn {
    /// Ends the command with all that it started, and waits until the shell is free. One that stays busy is killed.
    pub async fn abort(&self, process_tree: &ProcessTree, commands: &Commands) {
        let (Self { shell, script }, clock) = (self, &commands.gate.clock);
        // The shell may not have read its line yet.
        script.withdraw();
        shell.signal(Signal::URG);
        process_tree.terminate(&commands.marks, clock).await;
        for _ in 0..MAX_ASKS {
            let is_free = shell.has_ended.get()
                || tokio::select! {
                    answer = async { shell.ask("").await.await } => answer.is_ok(),
                    () = clock.sleep(ASK_INTERVAL) => false,
                };
            process_tree.kill(&commands.marks).await;
            if is_free {
                return;
            }
        }
        shell.signal(Signal::KILL);
    }
}

fn has_ended() -> Fault {
    Fault::new(FaultKind::ProcessNotFound, "the shell has ended")
}

fn interactive(mut argv: Vec<OsString>) -> Vec<OsString> {
    // Its files for terminals would bring aliases such as `rm -i`. Long options must come first.
    if argv.first().is_some_and(|program| Path::new(program).ends_with("bash")) {
        argv.splice(1..1, ["--norc".into(), "--noediting".into()]);
    }
    argv.push("-i".into());
    argv
}
