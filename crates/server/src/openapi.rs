//! A router that writes its own OpenAPI document, so that no route can be missing from it.

use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodRouter, delete, get, post};
use utoipa::ToSchema;
use utoipa::openapi::path::{OperationBuilder, ParameterBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{
    ComponentsBuilder, Content, HttpMethod, InfoBuilder, Object, OpenApiBuilder, Paths, Ref, RefOr,
    Required, ResponseBuilder, Schema, SecurityRequirement, Server, Type,
};

use crate::admission;
use crate::app::AppState;
use crate::error::ErrorResponse;
use crate::http::auth::OPEN_PATHS;
use crate::protocols::Endpoint;
use crate::protocols::anthropic::{AnthropicErrorResponse, is_anthropic_path};
use crate::request::body::NamedSchemas;
use crate::response::json::to_json;

const JSON: &str = "application/json";
const DESCRIPTION: &str = "OpenAI's and Anthropic's protocols, with vLLM's extensions. In a \
    request, null means absent. A field that is not listed is rejected, or named in the \
    response's x-tokenmill-ignored-fields header.";

#[derive(Default)]
pub struct ApiRouter {
    router: Router<Arc<AppState>>,
    paths: Paths,
    components: NamedSchemas,
}

/// Adds a type's schema, and those that it refers to. Gives a reference to it.
pub fn component<T: ToSchema>(components: &mut NamedSchemas) -> RefOr<Schema> {
    components.push((T::name().into(), T::schema()));
    T::schemas(components);
    Ref::from_schema_name(T::name()).into()
}

impl ApiRouter {
    /// Adds a POST route, under one path or several.
    pub fn post<E: Endpoint>(mut self, paths: &[&str], summary: &str) -> Self {
        let body = RequestBodyBuilder::new()
            .required(Some(Required::True))
            .content(
                JSON,
                Content::new(Some(E::body_schema(&mut self.components))),
            );
        let mut response = if E::IS_PLAIN_TEXT {
            ResponseBuilder::new()
                .description("A confirmation")
                .content("text/plain", Content::default())
        } else {
            self.json_response::<E::Response>("The response")
        };
        if E::CAN_STREAM {
            response = response.content("text/event-stream", Content::default());
        }
        let operation = OperationBuilder::new()
            .summary(Some(summary))
            .request_body(Some(body.build()))
            .response("200", response)
            .build();
        let handler = |State(app), request: Request| admission::handle::<E>(app, request);
        for path in paths {
            self = self.route(
                HttpMethod::Post,
                path,
                post(handler),
                operation.clone().into(),
            );
        }
        self
    }

    /// Adds a POST route that takes boolean query parameters and no body, and returns an `R`.
    pub fn post_query<R: ToSchema, T: 'static>(
        mut self,
        path: &str,
        summary: &str,
        parameters: &[&str],
        handler: impl Handler<T, Arc<AppState>>,
    ) -> Self {
        let mut operation = self.json_operation::<R>(summary);
        for &name in parameters {
            let parameter = ParameterBuilder::new()
                .name(name)
                .parameter_in(ParameterIn::Query)
                .required(Required::False)
                .schema(Some(Object::with_type(Type::Boolean)));
            operation = operation.parameter(parameter);
        }
        self.route(HttpMethod::Post, path, post(handler), operation)
    }

    /// Describes an operation that answers with an `R` as JSON.
    fn json_operation<R: ToSchema>(&mut self, summary: &str) -> OperationBuilder {
        let response = self.json_response::<R>("The response");
        OperationBuilder::new()
            .summary(Some(summary))
            .response("200", response)
    }

    /// Adds a GET route whose handler returns an `R` as JSON.
    pub fn get_json<R: ToSchema, T: 'static>(
        mut self,
        path: &str,
        summary: &str,
        handler: impl Handler<T, Arc<AppState>>,
    ) -> Self {
        let operation = self.json_operation::<R>(summary);
        self.route(HttpMethod::Get, path, get(handler), operation)
    }

    /// Adds a DELETE route whose handler returns an `R` as JSON.
    pub fn delete_json<R: ToSchema, T: 'static>(
        mut self,
        path: &str,
        summary: &str,
        handler: impl Handler<T, Arc<AppState>>,
    ) -> Self {
        let operation = self.json_operation::<R>(summary);
        self.route(HttpMethod::Delete, path, delete(handler), operation)
    }

    /// Adds a GET route whose response has another content type, or no body.
    pub fn get<T: 'static>(
        self,
        path: &str,
        summary: &str,
        content_type: Option<&str>,
        handler: impl Handler<T, Arc<AppState>>,
    ) -> Self {
        let mut response = ResponseBuilder::new().description("The response");
        if let Some(content_type) = content_type {
            response = response.content(content_type, Content::default());
        }
        let operation = OperationBuilder::new()
            .summary(Some(summary))
            .response("200", response);
        self.route(HttpMethod::Get, path, get(handler), operation)
    }

    /// Adds a POST route whose request and response have no body.
    pub fn post_empty<T: 'static>(
        self,
        path: &str,
        summary: &str,
        handler: impl Handler<T, Arc<AppState>>,
    ) -> Self {
        let operation = OperationBuilder::new()
            .summary(Some(summary))
            .response("200", ResponseBuilder::new().description("The response"));
        self.route(HttpMethod::Post, path, post(handler), operation)
    }

    fn json_response<R: ToSchema>(&mut self, description: &str) -> ResponseBuilder {
        let content = Content::new(Some(component::<R>(&mut self.components)));
        ResponseBuilder::new()
            .description(description)
            .content(JSON, content)
    }

    fn route(
        mut self,
        method: HttpMethod,
        path: &str,
        handler: MethodRouter<Arc<AppState>>,
        mut operation: OperationBuilder,
    ) -> Self {
        let description = "An error. A 429 or 503 has a Retry-After header.";
        let error = if is_anthropic_path(path) {
            self.json_response::<AnthropicErrorResponse>(description)
        } else {
            self.json_response::<ErrorResponse>(description)
        };
        operation = operation.response("default", error);
        if OPEN_PATHS.contains(&path) {
            operation = operation.securities(Some([]));
        }
        // OpenAPI has no syntax for axum's wildcard.
        let documented_path = path.replace("{*", "{");
        if let Some(name) = documented_path.split(['{', '}']).nth(1) {
            let parameter = ParameterBuilder::new()
                .name(name)
                .parameter_in(ParameterIn::Path)
                .required(Required::True)
                .schema(Some(Object::with_type(Type::String)));
            operation = operation.parameter(parameter);
        }
        self.paths
            .add_path_operation(documented_path, vec![method], operation);
        self.router = self.router.route(path, handler);
        self
    }

    /// The routes, and their document at `path`.
    pub fn with_document(self, path: &str, root_path: &str) -> Router<Arc<AppState>> {
        let info = InfoBuilder::new()
            .title("tokenmill")
            .version(env!("CARGO_PKG_VERSION"))
            .description(Some(DESCRIPTION));
        let key_header = ApiKey::Header(ApiKeyValue::new("x-api-key"));
        let components = ComponentsBuilder::new()
            .schemas_from_iter(self.components)
            .security_scheme(
                "bearer",
                SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)),
            )
            .security_scheme("key", SecurityScheme::ApiKey(key_header));
        let scheme = |name| SecurityRequirement::new(name, Vec::<String>::new());
        // The empty requirement is for a server that has no key.
        let security = [
            SecurityRequirement::default(),
            scheme("bearer"),
            scheme("key"),
        ];
        let document = OpenApiBuilder::new()
            .info(info)
            .servers((!root_path.is_empty()).then(|| [Server::new(root_path)]))
            .paths(self.paths)
            .components(Some(components.build()))
            .security(Some(security))
            .build();
        let json = Bytes::from(to_json(&document));
        self.router.route(path, get(([(CONTENT_TYPE, JSON)], json)))
    }
}
