//! Fuzzes the server's routes. Every body must get a complete response, and none a 5xx.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::configs::IMAGE;
use crate::json::{Mutator, NthRandom};
use crate::{ShownOnPanic, fuzz, model};

const VISION: &str = "qwen2_5_vl";
const EMBEDDER: &str = "bert";
const CLASSIFIER: &str = "xlm-roberta";

struct Server {
    model_type: &'static str,
    process: Child,
    url: String,
    folder: tempfile::TempDir,
}

/// A valid request.
#[derive(Clone)]
struct Sample {
    model_type: &'static str,
    route: &'static str,
    body: Value,
}

impl Server {
    fn start(model_type: &'static str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let checkpoints = model::folders();
        let mut checkpoints = checkpoints.iter();
        let files = checkpoints.find(|files| files["config.json"]["model_type"] == model_type);
        model::write(folder.path(), files.unwrap());
        let mut process = Command::new(env!("CARGO_BIN_EXE_tokenmill"))
            .args([
                "serve",
                folder.path().to_str().unwrap(),
                "--port=0",
                "--load-format=dummy",
                "--device=cpu",
                "--disable-access-log",
                r#"--hf-overrides={"is_matryoshka": true}"#,
            ])
            .env("TOKENMILL_THREADS", "1")
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = BufReader::new(process.stderr.take().unwrap());
        let mut log = stderr.lines().map_while(Result::ok);
        let url = log.find_map(|line| {
            let (_, rest) = line.split_once("serving at ")?;
            let (url, _) = rest.split_once("/v1")?;
            Some(url.to_owned())
        });
        std::thread::spawn(|| {
            for line in log.filter(|line| line.contains("panicked")) {
                println!("{line}");
            }
        });
        Self {
            model_type,
            process,
            url: url.unwrap(),
            folder,
        }
    }

    /// Saves the OpenAPI document, which has the names of the request types' fields, and returns
    /// its path.
    fn save_openapi(&self, agent: &ureq::Agent) -> String {
        let mut response = agent
            .get(format!("{}/openapi.json", self.url))
            .call()
            .unwrap();
        let path = self.folder.path().join("openapi.json");
        std::fs::write(&path, response.body_mut().read_to_vec().unwrap()).unwrap();
        path.to_str().unwrap().into()
    }

    fn accepts(&self, agent: &ureq::Agent, route: &str, body: &Value) -> bool {
        let _shown = ShownOnPanic(format!("{route} {body}"));
        let mut reply = agent
            .post(format!("{}{route}", self.url))
            .send(body.to_string())
            .unwrap();
        let status = reply.status().as_u16();
        let text = reply.body_mut().with_config().read_to_string().unwrap();
        assert!(
            [200, 400, 404].contains(&status) && !text.contains(r#""code":500"#),
            "{status} {text}"
        );
        if reply.headers()["content-type"] == "application/json" {
            assert_eq!(
                text.parse::<Value>().unwrap()["error"].is_object(),
                status != 200,
                "{text}"
            );
        } else {
            let ends = [
                "[DONE]",
                "message_stop",
                "response.completed",
                "response.incomplete",
                "response.failed",
            ];
            assert!(ends.iter().any(|end| text.contains(end)), "{text}");
        }
        status == 200
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

fn schema() -> Value {
    json!({
        "type": "object",
        "required": ["a"],
        "$defs": {"n": {"type": "integer", "minimum": 1}},
        "properties": {
            "a": {"anyOf": [{"$ref": "#/$defs/n"}, {"enum": ["x"]}]},
            "b": {"type": "array", "items": {"type": "string", "pattern": "a+"}},
        },
    })
}

fn greeting() -> Value {
    json!([{"role": "user", "content": "Hi"}])
}

fn completions() -> Vec<Value> {
    let from_text = json!({
        "prompt": ["a", "é"], "max_tokens": 3, "n": 2, "echo": true, "logprobs": 1, "stop": ["é"],
        "seed": 1, "temperature": 0.7, "top_k": 3, "top_p": 0.9, "min_p": 0.1,
        "logit_bias": {"5": 1}, "min_tokens": 1, "stream": true,
    });
    let from_token_ids = json!({
        "prompt": [[1, 2, 3]], "max_tokens": 3, "prompt_logprobs": 1,
        "allowed_token_ids": [4, 256], "repetition_penalty": 1.1, "frequency_penalty": 1,
        "truncate_prompt_tokens": 2, "stop_token_ids": [4], "return_token_ids": true,
    });
    vec![from_text, from_token_ids]
}

fn chat_completions() -> Vec<Value> {
    let with_image = json!({
        "max_tokens": 4, "logprobs": true, "top_logprobs": 1,
        "mm_processor_kwargs": {"max_pixels": 512},
        "messages": [{"role": "user", "content": [
            {"type": "text", "text": "<|image_pad|>"},
            {"type": "image_url", "image_url": {"url": IMAGE}},
        ]}],
    });
    let function = json!({"name": "f", "parameters": schema(), "strict": true});
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let with_tools = json!({
        "max_tokens": 4, "stream": true, "stream_options": {"include_usage": true},
        "thinking_token_budget": 1, "chat_template_kwargs": {"a": 1},
        "tools": [{"type": "function", "function": function}], "tool_choice": "required",
        "messages": [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
    });
    let grammar = "root ::= (a \"\\x41\")+ # c\na ::= [^\\u0041-z]{1,2} | \"(\" root . \")\"";
    let mut bodies = vec![with_image, with_tools];
    for format in [
        json!({"json": schema()}),
        json!({"regex": r"\d{1,3}(a|[^b])+"}),
        json!({"choice": ["yes", "no"]}),
        json!({"grammar": grammar}),
    ] {
        bodies.push(json!({"messages": greeting(), "max_tokens": 4, "structured_outputs": format}));
    }
    bodies
}

fn responses_request() -> Value {
    json!({
        "max_output_tokens": 4, "stream": true, "instructions": "a", "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": schema()}},
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]},
            {"type": "custom", "name": "c", "format": {"syntax": "regex", "definition": "a"}},
            {"type": "shell"},
        ],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
            {"type": "shell_call", "call_id": "2", "action": {"commands": ["a"]}},
            {"type": "shell_call_output", "call_id": "2", "output": [{"outcome": {}}]},
        ],
    })
}

fn anthropic_request() -> Value {
    let tool_use = json!({"type": "tool_use", "id": "1", "name": "f", "input": {}});
    let tool_result = json!({"type": "tool_result", "tool_use_id": "1", "content": "2"});
    json!({
        "max_tokens": 4, "system": "a", "stop_sequences": ["b"],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "tools": [{"name": "f", "input_schema": schema()}],
        "tool_choice": {"type": "tool", "name": "f"},
        "messages": [
            {"role": "assistant", "content": [tool_use]},
            {"role": "user", "content": [tool_result]},
        ],
    })
}

fn samples() -> Vec<Sample> {
    let mut samples = Vec::new();
    let mut add = |model_type, route, body| {
        samples.push(Sample {
            model_type,
            route,
            body,
        })
    };
    for body in completions() {
        add(VISION, "/v1/completions", body);
    }
    for body in chat_completions() {
        add(VISION, "/v1/chat/completions", body);
    }
    add(VISION, "/v1/responses", responses_request());
    add(VISION, "/v1/messages", anthropic_request());
    let count_tokens = json!({"messages": greeting()});
    add(VISION, "/v1/messages/count_tokens", count_tokens);
    let tokenize = json!({"prompt": "é", "return_token_strs": true});
    add(VISION, "/tokenize", tokenize);
    add(VISION, "/detokenize", json!({"tokens": [195, 256]}));
    let embeddings = json!({
        "input": ["a", "bc"], "dimensions": 4, "encoding_format": "base64",
        "truncate_prompt_tokens": 1,
    });
    add(EMBEDDER, "/v1/embeddings", embeddings);
    let score = json!({"text_1": "a", "text_2": ["b", "c"]});
    add(EMBEDDER, "/score", score);
    let rerank = json!({
        "query": "a", "documents": ["bb", {"text": "c"}], "top_n": 1, "truncate_prompt_tokens": 2,
    });
    add(CLASSIFIER, "/v1/rerank", rerank);
    add(CLASSIFIER, "/classify", json!({"input": [[1, 2]]}));
    samples
}

#[test]
fn mutations_never_fail_the_server() {
    let servers = [VISION, EMBEDDER, CLASSIFIER].map(Server::start);
    let server_for = |sample: &Sample| {
        let mut servers = servers.iter();
        servers
            .find(|server| server.model_type == sample.model_type)
            .unwrap()
    };
    let samples = samples();
    let agent = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .build()
        .into();
    for sample in &samples {
        let is_accepted = server_for(sample).accepts(&agent, sample.route, &sample.body);
        assert!(is_accepted, "{}", sample.body);
    }
    let bodies: Vec<_> = samples.iter().map(|sample| sample.body.clone()).collect();
    let openapi = servers[0].save_openapi(&agent);
    let mutator = Mutator::new(&["server/src", "text/src/grammar", &openapi], &bodies);
    fuzz(1500, |random| {
        let mut sample = samples.iter().nth_random(random).clone();
        for _ in 0..random.u8(1..4) {
            mutator.mutate(&mut sample.body, random);
        }
        // Now and then, a request goes to a model that may not suit it.
        let server = match random.u8(..20) {
            0 => &servers[random.usize(..servers.len())],
            _ => server_for(&sample),
        };
        server.accepts(&agent, sample.route, &sample.body)
    });
}
