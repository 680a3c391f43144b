//! An error, as a response.

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use sandboxer_core::{Error, ErrorCode};
use schemars::JsonSchema;
use serde::Serialize;

use super::{reply, tokens};

/// Why a request was refused, or has failed.
#[derive(Serialize, JsonSchema)]
pub struct Refusal {
    error: Error,
    #[serde(skip)]
    status: StatusCode,
}

impl Refusal {
    pub fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// The refusal of a request that would pass one of the operator's limits.
    pub fn over(what: &str, limit: usize, flag: &str) -> Self {
        let message = format!("the service has as many {what} as it may: {limit}");
        let error = Error::new(ErrorCode::ResourceExhausted, message);
        Self::from(error.with_hint(format!("end one, or ask its operator to raise {flag}")))
    }
}

impl From<Error> for Refusal {
    /// A token that a client put in the wrong place must not come back, and end up in its log.
    fn from(error: Error) -> Self {
        let mut safe = Error::new(error.code(), tokens::redact(error.message()));
        if let Some(hint) = error.hint() {
            safe = safe.with_hint(tokens::redact(hint));
        }
        Self { status: status(error.code()), error: safe }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED)
            .then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, reply::json(&self)).into_response()
    }
}

fn status(code: ErrorCode) -> StatusCode {
    use ErrorCode::*;
    match code {
        InvalidRequest | InvalidProfile => StatusCode::BAD_REQUEST,
        Unauthenticated => StatusCode::UNAUTHORIZED,
        IdentityMismatch | NotGranted | CredentialRefused | PermissionDenied => {
            StatusCode::FORBIDDEN
        }
        SandboxNotFound | SnapshotNotFound | ImageNotFound | UserNotFound | ProgramNotFound
        | FileNotFound => StatusCode::NOT_FOUND,
        NotReady | Busy | AlreadyExists | Conflict => StatusCode::CONFLICT,
        Expired => StatusCode::GONE,
        TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Unsupported | IsADirectory | NotADirectory | NotAFile | SetupFailed | BuildFailed | Io => {
            StatusCode::UNPROCESSABLE_ENTITY
        }
        ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        BackendFailed | ConnectionLost => StatusCode::BAD_GATEWAY,
        BackendUnavailable => StatusCode::SERVICE_UNAVAILABLE,
        NoSpace => StatusCode::INSUFFICIENT_STORAGE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
