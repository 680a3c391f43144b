//! How a request to a registry fails, and reading an answer within a bound.

use std::time::Duration;
use std::{fmt, io};

use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};
use serde::Deserialize;

use crate::model::{format_size, printable};
use crate::{Error, ErrorCode};

/// How much is read of the reasons for a refusal.
const MAX_REASONS: u64 = 16 << 10;

pub enum Failure {
    /// No answer came.
    Unanswered(reqwest::Error),
    /// The answer broke off, or took too long.
    Cut(io::Error),
    Refused {
        status: StatusCode,
        reasons: String,
        retry_after: Option<Duration>,
    },
    /// The answer is of no use, and asking again would not change it.
    Unusable(Error),
}

/// The body of a refusal, in the distribution specification.
#[derive(Deserialize)]
struct Reasons {
    errors: Vec<Reason>,
}

#[derive(Deserialize)]
struct Reason {
    message: String,
}

impl Failure {
    pub async fn refusal(response: Response) -> Self {
        let status = response.status();
        let retry_after = retry_after(&response);
        let body = read_past(response, MAX_REASONS).await.unwrap_or_default();
        let reasons = match serde_json::from_slice(&body) {
            Ok(Reasons { errors }) => {
                errors.into_iter().map(|it| it.message).collect::<Vec<_>>().join("; ")
            }
            Err(_) => String::from_utf8_lossy(&body).trim().to_owned(),
        };
        Self::Refused { status, reasons, retry_after }
    }

    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Refused { status, .. } => Some(status.as_u16()),
            _ => None,
        }
    }

    /// Whether the same request may succeed later.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Unanswered(_) | Self::Cut(_))
            || matches!(self.status(), Some(408 | 429 | 500..))
    }
}

/// What it and its sources say, with no URL's query, which may hold a signature.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = match self {
            Self::Unanswered(error) => causes(error),
            Self::Cut(error) => causes(error),
            Self::Refused { status, reasons, .. } if reasons.is_empty() => status.to_string(),
            Self::Refused { status, reasons, .. } => format!("{status}: {reasons}"),
            Self::Unusable(error) => error.message().to_owned(),
        };
        let words = text.split_whitespace().map(|word| word.split('?').next().unwrap_or_default());
        let text: String = words.collect::<Vec<_>>().join(" ").chars().take(500).collect();
        f.write_str(&printable(&text))
    }
}

fn causes(error: &dyn std::error::Error) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source().map(|it| it as _));
    let mut causes: Vec<_> = chain.map(ToString::to_string).collect();
    causes.dedup();
    causes.join(": ")
}

/// The header has seconds, or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until_date = || {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    };
    value.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// All of an answer, which may have at most `limit` bytes.
pub async fn read_whole(response: Response, limit: u64, what: &str) -> Result<Vec<u8>, Failure> {
    let body = read_past(response, limit).await;
    let body = body.map_err(|error| Failure::Cut(io::Error::other(error)))?;
    if body.len() as u64 > limit {
        let message = format!("{what} is larger than {}", format_size(limit));
        return Err(Failure::Unusable(Error::new(ErrorCode::TooLarge, message)));
    }
    Ok(body)
}

/// Stops at the end, or with the piece that takes it past `limit`.
async fn read_past(mut response: Response, limit: u64) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() as u64 <= limit {
        let Some(piece) = response.chunk().await? else { break };
        body.extend_from_slice(&piece);
    }
    Ok(body)
}
