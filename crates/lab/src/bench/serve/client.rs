//! The HTTP client of `bench serve`: it sends a request, and records when each token
//! arrives.

use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use ops::{Error, Result, bail, error};
use serde_json::{Map, Value};
use ureq::tls::TlsConfig;
use ureq::{Agent, Body, RequestBuilder};

use super::api::{self, Api};
use super::dataset::SampleRequest;

const READY_CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub struct BenchClient {
    pub base_url: String,
    pub endpoint: String,
    pub api: Api,
    pub headers: Vec<(String, String)>,
    /// Starts each request's `X-Request-Id`.
    pub request_id_prefix: String,
    /// Sent with every request. Without a `model`, the server's first is used.
    pub fields: Map<String, Value>,
    /// From [`Self::agent`].
    pub agent: Agent,
}

pub struct RequestTiming {
    pub start: Instant,
    pub num_inputs: usize,
    pub prompt_tokens: usize,
    pub output_tokens: usize,
    /// Seconds from the request to each chunk that has a token, or to the end of a reply that is
    /// not streamed. Never empty.
    pub token_times: Vec<f64>,
    pub text: String,
}

impl RequestTiming {
    pub fn latency(&self) -> f64 {
        self.token_times[self.token_times.len() - 1]
    }

    pub fn inter_token_latencies(&self) -> Vec<f64> {
        let pairs = self.token_times.windows(2);
        pairs.map(|pair| pair[1] - pair[0]).collect()
    }
}

impl BenchClient {
    /// With `is_insecure`, the server's certificate is not verified.
    pub fn agent(is_insecure: bool) -> Agent {
        let mut config = checkpoint::http_client()
            .proxy(None)
            .timeout_connect(Some(Duration::from_secs(30)))
            .input_buffer_size(16 << 10)
            .output_buffer_size(16 << 10);
        if is_insecure {
            config = config.tls_config(TlsConfig::builder().disable_verification(true).build());
        }
        config.build().into()
    }

    fn request_error(&self, route: &str, cause: impl std::fmt::Display) -> Error {
        error!(
            "bench-failed",
            "{}{route} failed ({cause}); check that the server is up, and --base-url or --host \
             and --port",
            self.base_url
        )
    }

    fn send(&self, route: &str, body: Option<Value>, id: &str) -> Result<Body> {
        let url = format!("{}{route}", self.base_url);
        let reply = match body {
            Some(body) => self
                .with_headers(self.agent.post(url), id)
                .content_type("application/json")
                .send(body.to_string()),
            None => self.with_headers(self.agent.get(url), id).call(),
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

    fn with_headers<B>(&self, mut request: RequestBuilder<B>, id: &str) -> RequestBuilder<B> {
        const ID_HEADER: &str = "x-request-id";
        let mut names = self.headers.iter().map(|(name, _)| name);
        if !names.any(|name| name.eq_ignore_ascii_case(ID_HEADER)) {
            request = request.header(ID_HEADER, format!("{}{id}", self.request_id_prefix));
        }
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        request
    }

    pub(super) fn fetch_json(&self, route: &str, body: Option<Value>) -> Result<Value> {
        let reply = BufReader::new(self.send(route, body, "setup")?.into_reader());
        serde_json::from_reader(reply).map_err(|cause| self.request_error(route, cause))
    }

    /// Polls until the server answers with anything but a server error. Zero checks nothing.
    pub(super) fn wait_until_ready(&self, timeout: Duration) -> Result<()> {
        const ROUTE: &str = "/v1/models";
        if timeout.is_zero() {
            return Ok(());
        }
        let start = Instant::now();
        while let Some(time_left) = timeout.checked_sub(start.elapsed()) {
            let request = self.agent.get(format!("{}{ROUTE}", self.base_url));
            let request = request.config().timeout_global(Some(time_left)).build();
            let reply = self.with_headers(request, "setup").call();
            if reply.is_ok_and(|reply| !reply.status().is_server_error()) {
                return Ok(());
            }
            std::thread::sleep(READY_CHECK_INTERVAL);
        }
        Err(self.request_error(ROUTE, "not ready within --ready-check-timeout-sec"))
    }

    /// Asks the server for its first model, unless one was given.
    pub(super) fn resolve_model(&mut self) -> Result<()> {
        if !self.fields.contains_key("model") {
            let model = self.fetch_json("/v1/models", None)?["data"][0]["id"].clone();
            self.fields.insert("model".into(), model);
        }
        Ok(())
    }

    pub(super) fn time(&self, request: &SampleRequest, id: &str) -> Result<RequestTiming> {
        let mut body = self.api.body(request);
        for (key, value) in &self.fields {
            body[key] = value.clone();
        }
        if let Some(adapter) = &request.adapter {
            body["model"] = adapter.as_str().into();
        }
        let mut timing = RequestTiming {
            start: Instant::now(),
            num_inputs: self.api.num_inputs(request),
            prompt_tokens: 0,
            output_tokens: 0,
            token_times: Vec::new(),
            text: String::new(),
        };
        let reply = BufReader::new(self.send(&self.endpoint, Some(body), id)?.into_reader());
        let counts = if self.api.generates() {
            self.read_stream(reply, &mut timing)?
        } else {
            self.read_whole(reply, &mut timing)?
        };
        let Some(counts) = counts.filter(|_| !timing.token_times.is_empty()) else {
            bail!(
                "bench-failed",
                "a reply ended without tokens or without their count; check --backend and \
                 --endpoint"
            );
        };
        [timing.prompt_tokens, timing.output_tokens] = counts;
        Ok(timing)
    }

    /// Returns the last counts of prompt and output tokens.
    fn read_stream(
        &self,
        reply: impl BufRead,
        timing: &mut RequestTiming,
    ) -> Result<Option<[usize; 2]>> {
        let mut counts = None;
        for line in reply.lines() {
            let line = line.map_err(|cause| self.request_error(&self.endpoint, cause))?;
            let Some(Ok(chunk)) = line.strip_prefix("data:").map(str::parse::<Value>) else {
                continue;
            };
            if let Some(error) = api::stream_error(&chunk) {
                bail!(
                    "bench-failed",
                    "a stream ended with {:.400}",
                    error.to_string()
                );
            }
            if let Some(text) = self.api.token_text(&chunk) {
                timing
                    .token_times
                    .push(timing.start.elapsed().as_secs_f64());
                timing.text += text;
            }
            counts = api::token_counts(&chunk).or(counts);
        }
        Ok(counts)
    }

    /// Stops the clock before it parses the reply, which may hold many vectors.
    fn read_whole(
        &self,
        mut reply: impl BufRead,
        timing: &mut RequestTiming,
    ) -> Result<Option<[usize; 2]>> {
        let mut bytes = Vec::new();
        reply
            .read_to_end(&mut bytes)
            .map_err(|cause| self.request_error(&self.endpoint, cause))?;
        timing
            .token_times
            .push(timing.start.elapsed().as_secs_f64());
        let reply = serde_json::from_slice(&bytes).unwrap_or_default();
        Ok(api::token_counts(&reply))
    }
}
