//! OpenAI's batch files. Each line goes through the server's own routes, and fails alone.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
use engine::Engine;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::app::{self, random_id};
use crate::body::MAX_VALUES;
use crate::fields::shown;
use crate::{App, Settings, routes};

const URLS: [&str; 8] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/score",
    "/rerank",
    "/classify",
];
/// Lines in flight. Results are written in order, so those after a long one wait among these.
const WINDOW: usize = 2048;
/// The most bytes of lines in flight, and of a file in UTF-16, which is read whole.
const MOST_HELD_BYTES: usize = 256 << 20;

pub struct BatchFile {
    input: Box<dyn BufRead + Send>,
    input_path: PathBuf,
    output_path: PathBuf,
}

pub struct BatchSummary {
    pub lines: usize,
    pub failed: usize,
}

struct Call {
    url: &'static str,
    body: String,
    /// What it is taken to hold while it is in flight.
    bytes: usize,
}

/// A line's `custom_id`, and its call or else what is wrong with it.
type Line = (Value, Result<Call, String>);

impl BatchFile {
    /// Tries both files, and erases nothing, so that a mistake costs no wait for the model.
    pub fn open(input_path: &Path, output_path: &Path) -> Result<Self, String> {
        let unreadable = |cause| format!("cannot read {}: {cause}", input_path.display());
        let mut input = BufReader::new(File::open(input_path).map_err(unreadable)?);
        if input_path.canonicalize().ok().is_some_and(|input| output_path.canonicalize().ok() == Some(input)) {
            return Err("the output file is the input file; name another".into());
        }
        File::options().create(true).append(true).open(output_path).map_err(|cause| unwritable(output_path, cause))?;
        let input: Box<dyn BufRead + Send> = match input.fill_buf().map_err(unreadable)? {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                let (name, mut bytes) = (input_path.display().to_string(), Vec::new());
                if input.take(MOST_HELD_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)? > MOST_HELD_BYTES
                {
                    return Err(format!("{name} is UTF-16, and over {MOST_HELD_BYTES} bytes; save it as UTF-8"));
                }
                Box::new(Cursor::new(engine::decode_text(&name, bytes).map_err(|error| error.message)?))
            }
            _ => Box::new(input),
        };
        Ok(Self { input, input_path: input_path.into(), output_path: output_path.into() })
    }

    /// Writes a result for each line that is not blank, in order and as soon as it can. `progress` is told how many.
    pub fn run(mut self, engine: Engine, settings: Settings, progress: impl Fn(usize)) -> Result<BatchSummary, String> {
        let mut output = File::create(&self.output_path).map_err(|cause| unwritable(&self.output_path, cause))?;
        let most = settings.max_body_bytes;
        let router = routes::router(Arc::new(App::new(engine, Settings { max_requests: WINDOW, ..settings })));
        let (mut number, mut ids) = (0, HashSet::new());
        let lines = std::iter::from_fn(|| {
            loop {
                let mut bytes = Vec::new();
                number += 1;
                let read = self.input.by_ref().take(most as u64 + 1).read_until(b'\n', &mut bytes);
                match read.and_then(|len| {
                    if len > most && !bytes.ends_with(b"\n") {
                        self.input.skip_until(b'\n').map(|_| len)
                    } else {
                        Ok(len)
                    }
                }) {
                    Ok(0) => return None,
                    Err(cause) => return Some(Err(format!("cannot read {}: {cause}", self.input_path.display()))),
                    Ok(len) if len > most => {
                        return Some(Ok((
                            number,
                            (Value::Null, Err(format!("it has over {most} bytes; see --max-body-size"))),
                        )));
                    }
                    Ok(_) => match bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).trim_ascii() {
                        [] => {}
                        text => return Some(Ok((number, parse(text, &mut ids)))),
                    },
                }
            }
        });
        let held = Arc::new(tokio::sync::Semaphore::new(MOST_HELD_BYTES));
        #[allow(clippy::async_yields_async, reason = "tasks start in order, and are awaited later")]
        let started = stream::iter(lines).then(|line| async {
            let len = line.as_ref().ok().and_then(|(_, (_, call))| call.as_ref().ok()).map_or(0, |call| call.bytes);
            let (room, router) =
                (held.clone().acquire_many_owned(len.min(MOST_HELD_BYTES) as u32).await, router.clone());
            let task = tokio::spawn(async move {
                let (_room, (number, line)) = (room, line?);
                Ok::<_, String>(answer(router, number, line).await)
            });
            async { task.await.map_err(|cause| cause.to_string())? }
        });
        let write_all = async {
            let (mut results, mut summary) =
                (std::pin::pin!(started.buffered(WINDOW)), BatchSummary { lines: 0, failed: 0 });
            while let Some(result) = results.next().await {
                let result = result?;
                output
                    .write_all(format!("{result}\n").as_bytes())
                    .map_err(|cause| unwritable(&self.output_path, cause))?;
                summary = BatchSummary {
                    lines: summary.lines + 1,
                    failed: summary.failed + usize::from(!result["error"].is_null()),
                };
                progress(summary.lines);
            }
            Ok(summary)
        };
        app::runtime().map_err(|cause| cause.to_string())?.block_on(write_all)
    }
}

fn unwritable(path: &Path, cause: std::io::Error) -> String {
    format!("cannot write {}: {cause}", path.display())
}

fn parse(text: &[u8], ids: &mut HashSet<String>) -> Line {
    if engine::count_json_values(text) > MAX_VALUES {
        return (Value::Null, Err(format!("it has over {MAX_VALUES} JSON values; send fewer prompts in a line")));
    }
    let mut line = match serde_json::from_slice::<Value>(text) {
        Ok(line) if line.is_object() => line,
        Ok(other) => return (Value::Null, Err(format!("it must be a JSON object, got {}", shown(&other)))),
        Err(cause) => return (Value::Null, Err(format!("it is not valid JSON: {cause}"))),
    };
    let (id, body) = (line["custom_id"].take(), line["body"].take());
    let url = URLS.into_iter().find(|url| line["url"].as_str().is_some_and(|given| given.ends_with(url)));
    let call = match url {
        _ if !id.as_str().is_some_and(|id| ids.insert(id.into())) => {
            Err(format!("custom_id must be a string that no other line has, got {}", shown(&id)))
        }
        _ if line.get("method").is_some_and(|method| method != "POST") => {
            Err(format!("method must be POST, got {}", shown(&line["method"])))
        }
        None => Err(format!("url must be one of {}, got {}", URLS.join(", "), shown(&line["url"]))),
        Some(_) if body["stream"] == true => Err("a batch cannot be streamed; leave out stream".into()),
        Some(url) => {
            let lists = ["input", "prompt", "documents", "text_2"].into_iter().filter_map(|key| body[key].as_array());
            let sequences = lists.flatten().filter(|item| !item.is_number()).count();
            let body = body.to_string();
            Ok(Call { url, bytes: body.len() + sequences * (MOST_HELD_BYTES / WINDOW), body })
        }
    };
    (id, call)
}

async fn answer(router: Router, number: usize, (custom_id, call): Line) -> Value {
    let id = random_id();
    let (status, body) = match call {
        Err(message) => (
            400,
            json!({"error": {"message": format!("line {number}: {message}"), "type": "BadRequestError", "code": 400}}),
        ),
        Ok(Call { url, body, .. }) => {
            let request = Request::post(url).header("x-request-id", &id).body(Body::from(body)).unwrap_or_default();
            let Ok(response) = router.oneshot(request).await;
            let (status, bytes) =
                (response.status().as_u16(), response.into_body().collect().await.unwrap_or_default().to_bytes());
            (status, serde_json::from_slice(&bytes).unwrap_or_default())
        }
    };
    let error = (status != 200).then(|| json!({"code": body["error"]["type"], "message": body["error"]["message"]}));
    let response = json!({"status_code": status, "request_id": id, "body": body});
    json!({"id": format!("batch_req_{id}"), "custom_id": custom_id, "response": response, "error": error})
}
