//! The JSON frames with which a chat room shows a shared terminal.
//!
//! These functions only turn values into text and back. A frame that comes in never changes a grant.
//!
//! ```
//! use sandboxer_core::frames::{self, Frame};
//!
//! let text = frames::input(b"ls\n")?;
//! assert_eq!(text, r#"{"_sbx":"input","b64":"bHMK"}"#);
//! assert!(matches!(frames::parse(&text)?, Some(Frame::Input { data, .. }) if data == b"ls\n"));
//! assert_eq!(frames::parse("hello, room")?, None);
//! # Ok::<(), sandboxer_core::Error>(())
//! ```

use std::sync::PoisonError;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::json;
use tokio::time::Instant;

use crate::model::printable;
use crate::sandbox::size;
use crate::{Error, ErrorCode, Process, Result, Sandbox, State};

/// The most bytes that a `data` or an `input` frame carries.
pub const MAX_DATA: usize = 64 << 10;

/// The longest text that [`parse`] takes for a frame.
const MAX_FRAME: usize = 1 << 20;

/// A frame that has come in. In JSON it has a `kind`, and its fields as they were.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Frame {
    /// Whether there is a sandbox, and which. A `stopped` one has no other field.
    #[non_exhaustive]
    Status {
        state: String,
        backend: Option<String>,
        engine: Option<String>,
        name: Option<String>,
        rows: Option<u16>,
        cols: Option<u16>,
    },
    /// Output of the terminal.
    #[non_exhaustive]
    Data {
        #[serde(rename = "b64", serialize_with = "encode", deserialize_with = "decode")]
        data: Vec<u8>,
        /// How many bytes were dropped just before these, if any were.
        #[serde(skip_serializing_if = "Option::is_none")]
        lost: Option<u64>,
    },
    /// Keys for the terminal.
    #[non_exhaustive]
    Input {
        #[serde(rename = "b64", serialize_with = "encode", deserialize_with = "decode")]
        data: Vec<u8>,
    },
    /// A new size for the terminal.
    #[non_exhaustive]
    Resize { rows: u16, cols: u16 },
    /// Who may do what, as its sender claims.
    #[non_exhaustive]
    Acl { owner: String, drivers: Vec<String>, sudoers: Vec<String> },
}

impl Frame {
    /// The bytes of a `data` or an `input` frame. Empty for any other.
    pub fn into_data(self) -> Vec<u8> {
        if let Self::Data { data, .. } | Self::Input { data } = self { data } else { Vec::new() }
    }
}

fn encode<S: Serializer>(data: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(data))
}

fn decode<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// The `status` frame of a sandbox whose terminal has this size.
pub async fn status(sandbox: &Sandbox, rows: u16, cols: u16) -> Result<String> {
    size((rows, cols))?;
    let status = match sandbox.status().await {
        Ok(status) if status.state == State::Ready => status,
        Err(error) if error.code() != ErrorCode::SandboxNotFound => return Err(error),
        _ => return Ok(json!({ "_sbx": "status", "state": "stopped" }).to_string()),
    };
    let (engine, name) = match (&*status.backend, status.reachability.name) {
        ("local", _) => ("local", String::new()),
        (engine @ ("docker" | "podman" | "multipass"), Some(name)) => (engine, name),
        // A receiver would take `local` for the host's own shell.
        _ => ("sandboxer", status.sandbox_id.to_string()),
    };
    let frame = json!({ "_sbx": "status", "state": "ready", "backend": status.backend, "engine": engine, "name": name, "rows": rows, "cols": cols });
    Ok(frame.to_string())
}

/// The `acl` frame. The owner is a driver, and a sudoer where the backend has accounts.
pub async fn acl(sandbox: &Sandbox) -> Result<String> {
    let record = sandbox.admit().await?;
    let owner = &record.identity.actor;
    let everyone = || {
        [(owner, record.has_accounts())]
            .into_iter()
            .chain(record.members.iter().map(|it| (&it.name, it.sudo)))
    };
    let drivers: Vec<_> = everyone().map(|(name, _)| name).collect();
    let sudoers: Vec<_> = everyone().filter_map(|(name, sudo)| sudo.then_some(name)).collect();
    Ok(json!({ "_perm": "acl", "owner": owner, "drivers": drivers, "sudoers": sudoers })
        .to_string())
}

/// A `data` frame, of up to [`MAX_DATA`] bytes.
pub fn data(bytes: &[u8]) -> Result<String> {
    with_payload("data", bytes)
}

/// An `input` frame, of up to [`MAX_DATA`] bytes.
pub fn input(bytes: &[u8]) -> Result<String> {
    with_payload("input", bytes)
}

fn with_payload(kind: &str, bytes: &[u8]) -> Result<String> {
    check_length(bytes)?;
    Ok(json!({ "_sbx": kind, "b64": BASE64_STANDARD.encode(bytes) }).to_string())
}

fn check_length(bytes: &[u8]) -> Result<()> {
    match bytes.len() {
        0..=MAX_DATA => Ok(()),
        _ => Err(Error::new(
            ErrorCode::TooLarge,
            format!("a frame carries at most {MAX_DATA} bytes"),
        )),
    }
}

/// A `resize` frame.
pub fn resize(rows: u16, cols: u16) -> Result<String> {
    size((rows, cols)).map(|_| json!({ "_sbx": "resize", "rows": rows, "cols": cols }).to_string())
}

/// The next `data` frame of a process's stdout, or `None` at its end.
///
/// It has at most `max_bytes`, and comes no sooner than `max_rate` frames a second allow. Output that
/// comes meanwhile waits in the process's ring, which drops the oldest. A frame that follows
/// such a gap also has `lost`, the number of bytes.
pub async fn next_data(
    process: &Process,
    max_bytes: usize,
    max_rate: f64,
) -> Result<Option<String>> {
    if !(1..=MAX_DATA).contains(&max_bytes) || !(0.001..).contains(&max_rate) {
        return Err(Error::invalid(format!(
            "max_bytes must be from 1 to {MAX_DATA}, and max_rate at least 0.001"
        )));
    }
    let next_frame = || process.next_frame().lock().unwrap_or_else(PoisonError::into_inner);
    let due = *next_frame();
    if due > Instant::now() {
        tokio::time::sleep_until(due).await;
    }
    let chunk = process.read().max_bytes(max_bytes).await?;
    *next_frame() = Instant::now() + Duration::from_secs_f64(max_rate.recip());
    let mut frame = json!({ "_sbx": "data", "b64": BASE64_STANDARD.encode(&chunk.data) });
    if chunk.lost > 0 {
        frame["lost"] = chunk.lost.into();
    }
    Ok((!chunk.data.is_empty()).then(|| frame.to_string()))
}

/// Reads a frame. `None` for other text, such as chat, and for a frame of an unknown kind.
/// Text that starts as a frame and is malformed is `invalid_request`, or `too_large`.
pub fn parse(text: &str) -> Result<Option<Frame>> {
    let markers = [("_sbx", &["status", "data", "input", "resize"][..]), ("_perm", &["acl"])];
    let first_key = text.strip_prefix("{\"").and_then(|rest| rest.split('"').next());
    let Some((key, kinds)) = markers.into_iter().find(|(key, _)| first_key == Some(key)) else {
        return Ok(None);
    };
    if text.len() > MAX_FRAME {
        return Err(Error::new(
            ErrorCode::TooLarge,
            format!("a frame has at most {MAX_FRAME} bytes"),
        ));
    }
    let malformed = |error: serde_json::Error| {
        Error::invalid(format!(
            "the frame is malformed: {}",
            printable(&error.to_string()).chars().take(200).collect::<String>()
        ))
    };
    let mut fields: serde_json::Map<_, _> = serde_json::from_str(text).map_err(malformed)?;
    let kind = String::deserialize(fields.remove(key).unwrap_or_default()).map_err(malformed)?;
    if !kinds.contains(&&*kind) {
        return Ok(None);
    }
    fields.insert("kind".into(), kind.into());
    let frame = Frame::deserialize(fields).map_err(malformed)?;
    match &frame {
        Frame::Data { data, .. } | Frame::Input { data } => check_length(data)?,
        Frame::Resize { rows, cols } => size((*rows, *cols)).map(drop)?,
        _ => {}
    }
    Ok(Some(frame))
}

#[test]
fn only_a_sound_frame_is_taken() {
    assert_eq!(
        parse(&resize(40, 120).unwrap()).unwrap(),
        Some(Frame::Resize { rows: 40, cols: 120 })
    );
    let stopped = parse(r#"{"_sbx":"status","state":"stopped","later":1}"#).unwrap();
    assert!(matches!(stopped, Some(Frame::Status { state, rows: None, .. }) if state == "stopped"));
    for other in [
        "",
        "{",
        r#"{"a":1,"_sbx":"input","b64":""}"#,
        r#"{"_sbx":"acl"}"#,
        r#"{"_sbx":"later"}"#,
        r#"{"_sbxs":1}"#,
    ] {
        assert_eq!(parse(other).unwrap(), None, "{other}");
    }
    let nested = format!(r#""data","a":{}"#, "[".repeat(100_000));
    for rest in [
        r#""input"}"#,
        r#""input","b64":"*"}"#,
        r#""resize","rows":0,"cols":1}"#,
        r#""resize","rows":1e9,"cols":1}"#,
        "1}",
        &nested,
    ] {
        assert_eq!(
            parse(&format!(r#"{{"_sbx":{rest}"#)).unwrap_err().code(),
            ErrorCode::InvalidRequest
        );
    }
    for length in [100_000, MAX_FRAME] {
        let large = format!(r#"{{"_sbx":"data","b64":"{}"}}"#, "A".repeat(length));
        assert_eq!(parse(&large).unwrap_err().code(), ErrorCode::TooLarge);
    }
}
