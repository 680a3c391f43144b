//! The shim's connection to its guest. One that leads to another machine is made again when it drops.

use std::cell::RefCell;
use std::ffi::OsString;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify, SetOnce};

use super::carrier::Carrier;
use crate::error::Fault;
use crate::plan::launch::ShimPlan;
use crate::plan::remote::GONE;
use crate::wire::{Client, Request};

/// A way to another machine can fail without a word.
const HEARTBEAT: Duration = Duration::from_secs(20);
const MAX_SILENCE: Duration = Duration::from_secs(40);

pub struct Line {
    plan: ShimPlan,
    env: Vec<(String, OsString)>,
    guest: RefCell<Rc<Client>>,
    /// Locked while the connection is made again.
    carrier: Mutex<Carrier>,
    renewed: Notify,
    gone: SetOnce<()>,
}

impl Line {
    pub async fn open(plan: &ShimPlan, env: &[(String, OsString)]) -> Result<Self, Fault> {
        let (carrier, guest) = Carrier::start(plan, env).await?;
        let (guest, carrier) = (RefCell::new(Rc::new(guest)), carrier.into());
        Ok(Self {
            plan: plan.clone(),
            env: env.into(),
            guest,
            carrier,
            renewed: Notify::new(),
            gone: SetOnce::new(),
        })
    }

    /// The connection, unless it has dropped and can be made again.
    pub fn current(&self) -> Option<Rc<Client>> {
        Some(Rc::clone(&self.guest.borrow()))
            .filter(|guest| !self.plan.reconnects || !guest.is_closed())
    }

    pub async fn renew(&self) -> Result<Rc<Client>, Fault> {
        let mut carrier = self.carrier.lock().await;
        if let Some(guest) = self.current() {
            return Ok(guest);
        }
        let (new, guest) = Carrier::start(&self.plan, &self.env).await.inspect_err(|fault| {
            let _ = fault.message.contains(GONE).then(|| self.gone.set(()));
        })?;
        std::mem::replace(&mut *carrier, new).dismiss();
        let guest = Rc::new(guest);
        self.guest.replace(Rc::clone(&guest));
        self.renewed.notify_one();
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
                () = falls_silent(&guest), if self.plan.reconnects => self.carrier.lock().await.dismiss(),
            }
            if !self.plan.reconnects || self.carrier.lock().await.has_succeeded().await {
                return;
            }
            note(true);
            tokio::select! {
                () = self.renewed.notified() => {}
                _ = self.gone.wait() => return,
            }
        }
    }

    /// Returns once the guest has exited, or all has been done to end it.
    pub async fn close(&self, is_known_to_have_ended: bool) {
        let guest = if is_known_to_have_ended { None } else { self.renew().await.ok() };
        let _stop = guest.map(|guest| guest.open(&Request::Stop));
        self.carrier.lock().await.finish().await;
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
