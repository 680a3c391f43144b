//! Accepting connections, within a limit, and letting them finish at the end.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

use super::refusal::Refusal;
use super::socket::Socket;

/// For a request's headers, and so also for a connection that is idle; and for a client that reads nothing.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
const MAX_HEADERS: usize = 64 << 10;

/// How long requests that are under way get when the service is asked to stop.
const GRACE: Duration = Duration::from_secs(10);

/// This many connections over the limit are told why. Any more are just closed.
const MAX_REFUSED: usize = 64;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a client may go on sending a request that has been answered.
const LINGER: Duration = Duration::from_secs(2);

/// A request's future is dropped when its client leaves, which cancels the work.
pub async fn serve(socket: Socket, router: Router, limit: usize, stop: impl Future<Output = ()>) {
    let full = Router::new().fallback(async move || {
        Refusal::over("open connections", limit, "--max-connections").into_response()
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_LIMIT).max_buf_size(MAX_HEADERS);
    let mut open = JoinSet::new();
    let mut refused = JoinSet::new();
    let stopping = watch::Sender::new(());
    let mut stop = pin!(stop);
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut stop => break,
            Some(_) = open.join_next() => continue,
            Some(_) = refused.join_next() => continue,
            accepted = socket.listener.accept() => accepted,
        };
        let Ok((client, _)) = accepted else {
            // Descriptors have run out, and trying again at once would spin.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let mut http = http.clone();
        if open.len() < limit {
            open.spawn(answer(client, http, router.clone(), stopping.subscribe()));
        } else if refused.len() < MAX_REFUSED {
            http.keep_alive(false);
            let refusal = answer(client, http, full.clone(), stopping.subscribe());
            refused.spawn(timeout(REFUSAL_TIMEOUT, refusal));
        }
    }
    drop(socket);
    stopping.send_replace(());
    let _ = timeout(GRACE, stopping.closed()).await;
    open.shutdown().await;
}

async fn answer(
    mut client: UnixStream,
    http: http1::Builder,
    router: Router,
    mut stopping: watch::Receiver<()>,
) {
    let service = TowerToHyperService::new(router);
    let gone = hang_up(client.as_fd().try_clone_to_owned());
    let mut timed = TimeoutWriter::new(&mut client);
    timed.set_timeout(Some(IDLE_LIMIT));
    let mut connection = Box::pin(http.serve_connection(TokioIo::new(Box::pin(timed)), service));
    tokio::select! {
        biased;
        _ = &mut connection => drop(connection),
        Ok(()) = gone => return,
        _ = stopping.changed() => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
            return;
        }
    }
    // A refusal can come before the body. A client that is still sending that would get `EPIPE` from a
    // closed socket, and never read why.
    let _ = timeout(LINGER, tokio::io::copy(&mut client, &mut tokio::io::sink())).await;
}

/// Completes when the client has closed its socket. Hyper does not notice that while it holds bytes that came after a
/// request, such as a blank line.
async fn hang_up(socket: io::Result<OwnedFd>) -> io::Result<()> {
    // Nothing is ever urgent on it, so only its end completes this wait.
    UnixStream::from_std(socket?.into())?.ready(Interest::PRIORITY).await.map(drop)
}
