//! Cross-origin resource sharing (CORS).

use std::str::FromStr;

use axum::http::{HeaderName, HeaderValue, Method};
use tower_http::cors::{AllowHeaders, AllowMethods, AllowOrigin, CorsLayer};

use super::access::REQUEST_ID_HEADER;
use crate::admission::IGNORED_FIELDS_HEADER;
use crate::protocols::anthropic;

pub struct Cors(pub(super) CorsLayer);

impl Cors {
    /// In each list, `*` allows any.
    pub fn new(
        [origins, methods, headers]: [&[String]; 3],
        allow_credentials: bool,
    ) -> Result<Self, String> {
        let origins = match parse_list::<HeaderValue>("--allowed-origins", origins)? {
            Some(origins) => AllowOrigin::list(origins),
            // Browsers accept no wildcard together with credentials.
            None if allow_credentials => AllowOrigin::mirror_request(),
            None => AllowOrigin::any(),
        };
        let methods = parse_list::<Method>("--allowed-methods", methods)?;
        let headers = parse_list::<HeaderName>("--allowed-headers", headers)?;
        let exposed = [
            REQUEST_ID_HEADER,
            anthropic::REQUEST_ID_HEADER,
            IGNORED_FIELDS_HEADER,
            "retry-after",
        ];
        let layer = CorsLayer::new()
            .allow_origin(origins)
            .allow_methods(methods.map_or(AllowMethods::mirror_request(), AllowMethods::list))
            .allow_headers(headers.map_or(AllowHeaders::mirror_request(), AllowHeaders::list))
            .expose_headers(exposed.map(HeaderName::from_static))
            .allow_credentials(allow_credentials);
        Ok(Self(layer))
    }
}

/// Gives `None` for a list with a wildcard.
fn parse_list<T: FromStr>(flag: &str, list: &[String]) -> Result<Option<Vec<T>>, String> {
    if list.iter().any(|item| item == "*") {
        return Ok(None);
    }
    let mut parsed = Vec::new();
    for item in list {
        let value = item.trim_end_matches('/').parse();
        parsed.push(value.map_err(|_| format!("{flag} cannot hold {item:?}"))?);
    }
    Ok(Some(parsed))
}
