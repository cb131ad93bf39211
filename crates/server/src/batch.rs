//! OpenAI's batch files. Each line goes through the server's own routes, and fails alone.

mod requests;
mod resume;

use std::collections::HashSet;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{Request, StatusCode};
use engine::Engine;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use output::{Inputs, OutputFile, Start, Writer};
use requests::{RawLine, Requests};
use resume::{Kept, Setup};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::app::{self, random_id};
use crate::body::MAX_VALUES;
use crate::fields::shown;
use crate::json::JsonObject;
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
/// Lines in flight also fill at most one part in this many of the requests' memory.
const HELD_PARTS: usize = 16;
/// For a line that finds the memory taken by others.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub struct BatchFile {
    requests: Requests,
    output: OutputFile,
    output_path: PathBuf,
}

pub struct BatchSummary {
    pub lines: usize,
    pub failed: usize,
}

struct Call {
    url: &'static str,
    body: Bytes,
    sequences: usize,
}

/// A result's line, and its error's message.
struct Answer {
    text: String,
    error: Option<String>,
}

/// A line's `custom_id`, and its call or else what is wrong with it.
type Line = (Value, Result<Call, String>);

impl BatchFile {
    /// Tries both files, and erases nothing, so that a mistake costs no wait for the model.
    pub fn open(input_path: &Path, output_path: &Path, inputs: Inputs) -> Result<Self, String> {
        let inputs = inputs.with([input_path.into()]);
        let output = OutputFile::claim(output_path, resume::RESULTS, &inputs)
            .map_err(|error| error.message)?;
        Ok(Self {
            requests: Requests::open(input_path)?,
            output,
            output_path: output_path.into(),
        })
    }

    /// Writes a result for each line that is not blank, in order and as soon as it can. `progress`
    /// is told how many. Those of an interrupted run are kept, if it had the same `setup`. Fails if
    /// every line does.
    pub fn run(
        self,
        engine: Engine,
        settings: Settings,
        setup: &str,
        progress: impl Fn(usize),
    ) -> Result<BatchSummary, String> {
        let Self {
            mut requests,
            output,
            output_path,
        } = self;
        let shown = output_path.display();
        let setup = Setup::new(setup);
        let most = settings.max_body_bytes;
        let fingerprint =
            |line: &RawLine| setup.fingerprint(line.text.as_deref().unwrap_or_default());
        let mut find = |file: &mut dyn BufRead| {
            let kept = requests.peek(|requests| {
                Kept::find(
                    file,
                    requests.lines(most).map(|line| Ok(fingerprint(&line?))),
                )
            });
            kept.map_err(|cause| format!("cannot go on from {shown}: {cause}"))
        };
        let in_file = output
            .earlier()
            .map(|mut file| find(&mut file))
            .transpose()?;
        let in_draft = output
            .unfinished()
            .map(|mut file| find(&mut file))
            .transpose()?;
        let (start, kept) = Kept::choose(in_file.unwrap_or_default(), in_draft.unwrap_or_default());
        if kept.lines > 0 {
            let place = if matches!(start, Start::Draft(_)) {
                "the hidden file beside "
            } else {
                ""
            };
            tracing::info!(
                "resuming after the {} results of an earlier run, in {place}{shown}",
                kept.lines
            );
        }
        let replaces_answers = !matches!(start, Start::InPlace(_))
            && output.earlier().is_some_and(resume::has_answers);
        if replaces_answers {
            tracing::info!("{shown} holds earlier results, which stay until this run has ended");
        }
        let mut writer = Writer::new(output, start).map_err(|error| error.message)?;
        let held_bytes = MOST_HELD_BYTES.min(engine.plan().request_bytes() as usize / HELD_PARTS);
        let router = routes::router(Arc::new(App::new(
            engine,
            Settings {
                max_requests: WINDOW,
                ..settings
            },
        )));
        let mut ids = HashSet::new();
        let lines = requests.lines(most).map(|line| {
            let line = line?;
            let parsed = match &line.text {
                Some(text) => parse(text, &mut ids),
                None => (
                    Value::Null,
                    Err(format!("it has over {most} bytes; see --max-body-size")),
                ),
            };
            io::Result::Ok(((line.number, fingerprint(&line)), parsed))
        });
        // Lines that have their results are still parsed, so that no later one can take their
        // custom_id.
        let lines = lines
            .map(|line| line.map_err(|cause| cause.to_string()))
            .skip(kept.lines);
        let held = Arc::new(tokio::sync::Semaphore::new(held_bytes));
        #[allow(
            clippy::async_yields_async,
            reason = "tasks start in order, and are awaited later"
        )]
        let started = stream::iter(lines).then(|line| async {
            let call = line
                .as_ref()
                .ok()
                .and_then(|(_, (_, call))| call.as_ref().ok());
            let len = call.map_or(0, |call| {
                call.body.len() + call.sequences * (held_bytes / WINDOW)
            });
            let room = held
                .clone()
                .acquire_many_owned(len.min(held_bytes) as u32)
                .await;
            let router = router.clone();
            let task = tokio::spawn(async move {
                let _room = room;
                let ((number, fingerprint), line) = line?;
                Ok::<_, String>(answer(router, number, &fingerprint, line).await)
            });
            async { task.await.map_err(|cause| cause.to_string())? }
        });
        let mut summary = BatchSummary {
            lines: kept.lines,
            failed: kept.failed,
        };
        let mut first_error = None;
        let write_all = async {
            let mut results = std::pin::pin!(started.buffered(WINDOW));
            while let Some(result) = results.next().await {
                let Answer { text, error } = result?;
                let written = writer.append((text + "\n").as_bytes());
                written.map_err(|error| {
                    format!(
                        "{error}. The same command goes on after result {}",
                        summary.lines
                    )
                })?;
                summary.lines += 1;
                if let Some(message) = error {
                    summary.failed += 1;
                    first_error.get_or_insert(message);
                }
                progress(summary.lines);
            }
            Ok::<_, String>(())
        };
        app::runtime()
            .map_err(|cause| cause.to_string())?
            .block_on(write_all)?;

        let has_answers = summary.failed < summary.lines;
        let failure = match first_error {
            _ if summary.lines == 0 => "the input has no requests".into(),
            Some(cause) => format!("every line failed ({cause})"),
            None => "every line failed".into(),
        };
        if !has_answers && replaces_answers {
            writer.discard();
            return Err(format!("{failure}, so {shown} keeps its earlier results"));
        }
        writer.finish().map_err(|error| error.message)?;
        if !has_answers && summary.lines > 0 {
            return Err(format!("{failure}; {shown} has each line's error"));
        }
        Ok(summary)
    }
}

fn parse(text: &[u8], ids: &mut HashSet<String>) -> Line {
    if engine::count_json_values(text) > MAX_VALUES {
        return (
            Value::Null,
            Err(format!(
                "it has over {MAX_VALUES} JSON values; send fewer prompts in a line"
            )),
        );
    }
    let mut line = match serde_json::from_slice::<Value>(text) {
        Ok(line) if line.is_object() => line,
        Ok(other) => {
            return (
                Value::Null,
                Err(format!("it must be a JSON object, got {}", shown(&other))),
            );
        }
        Err(cause) => return (Value::Null, Err(format!("it is not valid JSON: {cause}"))),
    };
    let id = line["custom_id"].take();
    let body = line["body"].take();
    let url = URLS.into_iter().find(|url| {
        line["url"]
            .as_str()
            .is_some_and(|given| given.ends_with(url))
    });
    let call = match url {
        _ if !id.as_str().is_some_and(|id| ids.insert(id.into())) => Err(format!(
            "custom_id must be a string that no other line has, got {}",
            shown(&id)
        )),
        _ if line.get("method").is_some_and(|method| method != "POST") => Err(format!(
            "method must be POST, got {}",
            shown(&line["method"])
        )),
        None => Err(format!(
            "url must be one of {}, got {}",
            URLS.join(", "),
            shown(&line["url"])
        )),
        Some(_) if body["stream"] == true => {
            Err("a batch cannot be streamed; leave out stream".into())
        }
        Some(url) => {
            let lists = ["input", "prompt", "documents", "text_2"]
                .into_iter()
                .filter_map(|key| body[key].as_array());
            let sequences = lists.flatten().filter(|item| !item.is_number()).count();
            Ok(Call {
                url,
                body: body.to_string().into(),
                sequences,
            })
        }
    };
    (id, call)
}

async fn answer(
    router: Router,
    number: usize,
    fingerprint: &str,
    (custom_id, call): Line,
) -> Answer {
    let id = random_id();
    let (status, body) = match call {
        Ok(call) => send(router, &id, call).await,
        Err(message) => {
            let error = json!({"message": format!("line {number}: {message}"), "type": "BadRequestError", "code": 400});
            (
                StatusCode::BAD_REQUEST,
                json!({"error": error}).to_string().into(),
            )
        }
    };
    let error = (status != StatusCode::OK).then(|| {
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        json!({"code": body["error"]["type"], "message": body["error"]["message"]})
    });
    let mut response = JsonObject::default();
    response
        .set("status_code", status.as_u16())
        .set("request_id", &id)
        .set_text("body", &body);
    let mut result = JsonObject::default();
    result
        .set("id", format!("batch_req_{id}_{fingerprint}"))
        .set("custom_id", custom_id);
    result
        .set_text("response", response.into_text().as_bytes())
        .set("error", &error);
    let error = error.map(|error| error["message"].as_str().unwrap_or_default().into());
    Answer {
        text: result.into_text(),
        error,
    }
}

async fn send(router: Router, id: &str, call: Call) -> (StatusCode, Bytes) {
    loop {
        let request = Request::post(call.url)
            .header("x-request-id", id)
            .body(Body::from(call.body.clone()));
        let Ok(response) = router.clone().oneshot(request.unwrap_or_default()).await;
        if response.status() != StatusCode::TOO_MANY_REQUESTS {
            return (
                response.status(),
                response
                    .into_body()
                    .collect()
                    .await
                    .unwrap_or_default()
                    .to_bytes(),
            );
        }
        // Lines that failed together must not all come back together.
        tokio::time::sleep(RETRY_INTERVAL.mul_f64(1.0 + 9.0 * fastrand::f64())).await;
    }
}
