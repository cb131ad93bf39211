//! Every body gets a whole reply, and none a 5xx.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::configs::IMAGE;
use crate::json::{Mutator, NthRandom};
use crate::{ShownOnPanic, fuzz, model};

struct Server {
    process: Child,
    url: String,
    _folder: tempfile::TempDir,
}

impl Server {
    fn start(family: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        model::write(
            folder.path(),
            model::folders()
                .iter()
                .find(|files| files["config.json"]["model_type"] == family)
                .unwrap(),
        );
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
        let mut log = BufReader::new(process.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok);
        let url = log
            .find_map(|line| {
                Some(
                    line.split_once("serving at ")?
                        .1
                        .split_once("/v1")?
                        .0
                        .into(),
                )
            })
            .unwrap();
        std::thread::spawn(|| {
            log.filter(|line| line.contains("panicked"))
                .for_each(|line| println!("{line}"))
        });
        Self {
            process,
            url,
            _folder: folder,
        }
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

/// For the server of a vision model, an embedder or a classifier.
fn samples() -> Vec<(usize, &'static str, Value)> {
    let schema = json!({"type": "object", "required": ["a"], "$defs": {"n": {"type": "integer", "minimum": 1}}, "properties": {
        "a": {"anyOf": [{"$ref": "#/$defs/n"}, {"enum": ["x"]}]}, "b": {"type": "array", "items": {"type": "string", "pattern": "a+"}}}});
    let said = json!([{"role": "user", "content": "Hi"}]);
    let function = json!({"name": "f", "parameters": schema, "strict": true});
    let constrained = |format: Value| {
        (
            0,
            "/v1/chat/completions",
            json!({"messages": said, "max_tokens": 4, "structured_outputs": format}),
        )
    };
    vec![
        (
            0,
            "/v1/completions",
            json!({"prompt": ["a", "é"], "max_tokens": 3, "n": 2, "echo": true, "logprobs": 1, "stop": ["é"], "seed": 1,
            "temperature": 0.7, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "logit_bias": {"5": 1}, "min_tokens": 1, "stream": true}),
        ),
        (
            0,
            "/v1/completions",
            json!({"prompt": [[1, 2, 3]], "max_tokens": 3, "prompt_logprobs": 1, "allowed_token_ids": [4, 256],
            "repetition_penalty": 1.1, "frequency_penalty": 1, "truncate_prompt_tokens": 2, "stop_token_ids": [4], "return_token_ids": true}),
        ),
        (
            0,
            "/v1/chat/completions",
            json!({"max_tokens": 4, "logprobs": true, "top_logprobs": 1, "mm_processor_kwargs": {"max_pixels": 512},
            "messages": [{"role": "user", "content": [{"type": "text", "text": "<|image_pad|>"}, {"type": "image_url", "image_url": {"url": IMAGE}}]}]}),
        ),
        (
            0,
            "/v1/chat/completions",
            json!({"max_tokens": 4, "stream": true, "stream_options": {"include_usage": true}, "thinking_token_budget": 1,
            "tools": [{"type": "function", "function": function}], "tool_choice": "required", "chat_template_kwargs": {"a": 1},
            "messages": [{"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]},
                {"role": "tool", "tool_call_id": "1", "content": "2"}]}),
        ),
        constrained(json!({"json": schema})),
        constrained(json!({"regex": r"\d{1,3}(a|[^b])+"})),
        constrained(json!({"choice": ["yes", "no"]})),
        constrained(
            json!({"grammar": "root ::= (a \"\\x41\")+ # c\na ::= [^\\u0041-z]{1,2} | \"(\" root . \")\""}),
        ),
        (
            0,
            "/v1/responses",
            json!({"max_output_tokens": 4, "stream": true, "instructions": "a", "reasoning": {"effort": "low"},
            "text": {"format": {"type": "json_schema", "name": "n", "schema": schema}}, "tools": [{"type": "function", "name": "f"}],
            "input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]},
                {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}, {"type": "function_call_output", "call_id": "1", "output": "2"}]}),
        ),
        (
            0,
            "/v1/messages",
            json!({"max_tokens": 4, "system": "a", "stop_sequences": ["b"], "thinking": {"type": "enabled", "budget_tokens": 1},
            "tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"},
            "messages": [{"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]}]}),
        ),
        (0, "/v1/messages/count_tokens", json!({"messages": said})),
        (
            0,
            "/tokenize",
            json!({"prompt": "é", "return_token_strs": true}),
        ),
        (0, "/detokenize", json!({"tokens": [195, 256]})),
        (
            1,
            "/v1/embeddings",
            json!({"input": ["a", "bc"], "dimensions": 4, "encoding_format": "base64", "truncate_prompt_tokens": 1}),
        ),
        (1, "/score", json!({"text_1": "a", "text_2": ["b", "c"]})),
        (
            2,
            "/v1/rerank",
            json!({"query": "a", "documents": ["bb", {"text": "c"}], "top_n": 1, "truncate_prompt_tokens": 2}),
        ),
        (2, "/classify", json!({"input": [[1, 2]]})),
    ]
}

#[test]
fn mutations_never_fail_the_server() {
    let servers = ["qwen2_5_vl", "bert", "xlm-roberta"].map(Server::start);
    let samples = samples();
    let agent = ureq::Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .build()
        .into();
    samples.iter().for_each(|(server, route, body)| {
        assert!(servers[*server].accepts(&agent, route, body), "{body}")
    });
    let bodies: Vec<_> = samples.iter().map(|(.., body)| body.clone()).collect();
    let mutator = Mutator::new(&["server/src", "text/src/grammar"], &bodies);
    fuzz(1500, |random| {
        let (server, route, mut body) = samples.iter().nth_random(random).clone();
        (0..random.u8(1..4)).for_each(|_| mutator.mutate(&mut body, random));
        servers[if random.u8(..20) == 0 {
            random.usize(..3)
        } else {
            server
        }]
        .accepts(&agent, route, &body)
    });
}
