//! Reading a request's body, within bounds.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use sandboxer_core::options::refusal;
use sandboxer_core::{Error, ErrorCode, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The bytes that a request with a token may send, and one with none.
pub const MAX_BYTES: usize = 16 << 20;
pub const MAX_BYTES_WITH_NO_TOKEN: usize = 256 << 10;

/// Each value takes about a hundred bytes of memory, however short its text is.
const MAX_VALUES: usize = 100_000;
const TIME_LIMIT: Duration = Duration::from_secs(30);

pub async fn parse<T: DeserializeOwned>(body: Option<Body>, max_bytes: usize) -> Result<T> {
    let value = match body {
        Some(body) => read(body, max_bytes).await?,
        None => Value::Null,
    };
    serde_path_to_error::deserialize(value).map_err(|error| {
        refusal(&format!("the request's body is wrong: {:.500}", error.to_string()))
    })
}

async fn read(body: Body, max_bytes: usize) -> Result<Value> {
    let refuse = |code, cause: String| Error::new(code, format!("the request's body {cause}"));
    let invalid = |cause| refuse(ErrorCode::InvalidRequest, cause);
    let too_large = || {
        let limit = indicatif::HumanBytes(max_bytes as u64);
        refuse(ErrorCode::TooLarge, format!("is larger than {limit}"))
    };
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(too_large());
    }
    let read = tokio::time::timeout(TIME_LIMIT, axum::body::to_bytes(body, max_bytes)).await;
    let bytes =
        read.map_err(|_| invalid("took longer than 30s".into()))?.map_err(|_| too_large())?;
    if count_values(&bytes) > MAX_VALUES {
        return Err(refuse(ErrorCode::TooLarge, format!("has more than {MAX_VALUES} values")));
    }
    let value: Value = serde_json::from_slice(&bytes)
        .map_err(|error| invalid(format!("is not JSON within 128 levels: {error}")))?;
    // Serde would take a list for the fields in their order.
    if [&value, &value["identity"], &value["inputs"]].iter().any(|it| it.is_array()) {
        return Err(invalid("has a list in place of an object".into()));
    }
    Ok(value)
}

/// Each value but the first follows a comma or an opening bracket that is in no string.
fn count_values(json: &[u8]) -> usize {
    let (mut count, mut is_in_string) = (1, false);
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}
