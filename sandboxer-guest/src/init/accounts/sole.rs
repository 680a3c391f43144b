//! The account of an image in which only one user can exist.

use std::ffi::OsString;
use std::path::Path;

use super::{Account, prepare};
use crate::error::Fault;

/// The account that the guest and all commands run as.
pub struct SoleAccount {
    /// Its user and its group.
    pub ids: (u32, u32),
    pub variables: Vec<(String, OsString)>,
}

/// Prepares the system for `user`, as a guest with accounts does at its claim, unless it is to stay bare.
pub fn sole_account(user: &str, workdir: &Path, is_bare: bool) -> Result<SoleAccount, Fault> {
    if is_bare {
        let account = Account::find_as_docker(user)?;
        return Ok(SoleAccount {
            ids: account.raw_ids(),
            variables: vec![("HOME".into(), account.home)],
        });
    }
    prepare::system(workdir, user)?;
    let account = Account::find(user)?;
    // Every file is this account's, so any folder will do for a home.
    let _ = std::fs::create_dir_all(&account.home);
    let variables = account.variables().map(|(name, value)| (name.to_string_lossy().into(), value));
    Ok(SoleAccount { ids: account.raw_ids(), variables: variables.into() })
}
