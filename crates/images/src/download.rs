//! Follows redirects one at a time, so that every host on the way is checked.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use budget::Budget;
use checkpoint::{Origin, parse_url, proxy_for, resolve_location};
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
    check: impl Fn(&str, u16) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut url = url.to_owned();
    let deadline = Instant::now() + TIME_LIMIT;
    for _ in 0..=MAX_REDIRECTS {
        // The value that is checked is the one that is connected to, so no second parser can read
        // it otherwise.
        let Some((uri, origin)) = parse_url(&url) else {
            bail!(
                "bad-image",
                "it is not, or redirects to what is not, a valid http or https URL"
            );
        };
        let Origin { host, port, .. } = &origin;
        check(host, *port)?;
        let left = deadline
            .saturating_duration_since(Instant::now())
            .max(Duration::from_millis(1));
        let reply = AGENT
            .get(&uri)
            .config()
            .proxy(proxy_for(&origin)?)
            .timeout_global(Some(left))
            .build()
            .call();
        let reply = reply
            .map_err(|cause| error!("bad-image", "it cannot be fetched from {host}: {cause}"))?;
        match reply
            .headers()
            .get("location")
            .filter(|_| reply.status().is_redirection())
        {
            Some(location) => {
                url = resolve_location(&uri, &String::from_utf8_lossy(location.as_bytes()))
            }
            None if reply.status().is_success() => {
                return read_within_limit(reply.into_body().into_reader(), budget);
            }
            None => bail!(
                "bad-image",
                "it cannot be fetched: {host} answered {}",
                reply.status()
            ),
        }
    }
    bail!("bad-image", "it redirects more than {MAX_REDIRECTS} times")
}
