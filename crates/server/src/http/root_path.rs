//! `--root-path`: serves every route under a prefix too, since a proxy may or may not strip it.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::Uri;
use axum::response::{IntoResponse, Redirect, Response};
use tower::ServiceExt;

/// The prefix is stripped before any middleware of `routes` runs, so authentication and the access
/// log see one path for each route.
pub fn mount(routes: Router, root_path: &str) -> Router {
    if root_path.is_empty() {
        return routes;
    }
    let root_path = Arc::<str>::from(root_path);
    // A path that is a route as it stands comes first, so that a root path of /v1 hides none.
    routes
        .clone()
        .fallback(move |request| route_under_root(routes, root_path, request))
}

async fn route_under_root(routes: Router, root_path: Arc<str>, mut request: Request) -> Response {
    if request.uri().path() == &*root_path {
        // The web page's links are relative.
        return Redirect::temporary(&format!("{root_path}/")).into_response();
    }
    if let Some(uri) = strip_root(request.uri(), &root_path) {
        *request.uri_mut() = uri;
    }
    let Ok(response) = routes.oneshot(request).await;
    response
}

fn strip_root(uri: &Uri, root_path: &str) -> Option<Uri> {
    let rest = uri.path_and_query()?.as_str().strip_prefix(root_path)?;
    rest.starts_with('/').then(|| rest.parse().ok())?
}
