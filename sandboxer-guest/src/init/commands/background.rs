//! The table of background processes, and the life of each.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::rc::Rc;
use std::time::Duration;

use super::exec::{Actor, Commands, Ended, Running};
use super::job::Job;
use super::tail::Tail;
use crate::error::{Fault, FaultKind};
use crate::init::processes::pause::Pass;
use crate::init::processes::process_tree;
use crate::wire::{Exit, MAX_RING, Message, ProcessInfo, Spawn, Stream};

/// The oldest ended processes are forgotten once their number or their output passes these.
const MAX_ENDED: usize = 1024;
const MAX_ENDED_BYTES: usize = 64 << 20;
/// Where rings are large, they may hold this many rings' worth instead.
const MAX_ENDED_RINGS: usize = 16;

const MAX_SHOWN_ARGV: usize = 4096;

/// As in Docker, the pause before a restart doubles, until the process has once run for a while.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const STEADY: Duration = Duration::from_secs(10);

pub struct Background {
    jobs: RefCell<BTreeMap<u64, Rc<Job>>>,
    last_number: Cell<u64>,
    max_running: u32,
    /// How often the whole workload has been ended.
    generation: Cell<u64>,
}

impl Background {
    pub fn new(max_running: u32, last_number: u64) -> Self {
        let last_number = last_number.into();
        Self { jobs: RefCell::default(), last_number, max_running, generation: Cell::new(0) }
    }

    /// Keeps every process so far from being started again.
    pub fn cancel_restarts(&self) {
        self.generation.update(|generation| generation + 1);
    }

    pub fn get(&self, number: u64) -> Result<Rc<Job>, Fault> {
        let job = self.jobs.borrow().get(&number).cloned();
        job.ok_or_else(|| {
            Fault::new(FaultKind::ProcessNotFound, format!("there is no process proc-{number}"))
        })
    }

    pub async fn list(&self, stream: &Stream) -> Result<(), Fault> {
        let infos: Vec<_> = self.jobs.borrow().values().map(|job| job.info()).collect();
        for info in infos {
            stream.send(&Message::Process(info)).await?;
        }
        stream.send(&Message::Done).await
    }

    /// Starts a process, and returns when that has ended for good.
    pub async fn run(
        &self,
        commands: &Commands,
        spawn: Spawn,
        actor: Actor,
        stream: &Stream,
    ) -> Result<(), Fault> {
        let mut pass = commands.gate.pass(stream).await?;
        let generation = self.generation.get();
        let (mut restarts, mut pause) = (0, FIRST_PAUSE);
        loop {
            let (job, ended) = self.run_once(commands, &spawn, actor.clone(), pass, stream).await?;
            let is_wanted = || !job.is_dismissed.get() && self.generation.get() == generation;
            if !is_wanted() || !spawn.restart.follows(ended.exit != Exit::Code(0), restarts) {
                return Ok(());
            }
            // What it has left running may hold its port.
            process_tree::kill_marked(&commands.marks, |mark| mark == job.process_tree.mark, None)
                .await;
            if ended.duration > STEADY {
                pause = FIRST_PAUSE;
            }
            commands.gate.clock.sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
            restarts = restarts.saturating_add(1);
            pass = commands.gate.read().await;
            if !is_wanted() {
                return Ok(());
            }
        }
    }

    async fn run_once(
        &self,
        commands: &Commands,
        spawn: &Spawn,
        actor: Actor,
        pass: Pass<'_>,
        stream: &Stream,
    ) -> Result<(Rc<Job>, Ended), Fault> {
        let running = self.jobs.borrow().values().filter(|job| job.is_running()).count();
        if running >= self.max_running as usize {
            let message =
                format!("the sandbox already has {} background processes", self.max_running);
            return Err(Fault::new(FaultKind::Busy, message));
        }
        let Spawn { ref exec, pty, ring, attached, .. } = *spawn;
        let argv = shown(&exec.argv);
        let member = actor.member.as_ref().map(|it| it.name.clone());
        let Running { process_tree, watch, stdin, stdout, stderr, terminal } =
            commands.start(exec.clone(), actor, pty)?;
        drop(pass);

        let number = self.last_number.get() + 1;
        let pid = process_tree.leader.as_raw_pid() as u32;
        let ring = ring.clamp(1, MAX_RING as u32);
        let info = ProcessInfo { number, argv, pid, member, pty, ring, attached, running: true };
        let job = Rc::new(Job::new(info.clone(), process_tree, stdin, terminal));
        self.last_number.set(number);
        self.jobs.borrow_mut().insert(number, Rc::clone(&job));
        let _ = stream.send(&Message::Process(info)).await;

        let tail = Tail::new(if pty.is_some() { 0 } else { 1 + usize::from(stderr.is_some()) });
        let cancel = || async {
            if attached { stream.unwanted().await } else { std::future::pending().await }
        };
        let supervise = async {
            let ended = commands.supervise(&job.process_tree, watch, cancel()).await;
            let _ = job.exited.set(());
            tokio::select! {
                () = tail.settle(&job.process_tree, &commands.gate.clock) => {}
                () = cancel() => {}
            }
            tail.end();
            ended
        };
        let (ended, (), ()) =
            tokio::join!(supervise, job.pump(0, Some(stdout), &tail), job.pump(1, stderr, &tail));
        job.finish(ended).await;
        if attached {
            stream.unwanted().await;
            self.jobs.borrow_mut().remove(&number);
        }
        self.evict_oldest(number, MAX_ENDED_BYTES.max(MAX_ENDED_RINGS * ring as usize));
        Ok((job, ended))
    }

    fn evict_oldest(&self, newest: u64, max_bytes: usize) {
        let mut jobs = self.jobs.borrow_mut();
        let is_old =
            |number: &u64, job: &Job| *number != newest && !job.is_running() && !job.info.attached;
        let ended = jobs.iter().filter(|(number, job)| is_old(number, job));
        let mut count = 1 + ended.clone().count();
        let mut bytes: usize = ended.map(|(_, job)| job.held()).sum();
        jobs.retain(|number, job| {
            let goes = is_old(number, job) && (count > MAX_ENDED || bytes > max_bytes);
            if goes {
                count -= 1;
                bytes -= job.held();
            }
            !goes
        });
    }
}

fn shown(argv: &[OsString]) -> Vec<String> {
    let mut room = MAX_SHOWN_ARGV;
    let fitting = argv.iter().map_while(|arg| {
        let text: String = arg.to_string_lossy().chars().take(room.checked_sub(1)?).collect();
        room = room.saturating_sub(text.len() + 1);
        Some(text)
    });
    fitting.collect()
}
