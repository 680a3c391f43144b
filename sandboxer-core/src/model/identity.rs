//! Whose work a sandbox is for.

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorCode, Result};

const MAX_BYTES: usize = 256;

/// What a sandbox is bound to when it is created. Every request that reaches inside must repeat it.
///
/// Each part is any text of up to 256 bytes. Among programs of one Unix user an identity stops
/// mix-ups; it is not a secret.
///
/// ```
/// let identity = sandboxer_core::Identity::new("agt", "glas-harness").with_run_id("run-456");
/// assert_eq!(identity.session_id, None);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Identity {
    /// Who acts; `user` by default.
    pub actor: String,
    /// The project that the work is for; `default` by default.
    pub project: String,
    /// The harness's session.
    pub session_id: Option<String>,
    /// The harness's run.
    pub run_id: Option<String>,
}

impl Default for Identity {
    fn default() -> Self {
        Self::new("user", "default")
    }
}

impl Identity {
    /// An identity with no session and no run.
    pub fn new(actor: impl Into<String>, project: impl Into<String>) -> Self {
        Self { actor: actor.into(), project: project.into(), session_id: None, run_id: None }
    }

    /// Sets the session.
    #[must_use]
    pub fn with_session_id(self, session_id: impl Into<String>) -> Self {
        Self { session_id: Some(session_id.into()), ..self }
    }

    /// Sets the run.
    #[must_use]
    pub fn with_run_id(self, run_id: impl Into<String>) -> Self {
        Self { run_id: Some(run_id.into()), ..self }
    }

    fn parts(&self) -> [(&'static str, Option<&str>); 4] {
        [
            ("actor", Some(&self.actor)),
            ("project", Some(&self.project)),
            ("session_id", self.session_id.as_deref()),
            ("run_id", self.run_id.as_deref()),
        ]
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.parts().iter().find(|(_, text)| text.is_some_and(|text| text.len() > MAX_BYTES))
        {
            Some((name, _)) => Err(Error::invalid(format!(
                "the identity's {name} is longer than {MAX_BYTES} bytes"
            ))),
            None => Ok(()),
        }
    }

    /// The refusal names the parts that differ, and never what they should have been.
    pub(crate) fn must_be(&self, owner: &Self) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        let pairs = self.parts().into_iter().zip(owner.parts());
        let wrong: Vec<_> =
            pairs.filter(|(ours, theirs)| ours != theirs).map(|((name, _), _)| name).collect();
        let message =
            format!("the sandbox belongs to another identity: wrong {}", wrong.join(", "));
        Err(Error::new(ErrorCode::IdentityMismatch, message)
            .with_hint("repeat the actor, project, session id and run id that it was created with"))
    }
}
