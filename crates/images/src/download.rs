//! Downloads an image. Redirects are followed one at a time, so that every host is checked.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use budget::Budget;
use checkpoint::{HttpOrigin, HttpUrl, proxy_for};
use ops::{Result, bail, error};
use ureq::Agent;

use crate::access::read_within_limit;

const TIME_LIMIT: Duration = Duration::from_secs(15);
const MAX_REDIRECTS: usize = 5;

static AGENT: LazyLock<Agent> =
    LazyLock::new(|| checkpoint::http_client().max_redirects(0).build().into());

pub fn download(
    url: &str,
    budget: &Budget,
    check_host: impl Fn(&str, u16) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut next = HttpUrl::parse(url);
    let deadline = Instant::now() + TIME_LIMIT;
    for _ in 0..=MAX_REDIRECTS {
        let Some(url) = next else {
            bail!(
                "bad-image",
                "it is not, or redirects to what is not, a valid http or https URL"
            );
        };
        let HttpOrigin { host, port, .. } = &url.origin;
        check_host(host, *port)?;
        let time_left = deadline
            .saturating_duration_since(Instant::now())
            .max(Duration::from_millis(1));
        let reply = AGENT
            .get(&url.uri)
            .config()
            .proxy(proxy_for(&url.origin)?)
            .timeout_global(Some(time_left))
            .build()
            .call()
            .map_err(|cause| error!("bad-image", "it cannot be fetched from {host}: {cause}"))?;
        let status = reply.status();
        if status.is_success() {
            return read_within_limit(reply.into_body().into_reader(), budget);
        }
        match reply.headers().get("location") {
            Some(location) if status.is_redirection() => next = url.redirect(location),
            _ => bail!(
                "bad-image",
                "it cannot be fetched: {host} answered {status}"
            ),
        }
    }
    bail!("bad-image", "it redirects more than {MAX_REDIRECTS} times")
}
