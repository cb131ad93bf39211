//! Metrics of HTTP requests, under the names that vLLM gets from its web framework.

use std::sync::Arc;
use std::time::Instant;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{MatchedPath, Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::BodyExt;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use super::seconds_histogram;
use crate::app::AppState;

/// Probes, scrapers and the web page would drown the rest.
const UNCOUNTED_HANDLERS: [&str; 6] = [
    "/health", "/load", "/metrics", "/ping", "/stats", "/version",
];
/// Any other is labelled `other`, so that clients cannot add series without end.
const METHODS: [&str; 7] = ["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"];

type Labels<const N: usize> = [(&'static str, String); N];

pub struct HttpMetrics {
    requests: Family<Labels<3>, Counter>,
    duration: Family<Labels<2>, Histogram>,
    duration_of_all: Histogram,
    request_size: Family<Labels<1>, Histogram>,
    response_size: Family<Labels<1>, Histogram>,
}

/// A request that has its response. It is recorded when dropped.
struct Exchange {
    app: Arc<AppState>,
    /// The route's pattern, never the client's own path.
    handler: String,
    method: &'static str,
    status: StatusCode,
    start: Instant,
    request_bytes: u64,
    response_bytes: u64,
}

impl HttpMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let sum_and_count = || Histogram::new([]);
        let metrics = Self {
            requests: Family::default(),
            duration: Family::new_with_constructor(seconds_histogram),
            duration_of_all: seconds_histogram(),
            request_size: Family::new_with_constructor(sum_and_count),
            response_size: Family::new_with_constructor(sum_and_count),
        };
        registry.register(
            "http_requests",
            "Requests that were answered",
            metrics.requests.clone(),
        );
        registry.register(
            "http_request_duration_seconds",
            "From a request's headers to the end of its response",
            metrics.duration.clone(),
        );
        registry.register(
            "http_request_duration_highr_seconds",
            "The same, over all routes",
            metrics.duration_of_all.clone(),
        );
        registry.register(
            "http_request_size_bytes",
            "The Content-Length of a request",
            metrics.request_size.clone(),
        );
        registry.register(
            "http_response_size_bytes",
            "The body of a response",
            metrics.response_size.clone(),
        );
        metrics
    }
}

/// The middleware.
pub async fn record_request(
    State(app): State<Arc<AppState>>,
    request: Request,
    next: Next,
) -> Response {
    let route = request.extensions().get::<MatchedPath>();
    let handler = route.map_or("none", MatchedPath::as_str).to_owned();
    if UNCOUNTED_HANDLERS.contains(&handler.as_str()) {
        return next.run(request).await;
    }
    let method = method_label(request.method());
    let request_bytes = request.body().size_hint().lower();
    let start = Instant::now();
    let response = next.run(request).await;
    let mut exchange = Exchange {
        app,
        handler,
        method,
        status: response.status(),
        start,
        request_bytes,
        response_bytes: 0,
    };
    if let Some(bytes) = response.body().size_hint().exact() {
        exchange.add_response_bytes(bytes);
        return response;
    }
    // A stream's body owns the exchange, which so lasts until the stream ends.
    response.map(|body| {
        Body::new(body.map_frame(move |frame| {
            exchange.add_response_bytes(frame.data_ref().map_or(0, Bytes::len) as u64);
            frame
        }))
    })
}

fn method_label(method: &Method) -> &'static str {
    let known = METHODS.into_iter().find(|&name| name == method.as_str());
    known.unwrap_or("other")
}

impl Exchange {
    fn add_response_bytes(&mut self, bytes: u64) {
        self.response_bytes += bytes;
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let metrics = &self.app.metrics.http;
        let seconds = self.start.elapsed().as_secs_f64();
        let handler = || ("handler", self.handler.clone());
        let method = || ("method", self.method.to_owned());
        let status = ("status", format!("{}xx", self.status.as_u16() / 100));
        metrics.duration_of_all.observe(seconds);
        metrics
            .duration
            .get_or_create(&[handler(), method()])
            .observe(seconds);
        metrics
            .request_size
            .get_or_create(&[handler()])
            .observe(self.request_bytes as f64);
        metrics
            .response_size
            .get_or_create(&[handler()])
            .observe(self.response_bytes as f64);
        metrics
            .requests
            .get_or_create(&[handler(), method(), status])
            .inc();
    }
}
