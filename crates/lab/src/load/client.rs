//! Sends one streamed request, and notes when each part of its reply comes.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use ops::{Error, Result, bail, error};
use serde_json::{Map, Value, json};
use ureq::{Agent, Body};

pub struct Client {
    base_url: String,
    endpoint: String,
    headers: Vec<(String, String)>,
    /// Sent with every request. Without a `model`, the server's first is used.
    pub(super) fields: Map<String, Value>,
    agent: Agent,
}

pub struct Timing {
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    /// Seconds from the request to each chunk with a token.
    pub arrivals: Vec<f64>,
}

impl Client {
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
        Self {
            base_url: base_url
                .trim_end_matches('/')
                .trim_end_matches("/v1")
                .into(),
            endpoint,
            headers,
            fields,
            agent: agent.build().into(),
        }
    }

    pub(super) fn is_chat(&self) -> bool {
        self.endpoint.ends_with("chat/completions")
    }

    fn failure(&self, route: &str, cause: impl std::fmt::Display) -> Error {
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
        let mut reply = reply.map_err(|cause| self.failure(route, cause))?;
        if reply.status() != 200 {
            let status = reply.status();
            let text = reply.body_mut().read_to_string().unwrap_or_default();
            // Some servers repeat the key that they refuse.
            let keys = self
                .headers
                .iter()
                .filter_map(|(_, value)| value.rsplit(' ').next())
                .filter(|key| key.len() > 3);
            let text = keys.fold(text, |text, key| text.replace(key, "***"));
            bail!(
                "bench-failed",
                "{route} answered {status}: {:.400}",
                text.replace(char::is_control, " ")
            );
        }
        Ok(reply.into_body())
    }

    fn with_headers<B>(&self, request: ureq::RequestBuilder<B>) -> ureq::RequestBuilder<B> {
        self.headers.iter().fold(request, |request, (name, value)| {
            request.header(name, value)
        })
    }

    pub(super) fn call(&self, route: &str, body: Option<Value>) -> Result<Value> {
        serde_json::from_reader(BufReader::new(self.send(route, body)?.into_reader()))
            .map_err(|cause| self.failure(route, cause))
    }

    pub(super) fn find_model(&mut self) -> Result<()> {
        if !self.fields.contains_key("model") {
            let model = self.call("/v1/models", None)?["data"][0]["id"].clone();
            self.fields.insert("model".into(), model);
        }
        Ok(())
    }

    pub(super) fn time(&self, request: &Value) -> Result<Timing> {
        let mut body = request.clone();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        self.fields
            .iter()
            .for_each(|(key, value)| body[key] = value.clone());
        let began = Instant::now();
        let mut arrivals = Vec::new();
        let mut usage = Value::Null;
        for line in BufReader::new(self.send(&self.endpoint, Some(body))?.into_reader()).lines() {
            let line = line.map_err(|cause| self.failure(&self.endpoint, cause))?;
            let Some(chunk) = line
                .strip_prefix("data:")
                .and_then(|data| data.parse::<Value>().ok())
            else {
                continue;
            };
            if let Some(error) = chunk.get("error") {
                bail!(
                    "bench-failed",
                    "a stream ended with {:.400}",
                    error.to_string()
                );
            }
            let choice = &chunk["choices"][0];
            // A chat's first chunk only names the role.
            let is_opening = choice["delta"]["role"].is_string()
                && choice["delta"]["content"]
                    .as_str()
                    .is_none_or(str::is_empty);
            arrivals
                .extend((choice.is_object() && !is_opening).then(|| began.elapsed().as_secs_f64()));
            usage = chunk
                .get("usage")
                .filter(|usage| usage.is_object())
                .cloned()
                .unwrap_or(usage);
        }
        match ["prompt_tokens", "completion_tokens"]
            .map(|key| usage[key].as_u64().map(|count| count as usize))
        {
            [Some(prompt_tokens), Some(output_tokens)] if !arrivals.is_empty() => Ok(Timing {
                prompt_tokens,
                output_tokens,
                arrivals,
            }),
            _ => bail!(
                "bench-failed",
                "a stream ended without tokens or without their count; check --endpoint"
            ),
        }
    }
}
