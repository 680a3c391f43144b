//! What each route does: one call of the library.

use std::io::Cursor;

use axum::http::Method;
use axum::response::Response;
use sandboxer_core::embed::WithOptions;
use sandboxer_core::options::ReadFileOptions;
use sandboxer_core::{
    Error, ErrorCode, ExecResult, FileInfo, ReachabilityReport, Snapshot, Status,
    build_reachability_report,
};
use schemars::SchemaGenerator;

use super::large::Large;
use super::lines::{self, Line};
use super::refusal::Refusal;
use super::reply::Reply;
use super::table::{Call, Table};
use crate::api::*;

type Result<T> = std::result::Result<T, Refusal>;

pub fn all() -> Table {
    let at = |rest| format!("/v1/sandboxes/{{id}}{rest}");
    Table::new()
        .route(Method::POST, "/v1/sandboxes", "Create a sandbox", create)
        .route(Method::GET, &at(""), "Get its status", status)
        .route(Method::DELETE, &at(""), "Destroy it", destroy)
        .route(Method::GET, &at("/reachability"), "Say how it is reached", reachability)
        .route(Method::POST, &at("/ttl"), "Move its expiry", set_ttl)
        .route(Method::POST, &at("/stop"), "End its processes and keep its files", stop)
        .route(Method::POST, &at("/resume"), "Start it again", resume)
        .route(Method::POST, &at("/exec"), "Run a command", exec)
        .route(Method::POST, &at("/files/read"), "Read a file", read)
        .route(Method::POST, &at("/files/write"), "Write a file", write)
        .route(Method::POST, &at("/files/list"), "List a folder", list)
        .route(Method::POST, &at("/files/stat"), "Describe a path", stat)
        .route(Method::POST, &at("/files/remove"), "Remove a path", remove)
        .route(Method::POST, &at("/diff"), "Show what has changed", diff)
        .route(Method::POST, &at("/snapshots"), "Take a snapshot", snapshot)
        .route(Method::GET, &at("/snapshots"), "List its snapshots", snapshots)
        .route(
            Method::DELETE,
            &at("/snapshots/{snapshot_id}"),
            "Delete a snapshot",
            delete_snapshot,
        )
        .route(Method::POST, &at("/rollback"), "Go back to a snapshot", rollback)
        .route(Method::POST, &at("/fork"), "Make another with its files", fork)
}

/// Runs a change that goes on when its client has left, so that it is never half made.
async fn to_its_end<T: Send + 'static>(
    change: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(change)
        .await
        .map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))?
}

async fn create(call: Call, request: CreateRequest) -> Result<Created> {
    call.owner.create(request).await
}

async fn status(call: Call, (): ()) -> Result<Status> {
    Ok(call.owner.broker.get(call.id()?).await?)
}

async fn destroy(call: Call, (): ()) -> Result<Status> {
    to_its_end(async move {
        call.owner.destroy(call.id()?).await?;
        status(call, ()).await
    })
    .await
}

async fn reachability(call: Call, (): ()) -> Result<ReachabilityReport> {
    Ok(build_reachability_report(&status(call, ()).await?))
}

async fn set_ttl(call: Call, request: TtlRequest) -> Result<Status> {
    to_its_end(async move { Ok(call.attach(request.identity)?.set_ttl(request.ttl.0).await?) })
        .await
}

async fn stop(call: Call, request: StopRequest) -> Result<Status> {
    to_its_end(async move { Ok(call.attach(request.identity)?.stop().await?) }).await
}

async fn resume(call: Call, request: ResumeRequest) -> Result<Status> {
    let sandbox = call.attach(request.identity)?;
    let ttl = request.ttl.map(|ttl| ttl.0);
    to_its_end(async move { call.owner.resume(&sandbox, ttl).await }).await
}

/// A result, or a stream of lines.
struct Executed(Response);

impl Reply for Executed {
    fn content(schemas: &mut SchemaGenerator) -> serde_json::Value {
        let mut content = ExecResult::content(schemas);
        content[lines::MEDIA_TYPE] =
            serde_json::json!({ "x-line-schema": schemas.subschema_for::<Line>() });
        content
    }

    fn respond(self) -> Response {
        self.0
    }
}

async fn exec(call: Call, mut request: ExecRequest) -> Result<Executed> {
    let sandbox = call.attach(std::mem::take(&mut request.identity))?;
    if !request.stream {
        let result = request.into_exec(&sandbox)?.await?;
        let room = call.owner.room_for(&result)?;
        return Ok(Executed(Large(result, room).respond()));
    }
    let (sender, receiver) = tokio::sync::mpsc::channel(2);
    request.options.max_output.get_or_insert(0);
    tokio::spawn(async move {
        match request.into_exec(&sandbox) {
            Ok(exec) => lines::write(exec, sender).await,
            Err(error) => drop(sender.send(Line::Error(error.into())).await),
        }
    });
    Ok(Executed(lines::respond(receiver).await))
}

async fn read(call: Call, request: ReadRequest) -> Result<Large<Contents>> {
    let sandbox = call.attach(request.identity)?;
    let room = call.owner.room_to_read(sandbox.id()).await;
    let options = ReadFileOptions {
        max_bytes: Some(MAX_REPLY),
        offset: request.offset,
        length: request.length,
        user: request.user,
    };
    let read = sandbox.read_file(request.path).with_options(options).await;
    let (content, content_base64) = show(read.map_err(|error| match error.code() {
        ErrorCode::TooLarge => error.with_hint("stream it from a command such as `cat`"),
        _ => error,
    })?);
    Ok(Large(Contents { content, content_base64 }, room))
}

async fn write(call: Call, request: WriteRequest) -> Result<Done> {
    let sandbox = call.attach(request.identity)?;
    let content = bytes("content", request.content, request.content_base64)?;
    let content = content
        .ok_or_else(|| Error::new(ErrorCode::InvalidRequest, "give content or content_base64"))?;
    sandbox.write_file(request.path, content).with_options(request.options).await?;
    Ok(Done {})
}

async fn list(call: Call, request: PathRequest) -> Result<Large<Vec<FileInfo>>> {
    let sandbox = call.attach(request.identity)?;
    let room = call.owner.room_to_read(sandbox.id()).await;
    Ok(Large(sandbox.list_dir(request.path).await?, room))
}

async fn stat(call: Call, request: PathRequest) -> Result<FileInfo> {
    Ok(call.attach(request.identity)?.stat(request.path).await?)
}

async fn remove(call: Call, request: RemoveRequest) -> Result<Done> {
    call.attach(request.identity)?.remove(request.path).with_options(request.options).await?;
    Ok(Done {})
}

async fn diff(call: Call, request: DiffRequest) -> Result<Large<Changes>> {
    let sandbox = call.attach(request.identity)?;
    if let Some(since) = &request.options.since {
        // The token opens only this sandbox's snapshots.
        call.owner.snapshot(call.id()?, since).await?;
    }
    let diff = sandbox.diff().with_options(request.options).await?;
    let turn = call.owner.room_to_read(sandbox.id()).await;
    let written = tokio::task::spawn_blocking(move || {
        // Pages that are never written take no memory.
        let mut room = Cursor::new(vec![0; MAX_REPLY as usize].into_boxed_slice());
        match diff.write_patch(&mut room) {
            Err(_) if room.position() == MAX_REPLY => {
                Err(Error::new(ErrorCode::TooLarge, "the patch is larger than 32 MiB"))
            }
            written => {
                written.map(|()| (show(room.get_ref()[..room.position() as usize].into()), diff))
            }
        }
    });
    let ((patch, patch_base64), diff) =
        written.await.map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))??;
    Ok(Large(Changes { diff, patch, patch_base64 }, turn))
}

/// A client cannot give a label, since all clients of the service would share the labels.
async fn snapshot(call: Call, request: SnapshotRequest) -> Result<Snapshot> {
    let sandbox = call.attach(request.identity)?;
    to_its_end(async move { Ok(call.owner.take_snapshot(&sandbox, request.kind).await?) }).await
}

async fn snapshots(call: Call, (): ()) -> Result<Vec<Snapshot>> {
    Ok(call.owner.snapshots(call.id()?).await?)
}

async fn delete_snapshot(call: Call, (): ()) -> Result<Done> {
    let snapshot = call.owner.snapshot(call.id()?, &call.snapshot_id).await?;
    to_its_end(async move { Ok(call.owner.broker.delete_snapshot(snapshot).await?) }).await?;
    Ok(Done {})
}

async fn rollback(call: Call, request: RollbackRequest) -> Result<RolledBack> {
    let snapshot = call.owner.snapshot(call.id()?, &request.snapshot).await?;
    let replaced = call.attach(request.identity)?.rollback(snapshot).await?;
    Ok(RolledBack { replaced: replaced.snapshot_id })
}

async fn fork(call: Call, request: ForkRequest) -> Result<Created> {
    call.owner.admit(call.attach(request.identity)?.fork().detach(true)).await
}
