//! One table makes both the router and the OpenAPI document, from the types of each handler.

use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{Method, StatusCode};
use axum::routing::{MethodFilter, get, on};
use sandboxer_core::{Error, ErrorCode, Identity, Result, Sandbox, SandboxId};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::body;
use super::owner::Owner;
use super::refusal::Refusal;
use super::reply::{self, JSON, Reply};

const DOCUMENT: &str = "/v1/openapi.json";

/// A request, whose token is right if its path names a sandbox.
pub struct Call {
    pub owner: Arc<Owner>,
    id: Option<SandboxId>,
    /// The path's parameter after the id, if it has one.
    pub snapshot_id: String,
}

impl Call {
    pub fn id(&self) -> Result<&SandboxId> {
        self.id
            .as_ref()
            .ok_or_else(|| Error::new(ErrorCode::Internal, "the route names no sandbox"))
    }

    pub fn attach(&self, identity: Identity) -> Result<Sandbox> {
        self.owner.attach(self.id()?, identity)
    }
}

pub struct Table {
    router: Router<Arc<Owner>>,
    paths: Value,
    /// A type can differ between a request, where a field has a default, and a response.
    requests: SchemaGenerator,
    responses: SchemaGenerator,
}

impl Table {
    pub fn new() -> Self {
        let settings = || {
            SchemaSettings::draft2020_12()
                .with(|it| it.definitions_path = "/components/schemas".into())
        };
        let requests = settings().for_deserialize().into_generator();
        let responses = settings().for_serialize().into_generator();
        Self { router: Router::new(), paths: json!({}), requests, responses }
    }

    /// Only a `POST` has a body. The others take `()`.
    pub fn route<In, Out, F>(
        mut self,
        method: Method,
        path: &str,
        summary: &str,
        handler: fn(Call, In) -> F,
    ) -> Self
    where
        In: DeserializeOwned + JsonSchema + Send + 'static,
        Out: Reply,
        F: Future<Output = Result<Out, Refusal>> + Send + 'static,
    {
        let names: Vec<_> =
            path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')).collect();
        let parameter = |name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } });
        let mut operation = json!({
            "summary": summary,
            "parameters": names.iter().map(parameter).collect::<Value>(),
            "security": if names.is_empty() { json!([]) } else { json!([{ "token": [] }]) },
            "responses": {
                "200": { "description": "It is done.", "content": Out::content(&mut self.responses) },
                "default": { "description": "A refusal or a failure.", "content": Refusal::content(&mut self.responses) },
            },
        });
        if method == Method::POST {
            let schema = self.requests.subschema_for::<In>();
            operation["requestBody"] =
                json!({ "required": true, "content": { JSON: { "schema": schema } } });
        }
        self.paths[path][method.as_str().to_lowercase()] = operation;

        let answer = async move |State(owner): State<Arc<Owner>>, request: Request| {
            let (call, body) = admit(owner, request).await?;
            let max_bytes =
                if call.id.is_some() { body::MAX_BYTES } else { body::MAX_BYTES_WITH_NO_TOKEN };
            let input = body::parse(body, max_bytes).await?;
            handler(call, input).await.map(Reply::respond)
        };
        let filter = MethodFilter::try_from(method).unwrap_or(MethodFilter::POST);
        Self { router: self.router.route(path, on(filter, answer)), ..self }
    }

    pub fn into_router(mut self, owner: Arc<Owner>) -> Router {
        let mut schemas = self.responses.take_definitions(true);
        schemas.extend(self.requests.take_definitions(true));
        let itself = json!({ "description": "The document.", "content": { JSON: { "schema": { "type": "object" } } } });
        self.paths[DOCUMENT]["get"] =
            json!({ "summary": "This document", "responses": { "200": itself } });
        let document = json!({
            "openapi": "3.1.0",
            "info": { "title": "sandboxer", "version": env!("CARGO_PKG_VERSION") },
            "paths": self.paths,
            "components": { "schemas": schemas, "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
        });
        let stray = |status, what: &str| {
            let error = Error::new(ErrorCode::InvalidRequest, what)
                .with_hint(format!("GET {DOCUMENT} lists them"));
            Refusal::from(error).with_status(status)
        };
        self.router
            .route(DOCUMENT, get(async move || reply::json(&document)))
            .fallback(async move || stray(StatusCode::NOT_FOUND, "there is no such route"))
            .method_not_allowed_fallback(async move || {
                stray(StatusCode::METHOD_NOT_ALLOWED, "the route has no such method")
            })
            .with_state(owner)
    }
}

/// Checks the token before any of the body is read.
async fn admit(owner: Arc<Owner>, request: Request) -> Result<(Call, Option<Body>)> {
    let (mut head, body) = request.into_parts();
    let mut values: Vec<String> = match RawPathParams::from_request_parts(&mut head, &()).await {
        Ok(parameters) => parameters.iter().map(|(_, value)| value.into()).collect(),
        // It is not UTF-8, and so no sandbox's id.
        Err(_) => vec![String::new()],
    };
    let credentials =
        head.headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let token = credentials
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
        .unwrap_or_default()
        .1;
    let id = values.first().map(|id| owner.authenticate(id, token)).transpose()?;
    let call = Call { owner, id, snapshot_id: values.pop().unwrap_or_default() };
    Ok((call, (head.method == Method::POST).then_some(body)))
}
