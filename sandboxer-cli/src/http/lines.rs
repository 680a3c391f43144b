//! A command's output as JSON lines. A client that reads slowly slows only its own command.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use sandboxer_core::{Exec, ExecResult};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::sync::mpsc::{Receiver, Sender};

use super::refusal::Refusal;
use crate::api::show;

pub const MEDIA_TYPE: &str = "application/x-ndjson";
const CHUNK: usize = 64 << 10;

/// One line of a stream. The last is a result or an error.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Line {
    Output {
        /// `stdout` or `stderr`.
        stream: &'static str,
        /// A character is never split between lines.
        text: String,
        /// There if the text is not exact.
        #[serde(skip_serializing_if = "Option::is_none")]
        text_base64: Option<String>,
    },
    Result {
        result: ExecResult,
    },
    Error(Refusal),
}

/// Runs the command until it ends, or nobody reads `lines` any more.
pub async fn write(exec: Exec<'_>, lines: Sender<Line>) {
    let [(stdout, from_stdout), (stderr, from_stderr)] = [(); 2].map(|()| tokio::io::duplex(CHUNK));
    let exec = exec.stdout_to(stdout).stderr_to(stderr).cancel_on(lines.closed());
    let (ended, ..) = tokio::join!(
        exec.into_future(),
        pass_on("stdout", from_stdout, &lines),
        pass_on("stderr", from_stderr, &lines)
    );
    let _ = lines
        .send(
            ended.map_or_else(|error| Line::Error(error.into()), |result| Line::Result { result }),
        )
        .await;
}

async fn pass_on(stream: &'static str, mut from: DuplexStream, lines: &Sender<Line>) {
    let (mut bytes, mut is_open) = (Vec::new(), true);
    while is_open {
        bytes.reserve(CHUNK);
        is_open = from.read_buf(&mut bytes).await.is_ok_and(|length| length > 0);
        let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on =
            is_open && str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let rest = bytes.split_off(bytes.len() - if may_go_on { last.len() } else { 0 });
        let (text, text_base64) = show(std::mem::replace(&mut bytes, rest));
        is_open &=
            text.is_empty() || lines.send(Line::Output { stream, text, text_base64 }).await.is_ok();
    }
}

/// The status is sent with the first line, so that a refusal is an ordinary one.
pub async fn respond(mut lines: Receiver<Line>) -> Response {
    let first = match lines.recv().await {
        Some(Line::Error(refusal)) => return refusal.into_response(),
        first => first,
    };
    let all = stream::iter(first).chain(stream::poll_fn(move |cx| lines.poll_recv(cx)));
    let encoded = all.map(|line| Ok::<_, Infallible>(format!("{}\n", serde_json::json!(line))));
    ([(CONTENT_TYPE, MEDIA_TYPE)], Body::from_stream(encoded)).into_response()
}
