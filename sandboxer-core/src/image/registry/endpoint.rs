//! One repository of one registry or mirror: logging in, asking, and asking again.

use std::time::Duration;

use futures_util::StreamExt;
use oci_client::client::{BlobResponse, Client, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, OciErrorCode};
use oci_client::manifest as media;
use oci_client::secrets::RegistryAuth;
use oci_client::{Reference, RegistryOperation};
use sha2::{Digest as _, Sha256};

use super::login::{self, Login};
use super::settings::Place;
use crate::image::config::Descriptor;
use crate::image::name::Version;
use crate::image::{Digest, Name, damaged};
use crate::model::{format_duration, printable};
use crate::task::blocking;
use crate::{Error, ErrorCode, Result};

const MANIFEST_TYPES: [&str; 4] = [
    media::OCI_IMAGE_INDEX_MEDIA_TYPE,
    media::OCI_IMAGE_MEDIA_TYPE,
    media::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    media::IMAGE_MANIFEST_MEDIA_TYPE,
];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a registry may be silent, and how long it may take over an answer that is no blob.
const TIMEOUT: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 5;
/// Each later pause is twice as long.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A registry that asks for a longer wait is not waited for.
const MAX_PAUSE: Duration = Duration::from_secs(120);
/// As a list of exceptions to a proxy.
const EVERY_HOST: &str = "*,0.0.0.0/0,::/0";

pub struct Endpoint {
    client: Client,
    /// Its repository, with no particular tag.
    reference: Reference,
    scheme: &'static str,
    is_loopback: bool,
    login: Login,
}

impl Endpoint {
    pub async fn connect(place: &Place, name: &Name) -> Result<Self> {
        let secure = Self::new(place, name, ClientProtocol::Https).await?;
        // Silence, or a wrong certificate, from a host that may be plain is no reason to try again.
        if place.may_be_plain
            && matches!(within(secure.authenticate()).await, Err(Failure::RequestError(_)))
        {
            let plain = Self::new(place, name, ClientProtocol::Http).await?;
            return plain.log_in(place).await;
        }
        secure.log_in(place).await
    }

    async fn new(place: &Place, name: &Name, protocol: ClientProtocol) -> Result<Self> {
        let scheme = if protocol == ClientProtocol::Http { "http" } else { "https" };
        let is_loopback = place.is_loopback();
        let host = place.host.clone();
        // Both read files: the host's certificates, and its logins.
        let made = blocking(move |_| {
            // It fails only if the program has chosen one already.
            #[allow(deprecated, reason = "the other provider takes minutes to build")]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let client = Client::try_from(ClientConfig {
                protocol,
                connect_timeout: Some(CONNECT_TIMEOUT),
                read_timeout: Some(TIMEOUT),
                user_agent: concat!("sandboxer/", env!("CARGO_PKG_VERSION")),
                // As in Docker, the environment's proxies are not for the loopback. Naming one turns those off.
                http_proxy: is_loopback.then(|| "http://unused.invalid".into()),
                no_proxy: is_loopback.then(|| EVERY_HOST.into()),
                ..ClientConfig::default()
            });
            let client = client.map_err(|failure| {
                Error::new(ErrorCode::BackendUnavailable, causes(&failure))
                    .with_hint("install ca-certificates")
            });
            Ok((client?, login::find(&host)))
        });
        let (client, login) = made.await?;
        let repository = format!("{}{}", place.prefix, name.repository);
        let reference = Reference::with_tag(place.host.clone(), repository, "latest".into());
        Ok(Self { client, reference, scheme, is_loopback, login })
    }

    async fn authenticate(&self) -> Result<Option<String>, Failure> {
        self.client.auth(&self.reference, &self.login.auth, RegistryOperation::Pull).await
    }

    async fn log_in(self, place: &Place) -> Result<Self> {
        let mut attempts = Attempts::new(&self, String::new());
        while let Err(failure) = within(self.authenticate()).await {
            // The next place is tried sooner than a mirror that is down.
            if place.is_mirror && matches!(failure, Failure::RequestError(_)) {
                return Err(self.explain(failure));
            }
            attempts.after(failure).await?;
        }
        Ok(self)
    }

    pub async fn manifest(&self, version: &Version) -> Result<Vec<u8>> {
        let (registry, repository) =
            (self.reference.registry().into(), self.reference.repository().into());
        let (reference, last) = match version {
            Version::Tag(tag) => {
                (Reference::with_tag(registry, repository, tag.clone()), tag.clone())
            }
            Version::Digest(it) => {
                (Reference::with_digest(registry, repository, it.to_string()), it.to_string())
            }
        };
        let mut attempts =
            Attempts::new(self, format!("{}/manifests/{last}", self.reference.repository()));
        loop {
            match within(self.client.pull_manifest_raw(
                &reference,
                &self.login.auth,
                &MANIFEST_TYPES,
            ))
            .await
            {
                Ok((bytes, _)) => return Ok(bytes.into()),
                Err(failure) => attempts.after(failure).await?,
            }
        }
    }

    /// Gives `take` each piece of a blob, and its offset. After a break it goes on, or else starts over.
    pub async fn blob(
        &self,
        blob: &Descriptor,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let digest = blob.digest.to_string();
        let mut attempts =
            Attempts::new(self, format!("{}/blobs/{digest}", self.reference.repository()));
        let (mut offset, mut hasher) = (0, Sha256::new());
        while offset < blob.size {
            let asked =
                self.client.pull_blob_stream_partial(&self.reference, &*digest, offset, None);
            let mut stream = match within(asked).await {
                Ok(BlobResponse::Partial(stream)) => stream,
                Ok(BlobResponse::Full(stream)) => {
                    (offset, hasher) = (0, Sha256::new());
                    stream
                }
                Err(failure) => {
                    attempts.after(failure).await?;
                    continue;
                }
            };
            while offset < blob.size {
                let piece =
                    stream.next().await.unwrap_or(Err(std::io::ErrorKind::UnexpectedEof.into()));
                let piece = match piece {
                    Ok(piece) => piece,
                    Err(cut) => {
                        attempts.after(cut.into()).await?;
                        break;
                    }
                };
                take(offset, &piece)?;
                hasher.update(&piece);
                offset += piece.len() as u64;
            }
        }
        match Digest::from(hasher) {
            found if found == blob.digest => Ok(()),
            found => Err(damaged(format_args!("the blob {digest} has the digest {found}"))),
        }
    }

    /// The client drops the headers of a refusal, so this asks again for those alone.
    async fn retry_after(&self, path: &str) -> Option<Duration> {
        let mut http = reqwest::Client::builder().timeout(CONNECT_TIMEOUT);
        if self.is_loopback {
            http = http.no_proxy();
        }
        let url = format!("{}://{}/v2/{path}", self.scheme, self.reference.resolve_registry());
        let request = http.build().ok()?.head(url);
        let request = match (within(self.authenticate()).await, &self.login.auth) {
            (Ok(Some(token)), _) => request.bearer_auth(token),
            (_, RegistryAuth::Basic(user, password)) => request.basic_auth(user, Some(password)),
            _ => request,
        };
        let response = request.send().await.ok()?;
        let value = response.headers().get(reqwest::header::RETRY_AFTER)?.to_str().ok()?;
        let until_date = || {
            let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok()?;
            date.duration_since(jiff::Timestamp::now()).try_into().ok()
        };
        value.parse().ok().map(Duration::from_secs).or_else(until_date)
    }

    fn explain(&self, failure: Failure) -> Error {
        let host = self.reference.registry();
        let said = causes(&failure);
        match status(&failure) {
            Some(401 | 403) => {
                let message = format!("{host} has no such repository, or refuses it: {} ({said})", self.login.origin);
                Error::new(ErrorCode::PermissionDenied, message)
                    .with_hint(format!("check the name; a private image needs `docker login {host}` or `podman login {host}`"))
            }
            Some(404) => Error::new(ErrorCode::ImageNotFound, format!("{host} does not have it ({said})"))
                .with_hint("check the image's name and its tag"),
            Some(429) => Error::new(ErrorCode::ResourceExhausted, format!("{host} limits the rate of pulls ({said})"))
                .with_hint("try again later, log in, or name a mirror in registries.toml"),
            _ if matches!(failure, Failure::DigestError(_)) => damaged(said),
            _ if matches!(failure, Failure::IoError(_)) => {
                Error::new(ErrorCode::BackendFailed, format!("a download from {host} was cut short: {said}"))
            }
            _ => Error::new(ErrorCode::BackendFailed, format!("cannot use {host}: {said}")).with_hint(
                "a proxy is named in HTTPS_PROXY, a private authority in SSL_CERT_FILE, and plain HTTP in registries.toml",
            ),
        }
    }
}

/// The tries at one request.
struct Attempts<'a> {
    endpoint: &'a Endpoint,
    /// Below `/v2/`.
    path: String,
    failed: u32,
}

impl<'a> Attempts<'a> {
    fn new(endpoint: &'a Endpoint, path: String) -> Self {
        Self { endpoint, path, failed: 0 }
    }

    /// Waits until the next try is due, or fails if there is to be none.
    async fn after(&mut self, failure: Failure) -> Result<()> {
        let mut pause = FIRST_PAUSE * (1 << self.failed);
        self.failed += 1;
        let may_pass = match status(&failure) {
            Some(status) => matches!(status, 408 | 429 | 500..),
            None => matches!(failure, Failure::RequestError(_) | Failure::IoError(_)),
        };
        if !may_pass || self.failed == ATTEMPTS {
            return Err(self.endpoint.explain(failure));
        }
        if matches!(status(&failure), Some(429 | 503)) {
            pause = self.endpoint.retry_after(&self.path).await.unwrap_or(4 * pause).max(pause);
        }
        if pause > MAX_PAUSE {
            let wait = format_duration(Duration::from_secs(pause.as_secs().min(u32::MAX.into())));
            return Err(self
                .endpoint
                .explain(failure)
                .because(&format!("it can be tried again in {wait}")));
        }
        tracing::info!(?pause, cause = causes(&failure), "the registry will be asked again");
        tokio::time::sleep(pause).await;
        Ok(())
    }
}

async fn within<T>(request: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    tokio::time::timeout(TIMEOUT, request).await.map_err(std::io::Error::from)?
}

/// The HTTP status that a failure stands for.
fn status(failure: &Failure) -> Option<u16> {
    use OciErrorCode::*;
    match failure {
        Failure::ServerError { code, .. } => Some(*code),
        Failure::RequestError(error) => error.status().map(Into::into),
        Failure::UnauthorizedError { .. } => Some(401),
        Failure::AuthenticationFailure(said)
            if said.to_lowercase().replace(' ', "").contains("toomanyrequests") =>
        {
            Some(429)
        }
        Failure::AuthenticationFailure(_) => Some(401),
        Failure::RegistryError { envelope, .. } => match envelope.errors.first()?.code {
            Unauthorized | Denied => Some(403),
            BlobUnknown | ManifestUnknown | NameUnknown | NotFound => Some(404),
            Toomanyrequests => Some(429),
            _ => None,
        },
        _ => None,
    }
}

/// What a failure and its sources say, with no URL's query, which may hold a signature.
fn causes(failure: &Failure) -> String {
    let chain =
        std::iter::successors(Some(failure as &dyn std::error::Error), |error| error.source());
    let mut causes: Vec<_> = chain.map(ToString::to_string).collect();
    causes.dedup();
    let text = causes.join(": ");
    let words = text.split_whitespace().map(|word| word.split('?').next().unwrap_or_default());
    printable(&words.collect::<Vec<_>>().join(" ").chars().take(500).collect::<String>())
}
