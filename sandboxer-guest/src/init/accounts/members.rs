//! Those who share the sandbox. The broker decides who may; the guest's own list closes the gap in
//! which a request that was admitted arrives after a revoke.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::SetOnce;

use super::Account;
use crate::error::{Fault, FaultKind};
use crate::init::processes::marks::Marks;
use crate::init::processes::process_tree;

pub struct Member {
    pub name: String,
    /// Their account, where the sandbox has accounts.
    pub account: Option<Arc<Account>>,
    /// The marks of the commands that they started.
    pub marks: RefCell<HashSet<u64>>,
    pub revoked: SetOnce<()>,
}

impl Member {
    pub fn must_be_granted(&self) -> Result<(), Fault> {
        if self.revoked.initialized() { Err(not_granted(&self.name)) } else { Ok(()) }
    }
}

pub fn not_granted(name: &str) -> Fault {
    Fault::new(FaultKind::NotGranted, format!("{name:?} is not a driver of the sandbox"))
}

/// Revoked members stay in the map, so that a name always comes back to the same account.
#[derive(Default)]
pub struct Members(RefCell<HashMap<String, Rc<Member>>>);

impl Members {
    pub fn known(&self, name: &str) -> Option<Rc<Member>> {
        self.0.borrow().get(name).cloned()
    }

    pub fn get(&self, name: &str) -> Result<Rc<Member>, Fault> {
        let member = self.known(name).ok_or_else(|| not_granted(name))?;
        member.must_be_granted()?;
        Ok(member)
    }

    pub fn accounts(&self) -> Vec<Arc<Account>> {
        self.0.borrow().values().filter_map(|member| member.account.clone()).collect()
    }

    pub fn grant(&self, name: String, account: Option<Arc<Account>>) {
        if self.get(&name).is_err() {
            let member =
                Member { name, account, marks: Default::default(), revoked: SetOnce::new() };
            self.0.borrow_mut().insert(member.name.clone(), Rc::new(member));
        }
    }

    /// Revokes a member, and ends what they started and whatever else runs under their account.
    pub async fn revoke(&self, name: &str, all_marks: &Marks) {
        let Some(member) = self.known(name) else { return };
        let _ = member.revoked.set(());
        let marks = member.marks.take();
        let uid = member.account.as_ref().map(|account| account.credentials.uid);
        process_tree::kill_marked(all_marks, |mark| marks.contains(&mark), uid).await;
    }
}
