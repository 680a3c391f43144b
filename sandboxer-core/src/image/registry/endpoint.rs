//! One repository of one registry or mirror: logging in, asking, and asking again.

use std::io;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::{ACCEPT, HeaderName, RANGE, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use sha2::{Digest as _, Sha256};

use super::failure::{Failure, read_whole};
use super::login::{self, Login};
use super::settings::Place;
use crate::image::config::{Descriptor, MAX_DOCUMENT};
use crate::image::name::Version;
use crate::image::{Digest, Name, damaged};
use crate::model::format_duration;
use crate::task::blocking;
use crate::{Error, ErrorCode, Result};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
/// The most that the answer with a token may hold.
const MAX_GRANT: u64 = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a registry may be silent, and how long it may take over an answer that is no blob.
const TIMEOUT: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 5;
/// Each later pause is twice as long.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A registry that asks for a longer wait is not waited for.
const MAX_PAUSE: Duration = Duration::from_secs(120);

pub struct Endpoint {
    client: Client,
    /// As the user knows it.
    host: String,
    /// It ends with `/v2/`.
    base: Url,
    repository: String,
    login: Login,
    authorization: Mutex<Authorization>,
}

/// What goes with each request, since the registry has asked for it.
#[derive(Clone)]
enum Authorization {
    None,
    Password,
    Token(String),
}

/// The answer of a token service, which may use either name.
#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Endpoint {
    pub async fn connect(place: &Place, name: &Name) -> Result<Self> {
        let mut endpoint = Self::new(place, name).await?;
        let mut attempts = Attempts::default();
        let mut greeted = within(endpoint.greet()).await;
        // Silence, or a wrong certificate, from a host that may be plain is no reason to try again.
        if place.may_be_plain && matches!(greeted, Err(Failure::Unanswered(_))) {
            endpoint.base = base_url("http", &place.host)?;
            greeted = within(endpoint.greet()).await;
        }
        while let Err(failure) = greeted {
            // The next place is tried sooner than a mirror that is down.
            if place.is_mirror && matches!(failure, Failure::Unanswered(_)) {
                return Err(endpoint.explain(failure));
            }
            attempts.after(failure, &endpoint).await?;
            greeted = within(endpoint.greet()).await;
        }
        Ok(endpoint)
    }

    async fn new(place: &Place, name: &Name) -> Result<Self> {
        let is_loopback = place.is_loopback();
        let host = place.host.clone();
        // Both read files: the host's certificates, and its logins.
        let made = blocking(move |_| Ok((new_client(is_loopback)?, login::find(&host))));
        let (client, login) = made.await?;
        Ok(Self {
            client,
            host: place.host.clone(),
            base: base_url("https", &place.host)?,
            repository: format!("{}{}", place.prefix, name.repository),
            login,
            authorization: Mutex::new(Authorization::None),
        })
    }

    /// Finds out whether the registry answers, and logs in if it asks for that.
    async fn greet(&self) -> Result<(), Failure> {
        let response = send(self.client.get(self.base.clone())).await?;
        self.meet_challenge(&response).await.map(drop)
    }

    /// Gets what an answer asks to be sent in future. Says whether there is anything.
    async fn meet_challenge(&self, response: &Response) -> Result<bool, Failure> {
        // A host that a redirect has led to must not say where the password goes.
        if response.url().origin() != self.base.origin() {
            return Ok(false);
        }
        let is_asked = response.headers().contains_key(WWW_AUTHENTICATE);
        let authorization = match self.find_token_url(response) {
            Some(url) => Authorization::Token(self.token(url).await?),
            None if is_asked && self.login.account.is_some() => Authorization::Password,
            None => return Ok(false),
        };
        *self.authorization.lock().unwrap_or_else(PoisonError::into_inner) = authorization;
        Ok(true)
    }

    fn find_token_url(&self, response: &Response) -> Option<Url> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE);
        let texts = headers.iter().filter_map(|it| it.to_str().ok());
        let mut challenges = texts.flat_map(ChallengeParser::new).flatten();
        challenges.find_map(|challenge| self.token_url(&challenge))
    }

    fn token_url(&self, challenge: &ChallengeRef) -> Option<Url> {
        if !challenge.scheme.eq_ignore_ascii_case("bearer") {
            return None;
        }
        let parameter = |wanted: &str| {
            let found = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let mut url = Url::parse(&parameter("realm")?).ok()?;
        url.query_pairs_mut().append_pair("scope", &format!("repository:{}:pull", self.repository));
        if let Some(service) = parameter("service") {
            url.query_pairs_mut().append_pair("service", &service);
        }
        Some(url)
    }

    async fn token(&self, url: Url) -> Result<String, Failure> {
        let response = send(self.with_password(self.client.get(url))).await?;
        if response.status() != StatusCode::OK {
            return Err(Failure::refusal(response).await);
        }
        let body = read_whole(response, MAX_GRANT, "the registry's token").await?;
        let grant = serde_json::from_slice::<Grant>(&body).ok();
        let mut tokens = grant.into_iter().flat_map(|it| [it.token, it.access_token]).flatten();
        let token = tokens.find(|it| !it.is_empty() && !it.contains(char::is_control));
        token.ok_or_else(|| {
            let message = format!("the token service of {} gave no usable token", self.host);
            Failure::Unusable(Error::new(ErrorCode::BackendFailed, message))
        })
    }

    fn with_password(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.login.account {
            Some((user, password)) => request.basic_auth(user, Some(password)),
            None => request,
        }
    }

    fn request(&self, path: &str) -> RequestBuilder {
        let request = self.client.get(format!("{}{}/{path}", self.base, self.repository));
        match self.authorization.lock().unwrap_or_else(PoisonError::into_inner).clone() {
            Authorization::None => request,
            Authorization::Password => self.with_password(request),
            Authorization::Token(token) => request.bearer_auth(token),
        }
    }

    /// Asks for a path of the repository, with one header.
    async fn get(&self, path: &str, name: HeaderName, value: &str) -> Result<Response, Failure> {
        let ask = || send(self.request(path).header(&name, value));
        let mut response = ask().await?;
        // A token may expire in the middle of a pull.
        if response.status() == StatusCode::UNAUTHORIZED && self.meet_challenge(&response).await? {
            response = ask().await?;
        }
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            _ => Err(Failure::refusal(response).await),
        }
    }

    pub async fn manifest(&self, version: &Version) -> Result<Vec<u8>> {
        let path = match version {
            Version::Tag(tag) => format!("manifests/{tag}"),
            Version::Digest(digest) => format!("manifests/{digest}"),
        };
        let mut attempts = Attempts::default();
        loop {
            match within(self.try_manifest(&path)).await {
                Ok(bytes) => return Ok(bytes),
                Err(failure) => attempts.after(failure, self).await?,
            }
        }
    }

    async fn try_manifest(&self, path: &str) -> Result<Vec<u8>, Failure> {
        let response = self.get(path, ACCEPT, MANIFEST_TYPES).await?;
        let header = response.headers().get("docker-content-digest");
        let claimed = header.and_then(|it| Digest::parse(it.to_str().ok()?));
        let bytes = read_whole(response, MAX_DOCUMENT, "its manifest").await?;
        let found = Digest::of(&bytes);
        match claimed {
            Some(claimed) if claimed != found => {
                let cause = format!("the manifest {claimed} has the digest {found}");
                Err(Failure::Unusable(damaged(cause)))
            }
            _ => Ok(bytes),
        }
    }

    /// Gives `take` each piece of a blob, and its offset. After a break it goes on, or else starts over.
    pub async fn blob(
        &self,
        blob: &Descriptor,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let digest = &blob.digest;
        let path = format!("blobs/{digest}");
        let mut attempts = Attempts::default();
        let (mut offset, mut hasher) = (0, Sha256::new());
        while offset < blob.size {
            let range = format!("bytes={offset}-");
            let mut response = match within(self.get(&path, RANGE, &range)).await {
                Ok(response) => response,
                Err(failure) => {
                    attempts.after(failure, self).await?;
                    continue;
                }
            };
            if response.status() != StatusCode::PARTIAL_CONTENT {
                (offset, hasher) = (0, Sha256::new());
            }
            while offset < blob.size {
                let piece = response.chunk().await.map_err(io::Error::other);
                let piece = match piece.and_then(|it| it.ok_or(io::ErrorKind::UnexpectedEof.into()))
                {
                    Ok(piece) => piece,
                    Err(cut) => {
                        attempts.after(Failure::Cut(cut), self).await?;
                        break;
                    }
                };
                take(offset, &piece)?;
                hasher.update(&piece);
                offset += piece.len() as u64;
            }
        }
        match Digest::from(hasher) {
            found if found == *digest => Ok(()),
            found => Err(damaged(format_args!("the blob {digest} has the digest {found}"))),
        }
    }

    fn explain(&self, failure: Failure) -> Error {
        let host = &self.host;
        let said = failure.to_string();
        match (failure.status(), failure) {
            (Some(401 | 403), _) => {
                let message = format!("{host} has no such repository, or refuses it: {} ({said})", self.login.origin);
                Error::new(ErrorCode::PermissionDenied, message)
                    .with_hint(format!("check the name; a private image needs `docker login {host}` or `podman login {host}`"))
            }
            (Some(404), _) => Error::new(ErrorCode::ImageNotFound, format!("{host} does not have it ({said})"))
                .with_hint("check the image's name and its tag"),
            (Some(429), _) => Error::new(ErrorCode::ResourceExhausted, format!("{host} limits the rate of pulls ({said})"))
                .with_hint("try again later, log in, or name a mirror in registries.toml"),
            (_, Failure::Unusable(error)) => error,
            (_, Failure::Cut(_)) => {
                Error::new(ErrorCode::BackendFailed, format!("a download from {host} was cut short: {said}"))
            }
            _ => Error::new(ErrorCode::BackendFailed, format!("cannot use {host}: {said}")).with_hint(
                "a proxy is named in HTTPS_PROXY, a private authority in SSL_CERT_FILE, and plain HTTP in registries.toml",
            ),
        }
    }
}

/// The tries at one request.
#[derive(Default)]
struct Attempts {
    failed: u32,
}

impl Attempts {
    /// Waits until the next try is due, or fails if there is to be none.
    async fn after(&mut self, failure: Failure, endpoint: &Endpoint) -> Result<()> {
        let mut pause = FIRST_PAUSE * (1 << self.failed);
        self.failed += 1;
        if !failure.may_pass() || self.failed == ATTEMPTS {
            return Err(endpoint.explain(failure));
        }
        if let Failure::Refused { status, retry_after, .. } = &failure
            && matches!(status.as_u16(), 429 | 503)
        {
            pause = retry_after.unwrap_or(4 * pause).max(pause);
        }
        if pause > MAX_PAUSE {
            let wait = format_duration(Duration::from_secs(pause.as_secs().min(u32::MAX.into())));
            return Err(endpoint
                .explain(failure)
                .because(&format!("it can be tried again in {wait}")));
        }
        tracing::info!(?pause, cause = %failure, "the registry will be asked again");
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

fn new_client(is_loopback: bool) -> Result<Client> {
    // It fails only if the program has chosen one already.
    #[allow(deprecated, reason = "the other provider takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(TIMEOUT)
        .user_agent(concat!("sandboxer/", env!("CARGO_PKG_VERSION")));
    // As in Docker, the environment's proxies are not for the loopback.
    if is_loopback {
        builder = builder.no_proxy();
    }
    builder.build().map_err(|error| {
        Error::new(ErrorCode::BackendUnavailable, Failure::Unanswered(error).to_string())
            .with_hint("install ca-certificates")
    })
}

fn base_url(scheme: &str, host: &str) -> Result<Url> {
    let server = if host == "docker.io" { "index.docker.io" } else { host };
    Url::parse(&format!("{scheme}://{server}/v2/"))
        .map_err(|error| Error::invalid(format!("{host:?} is no registry's address: {error}")))
}

async fn send(request: RequestBuilder) -> Result<Response, Failure> {
    request.send().await.map_err(Failure::Unanswered)
}

async fn within<T>(request: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    tokio::time::timeout(TIMEOUT, request).await.map_err(|late| Failure::Cut(late.into()))?
}
