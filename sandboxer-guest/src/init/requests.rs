//! The guest's state, and the answer to each request.

use std::cell::{Cell, OnceCell};
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use tokio::task::spawn_local;

use super::Options;
use super::accounts::members::{Member, not_granted};
use super::accounts::{Account, prepare};
use super::claimed::Claimed;
use super::confinement::probe;
use super::files::ownership::{self, SharedWorkspace};
use super::files::{calls, folders};
use super::limits::memory::Memory;
use super::processes::pause::{self, Paused};
use super::processes::process_tree;
use super::processes::reaper::Reaper;
use super::watchdog::Watchdog;
use super::workers::Workers;
use crate::error::{Fault, FaultKind};
use crate::role::connections::{self, Handler};
use crate::wire::{
    Claim, Ending, FileAction, FileCall, Item, Message, ProcessAction, Request, Stream, tunnel,
};

pub struct Guest {
    pub watchdog: Arc<Watchdog>,
    reaper: Rc<Reaper>,
    workers: Workers,
    /// Taken by the claim.
    memory: Cell<Memory>,
    neighbour: Option<(u32, u32)>,
    max_processes: Option<u64>,
    has_system: bool,
    claimed: OnceCell<Claimed>,
}

impl Guest {
    pub fn new(watchdog: Arc<Watchdog>, memory: Memory, options: &Options) -> io::Result<Self> {
        Ok(Self {
            reaper: Reaper::start(Arc::clone(&watchdog))?,
            watchdog,
            workers: Workers::default(),
            memory: Cell::new(memory),
            neighbour: options.neighbour,
            max_processes: options.max_processes,
            has_system: options.system,
            claimed: OnceCell::new(),
        })
    }

    pub fn is_claimed(&self) -> bool {
        self.claimed.get().is_some()
    }

    /// The callback that answers each request of a connection in a task of its own.
    pub fn handler(self: &Rc<Self>) -> impl Handler + use<> {
        let this = Rc::clone(self);
        move |request, stream| drop(spawn_local(Rc::clone(&this).answer(request, stream)))
    }

    async fn answer(self: Rc<Self>, request: Result<Request, Fault>, stream: Stream) {
        let stream = Arc::new(stream);
        let answered = async { self.route(request?, &stream).await };
        if let Err(fault) = answered.await {
            let _ = stream.send(&Message::Failed(fault)).await;
            // A worker may still hold the stream, so dropping it would not close it.
            stream.close();
        }
    }

    async fn route(self: &Rc<Self>, request: Request, stream: &Arc<Stream>) -> Result<(), Fault> {
        match (request, self.claimed.get()) {
            (Request::Stop, _) => self.watchdog.end(Ending::Stopped),
            (Request::Probe, _) => {
                stream.send(&Message::Probe(probe::take(self.neighbour, self.max_processes))).await
            }
            (Request::Shortcut, _) => connections::shortcut(stream, self.handler()).await,
            (Request::Claim(claim), None) => self.claim(claim, stream).await,
            (Request::Claim(_), Some(_)) => {
                Err(Fault::new(FaultKind::AlreadyExists, "the guest is already claimed"))
            }
            (_, None) => Err(Fault::new(FaultKind::Unclaimed, "the sandbox was restarted")),
            (Request::SetTtl(ttl), Some(_)) => {
                self.watchdog.expire_in(ttl)?;
                stream.send(&Message::Done).await
            }
            (Request::Detach, Some(_)) => {
                self.watchdog.detach();
                stream.send(&Message::Done).await
            }
            (Request::Grant(name, user), Some(claimed)) => {
                self.grant(name, user, claimed, stream).await
            }
            (Request::Revoke(name), Some(claimed)) => {
                claimed.members.revoke(&name, &claimed.commands.marks).await;
                stream.send(&Message::Done).await
            }
            (Request::Clear, Some(claimed)) => clear(claimed, stream).await,
            (Request::Terminate, Some(claimed)) => {
                claimed.background.cancel_restarts();
                process_tree::ask_workload_to_end(&claimed.commands.gate.clock).await;
                clear(claimed, stream).await
            }
            (Request::Replace(paths), Some(claimed)) => self.replace(paths, claimed, stream).await,
            (Request::Tidy, Some(claimed)) => self.tidy(claimed, stream).await,
            (Request::Listen(listen), Some(claimed)) => {
                claimed.commands.set_proxy(claimed.ports.listen(&listen)?);
                stream.send(&Message::Done).await
            }
            (Request::Accept, Some(claimed)) => claimed.ports.accept(stream).await,
            (Request::As(name, request), Some(claimed)) => {
                self.work(*request, Some(claimed.members.get(&name)?), claimed, stream).await
            }
            (request, Some(claimed)) => self.work(request, None, claimed, stream).await,
        }
    }

    /// Answers the requests that a member can make too.
    async fn work(
        &self,
        request: Request,
        member: Option<Rc<Member>>,
        claimed: &Claimed,
        stream: &Arc<Stream>,
    ) -> Result<(), Fault> {
        let Claimed { commands, background, shells, .. } = claimed;
        if matches!(
            request,
            Request::Exec(_)
                | Request::Upkeep(_)
                | Request::Spawn(_)
                | Request::Run(..)
                | Request::File(_)
        ) {
            claimed.changes.settled().await;
        }
        match request {
            Request::Exec(exec) => {
                let actor = claimed.actor(exec.user.as_deref(), member)?;
                commands.run(exec, actor, stream).await
            }
            Request::Upkeep(exec) => {
                let actor = claimed.actor(exec.user.as_deref(), member)?;
                commands.run_upkeep(exec, actor, stream).await
            }
            Request::Spawn(spawn) => {
                let actor = claimed.actor(spawn.exec.user.as_deref(), member)?;
                background.run(commands, spawn, actor, stream).await
            }
            Request::Shell(exec) => {
                let actor = claimed.actor(exec.user.as_deref(), member)?;
                shells.keep(commands, exec, actor, stream).await
            }
            Request::Run(id, exec) => {
                shells
                    .run(commands, id, exec, member.as_ref().map(|it| it.name.as_str()), stream)
                    .await
            }
            Request::Processes => background.list(stream).await,
            Request::Process(number, action) => {
                let job = background.get(number)?;
                let is_signal = matches!(action, ProcessAction::Signal(_));
                tokio::select! {
                    biased;
                    why = revocation(member), if !is_signal => Err(why),
                    answered = job.answer(action, commands, stream) => answered,
                    why = stream.closed(), if !is_signal => Err(why),
                }
            }
            Request::Connect(port) => {
                let socket = tunnel::to_loopback(port).await?;
                stream.send(&Message::Done).await?;
                tokio::select! {
                    joined = tunnel::join(stream, socket) => joined,
                    why = revocation(member) => Err(why),
                }
            }
            Request::Pause => tokio::select! {
                held = pause::hold(&commands.gate, stream) => held,
                why = revocation(member) => Err(why),
            },
            Request::Folders => {
                let found = folders::find(commands.workdir(), claimed.account(None)?.as_deref());
                stream.send(&Message::Folders(found)).await
            }
            Request::File(call) => tokio::select! {
                biased;
                why = revocation(member.clone()) => Err(why),
                answered = self.file_call(call, member, claimed, stream) => answered,
            },
            _ => Err(Fault::new(FaultKind::NotGranted, "only the owner may ask that")),
        }
    }

    async fn grant(
        &self,
        name: String,
        user: Option<String>,
        claimed: &Claimed,
        stream: &Stream,
    ) -> Result<(), Fault> {
        // The host has a lock too, but lets go of that if it is cancelled.
        let _turn = claimed.granting.lock().await;
        let mut account = claimed.members.known(&name).and_then(|member| member.account.clone());
        // An emulated account would be no wall between members.
        if let (None, Some(accounts), false) =
            (&account, &claimed.accounts, super::accounts::are_emulated())
        {
            let _pass = claimed.commands.gate.read().await;
            let shared = SharedWorkspace {
                group: accounts.share()?,
                workdir: claimed.commands.workdir().into(),
            };
            let others = [claimed.members.accounts(), vec![accounts.get(None)?]].concat();
            let root = accounts.get(Some("0"))?;
            let member = name.clone();
            let add = move || {
                shared.share(&shared.workdir);
                match user {
                    Some(user) => Account::find(&format!("{user}:{}", shared.group.as_raw())),
                    None => prepare::add_member(&member, shared.group, &others),
                }
            };
            account = Some(Arc::new(self.workers.run(move || root.act(add)).await?));
        }
        let user = account.as_ref().map(|account| account.name.clone());
        claimed.members.grant(name, account);
        stream.send(&Message::Account(user)).await
    }

    async fn file_call(
        &self,
        call: FileCall,
        member: Option<Rc<Member>>,
        claimed: &Claimed,
        stream: &Arc<Stream>,
    ) -> Result<(), Fault> {
        let _pass = if call.action.writes() {
            Some(claimed.commands.gate.pass(stream).await?)
        } else {
            None
        };
        let _change = call.action.writes().then(|| claimed.changes.begin(stream));
        let _whole = match call.action {
            FileAction::Ask(_) => Some(claimed.swapping.read().await),
            _ => {
                // A read that its caller has stopped taking must not hold up a rollback.
                drop(claimed.swapping.read().await);
                None
            }
        };
        let workload = match (&call.action, &claimed.accounts) {
            (FileAction::Restore, Some(accounts)) => Some(accounts.get(None)?),
            (FileAction::HandOver, Some(accounts)) => Some(accounts.refresh()?),
            (FileAction::TakeOver, Some(accounts)) => Some(accounts.get(Some("0"))?),
            _ => None,
        };
        let account = claimed.actor(call.user.as_deref(), member)?.account;
        let workdir = claimed.commands.workdir().to_owned();
        let path = claimed.commands.locate(&call.path, account.as_deref());
        let stream = Arc::clone(stream);
        let shared = claimed.shared();
        let has_accounts = claimed.accounts.is_some();
        let answer = move || {
            let is_on_workspace = has_accounts && path.components().eq(workdir.components());
            let FileCall { action, .. } = call;
            let keeps_root_in = is_on_workspace && rustix::process::geteuid().is_root();
            let pins = matches!(action, FileAction::Ask(_) | FileAction::Apply);
            if keeps_root_in && matches!(action, FileAction::Capture) {
                // The workload is paused, so the path goes on leading there.
                ownership::pin(&path, |_| Ok(()))?;
            }
            let answer = |path: &Path| {
                calls::answer(action, path, &workdir, workload.as_deref(), shared, &stream)
            };
            if keeps_root_in && pins { ownership::pin(&path, answer) } else { answer(&path) }
        };
        self.workers.run(move || acting_as(account, answer)).await
    }

    /// The workload is only paused until the new files are all there, so a failure ends nothing.
    async fn replace(
        &self,
        paths: Vec<OsString>,
        claimed: &Claimed,
        stream: &Arc<Stream>,
    ) -> Result<(), Fault> {
        let mut paused = Paused::new(&claimed.commands.gate, stream).await?;
        let _change = claimed.changes.begin(stream);
        let root = claimed.accounts.as_ref().map(|accounts| accounts.get(Some("0"))).transpose()?;
        let owner = claimed.account(None)?.map(|account| account.raw_ids());
        let stage = {
            let workdir = claimed.commands.workdir().to_owned();
            let (root, stream) = (root.clone(), Arc::clone(stream));
            move || acting_as(root, || folders::stage(&paths, &workdir, owner, &stream))
        };
        let replacements = self.workers.run(stage).await?;
        let _swapping = claimed.swapping.write().await;
        claimed.background.cancel_restarts();
        paused.kill().await;
        let shared = claimed.shared();
        let commit = move || {
            folders::commit(replacements)?;
            if let Some(shared) = shared {
                shared.share(&shared.workdir);
            }
            Ok(())
        };
        self.workers.run(move || acting_as(root, commit)).await?;
        stream.send(&Message::Done).await
    }

    async fn tidy(&self, claimed: &Claimed, stream: &Stream) -> Result<(), Fault> {
        let root = claimed.accounts.as_ref().map(|accounts| accounts.get(Some("0"))).transpose()?;
        let workdir = claimed.commands.workdir().to_owned();
        self.workers.run(move || acting_as(root, || folders::remove_unfinished(&workdir))).await?;
        stream.send(&Message::Done).await
    }

    async fn claim(self: &Rc<Self>, claim: Claim, stream: &Stream) -> Result<(), Fault> {
        self.watchdog.expire_in(claim.deadline)?;
        let reaper = Rc::clone(&self.reaper);
        let claimed =
            Claimed::new(&claim, reaper, self.memory.take(), self.max_processes, self.has_system)?;
        let _ = self.claimed.set(claimed);
        spawn_local(Rc::clone(self).monitor());
        // A cgroup's limit holds the guest too, and so does that on the user namespace of an image.
        if claim.limits.pids.is_some()
            && (claim.limits.pids != self.max_processes || self.has_system)
        {
            // The thread serves file calls when the workload leaves no room for one.
            self.workers.keep_one()?;
        }
        let ready = async {
            stream.send(&Message::Done).await?;
            let Item::Message(Message::Ready { ttl, detached }) = stream.recv().await? else {
                return Err(Stream::out_of_turn());
            };
            self.watchdog.expire_in(ttl)?;
            if detached {
                self.watchdog.detach();
            }
            stream.send(&Message::Done).await
        };
        ready.await.or_else(|_| self.watchdog.end(Ending::Abandoned))
    }

    async fn monitor(self: Rc<Self>) {
        if let Some(Claimed { commands, .. }) = self.claimed.get() {
            tokio::join!(
                commands.monitor.run(&commands.gate.clock, &commands.memory),
                commands.polled.run(&commands.gate, &commands.memory),
            );
        }
    }
}

/// Answers [`Request::Clear`].
async fn clear(claimed: &Claimed, stream: &Stream) -> Result<(), Fault> {
    let locks = async { (claimed.commands.gate.close().await, claimed.swapping.write().await) };
    let _locks = tokio::select! {
        biased;
        () = stream.unwanted() => return Err(Fault::cancelled()),
        locks = locks => locks,
    };
    claimed.background.cancel_restarts();
    process_tree::kill_workload().await;
    stream.send(&Message::Done).await?;
    Err(stream.closed().await)
}

fn acting_as<T>(
    account: Option<Arc<Account>>,
    work: impl FnOnce() -> Result<T, Fault>,
) -> Result<T, Fault> {
    match account {
        Some(account) => account.act(work),
        None => work(),
    }
}

/// Completes when the member, if there is one, is no longer a driver.
async fn revocation(member: Option<Rc<Member>>) -> Fault {
    let Some(member) = member else { return std::future::pending().await };
    member.revoked.wait().await;
    not_granted(&member.name)
}
