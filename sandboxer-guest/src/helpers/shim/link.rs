//! The shim's connection to its guest. One that leads to another machine is made again when it drops.

use std::cell::RefCell;
use std::ffi::OsString;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, SetOnce};

use super::attach::Attachment;
use crate::error::Fault;
use crate::plan::launch::ShimPlan;
use crate::plan::remote::GONE;
use crate::wire::{Client, Request};

/// A connection to another machine can fail in silence, so the guest is probed this often.
const HEARTBEAT: Duration = Duration::from_secs(20);
const MAX_SILENCE: Duration = Duration::from_secs(40);

pub struct Link {
    plan: ShimPlan,
    env: Vec<(String, OsString)>,
    guest: RefCell<Rc<Client>>,
    /// Locked while the connection is made again.
    attachment: Mutex<Attachment>,
    reconnected: Notify,
    gone: SetOnce<()>,
}

impl Link {
    pub async fn open(plan: &ShimPlan, env: &[(String, OsString)]) -> Result<Self, Fault> {
        let (attachment, guest) = Attachment::start(plan, env).await?;
        Ok(Self {
            plan: plan.clone(),
            env: env.into(),
            guest: RefCell::new(Rc::new(guest)),
            attachment: Mutex::new(attachment),
            reconnected: Notify::new(),
            gone: SetOnce::new(),
        })
    }

    /// The connection, unless it has dropped and can be made again.
    pub fn current(&self) -> Option<Rc<Client>> {
        let guest = self.guest.borrow();
        (!self.plan.reconnects || !guest.is_closed()).then(|| Rc::clone(&guest))
    }

    pub async fn reconnect(&self) -> Result<Rc<Client>, Fault> {
        let mut attachment = self.attachment.lock().await;
        if let Some(guest) = self.current() {
            return Ok(guest);
        }
        let (new, guest) = Attachment::start(&self.plan, &self.env).await.inspect_err(|fault| {
            if fault.message.contains(GONE) {
                let _ = self.gone.set(());
            }
        })?;
        std::mem::replace(&mut *attachment, new).kill();
        let guest = Rc::new(guest);
        self.guest.replace(Rc::clone(&guest));
        self.reconnected.notify_one();
        Ok(guest)
    }

    /// Completes when the guest is known to have ended.
    /// Meanwhile `note` is told whenever the connection is lost or made again.
    pub async fn ended(&self, note: impl Fn(bool)) {
        loop {
            let guest = Rc::clone(&self.guest.borrow());
            note(guest.is_closed() && self.plan.reconnects);
            tokio::select! {
                () = guest.closed() => {}
                () = falls_silent(&guest), if self.plan.reconnects => self.attachment.lock().await.kill(),
            }
            if !self.plan.reconnects || self.attachment.lock().await.has_succeeded().await {
                return;
            }
            note(true);
            tokio::select! {
                () = self.reconnected.notified() => {}
                _ = self.gone.wait() => return,
            }
        }
    }

    /// Returns once the guest has exited, or all has been done to end it.
    pub async fn close(&self, is_known_to_have_ended: bool) {
        let guest = if is_known_to_have_ended { None } else { self.reconnect().await.ok() };
        let _stop = guest.map(|guest| guest.open(&Request::Stop));
        self.attachment.lock().await.finish().await;
    }
}

async fn falls_silent(guest: &Client) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let answer = async { guest.open(&Request::Probe)?.recv().await };
        if tokio::time::timeout(MAX_SILENCE, answer).await.is_err() {
            return;
        }
    }
}
