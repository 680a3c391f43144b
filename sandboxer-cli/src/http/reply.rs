//! A handler's result, as a response and as a schema.

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Value, json};

pub const JSON: &str = "application/json";

/// What a handler gives.
pub trait Reply {
    /// Its media types, each with its schema.
    fn content(schemas: &mut SchemaGenerator) -> Value;
    fn respond(self) -> Response;
}

impl<T: Serialize + JsonSchema> Reply for T {
    fn content(schemas: &mut SchemaGenerator) -> Value {
        json!({ JSON: { "schema": schemas.subschema_for::<T>() } })
    }

    fn respond(self) -> Response {
        json(&self)
    }
}

pub fn json(value: &impl Serialize) -> Response {
    ([(CONTENT_TYPE, JSON)], serde_json::to_vec(value).unwrap_or_default()).into_response()
}
