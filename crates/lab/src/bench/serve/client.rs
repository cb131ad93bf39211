//! The HTTP client of `bench serve`: it sends a streaming request, and records when each token
//! arrives.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use ops::{Error, Result, bail, error};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use ureq::{Agent, Body, RequestBuilder};

pub struct BenchClient {
    base_url: String,
    endpoint: String,
    headers: Vec<(String, String)>,
    /// Sent with every request. Without a `model`, the server's first is used.
    pub(super) fields: Map<String, Value>,
    agent: Agent,
}

pub struct RequestTiming {
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    /// Seconds from the request to each chunk that has a token. Never empty.
    pub token_times: Vec<f64>,
}

impl BenchClient {
    pub fn new(
        base_url: &str,
        endpoint: String,
        headers: Vec<(String, String)>,
        fields: Map<String, Value>,
    ) -> Self {
        let agent = checkpoint::http_client()
            .proxy(None)
            .timeout_connect(Some(Duration::from_secs(30)))
            .input_buffer_size(16 << 10)
            .output_buffer_size(16 << 10);
        let base_url = base_url.trim_end_matches('/').trim_end_matches("/v1");
        Self {
            base_url: base_url.into(),
            endpoint,
            headers,
            fields,
            agent: agent.build().into(),
        }
    }

    pub(super) fn is_chat(&self) -> bool {
        self.endpoint.ends_with("chat/completions")
    }

    fn request_error(&self, route: &str, cause: impl std::fmt::Display) -> Error {
        error!(
            "bench-failed",
            "{}{route} failed ({cause}); check that the server is up, and --base-url or --host \
             and --port",
            self.base_url
        )
    }

    fn send(&self, route: &str, body: Option<Value>) -> Result<Body> {
        let url = format!("{}{route}", self.base_url);
        let reply = match body {
            Some(body) => self
                .with_headers(self.agent.post(url))
                .content_type("application/json")
                .send(body.to_string()),
            None => self.with_headers(self.agent.get(url)).call(),
        };
        let mut reply = reply.map_err(|cause| self.request_error(route, cause))?;
        if reply.status() != 200 {
            let status = reply.status();
            let mut text = reply.body_mut().read_to_string().unwrap_or_default();
            // Some servers echo the API key that they reject.
            for (_, value) in &self.headers {
                let key = value.rsplit(' ').next().unwrap_or_default();
                if key.len() > 3 {
                    text = text.replace(key, "***");
                }
            }
            bail!(
                "bench-failed",
                "{route} answered {status}: {:.400}",
                text.replace(char::is_control, " ")
            );
        }
        Ok(reply.into_body())
    }

    fn with_headers<B>(&self, mut request: RequestBuilder<B>) -> RequestBuilder<B> {
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        request
    }

    pub(super) fn fetch_json(&self, route: &str, body: Option<Value>) -> Result<Value> {
        let reply = BufReader::new(self.send(route, body)?.into_reader());
        serde_json::from_reader(reply).map_err(|cause| self.request_error(route, cause))
    }

    /// Asks the server for its first model, unless one was given.
    pub(super) fn resolve_model(&mut self) -> Result<()> {
        if !self.fields.contains_key("model") {
            let model = self.fetch_json("/v1/models", None)?["data"][0]["id"].clone();
            self.fields.insert("model".into(), model);
        }
        Ok(())
    }

    pub(super) fn time(&self, request: &Value) -> Result<RequestTiming> {
        let mut body = request.clone();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        for (key, value) in &self.fields {
            body[key] = value.clone();
        }
        let start = Instant::now();
        let mut token_times = Vec::new();
        let mut usage = Value::Null;
        let stream = BufReader::new(self.send(&self.endpoint, Some(body))?.into_reader());
        for line in stream.lines() {
            let line = line.map_err(|cause| self.request_error(&self.endpoint, cause))?;
            let Some(Ok(chunk)) = line.strip_prefix("data:").map(str::parse::<Value>) else {
                continue;
            };
            if let Some(error) = chunk.get("error") {
                bail!(
                    "bench-failed",
                    "a stream ended with {:.400}",
                    error.to_string()
                );
            }
            if has_token(&chunk["choices"][0]) {
                token_times.push(start.elapsed().as_secs_f64());
            }
            if chunk["usage"].is_object() {
                usage = chunk["usage"].clone();
            }
        }
        match serde_json::from_value::<TokenCounts>(usage) {
            Ok(counts) if !token_times.is_empty() => Ok(RequestTiming {
                prompt_tokens: counts.prompt_tokens,
                output_tokens: counts.completion_tokens,
                token_times,
            }),
            _ => bail!(
                "bench-failed",
                "a stream ended without tokens or without their count; check --endpoint"
            ),
        }
    }
}

/// The `usage` of a reply.
#[derive(Deserialize)]
struct TokenCounts {
    prompt_tokens: usize,
    completion_tokens: usize,
}

/// False for a chunk with no choice, and for a chat's first chunk, which only names the role.
fn has_token(choice: &Value) -> bool {
    let delta = &choice["delta"];
    let is_role_only =
        delta["role"].is_string() && delta["content"].as_str().is_none_or(str::is_empty);
    choice.is_object() && !is_role_only
}
