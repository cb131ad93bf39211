//! The APIs that `bench serve` speaks: the bodies of their requests, and what their replies tell.

use serde_json::{Value, json};

use super::dataset::SampleRequest;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Completions,
    Chat,
    Responses,
    Embeddings,
    ChatEmbeddings,
    Pooling,
    Rerank,
}

impl Api {
    /// The API of a route with a known name, or else `self`.
    pub fn at(self, route: &str) -> Self {
        // The first match counts, so the chat route comes before the one that it ends with.
        let known = [
            Self::Chat,
            Self::Completions,
            Self::Responses,
            self,
            Self::Embeddings,
            Self::Pooling,
            Self::Rerank,
        ];
        let serves = |api: &Self| route.ends_with(api.route().trim_start_matches("/v1"));
        known.into_iter().find(serves).unwrap_or(self)
    }

    pub fn route(self) -> &'static str {
        match self {
            Self::Completions => "/v1/completions",
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Embeddings | Self::ChatEmbeddings => "/v1/embeddings",
            Self::Pooling => "/pooling",
            Self::Rerank => "/v1/rerank",
        }
    }

    /// Whether it streams tokens. The others reply once, with vectors or scores.
    pub fn generates(self) -> bool {
        matches!(self, Self::Completions | Self::Chat | Self::Responses)
    }

    /// Whether a request may hold several prompts.
    pub fn takes_batches(self) -> bool {
        matches!(self, Self::Embeddings | Self::Pooling | Self::Rerank)
    }

    pub(super) fn takes_token_ids(self) -> bool {
        matches!(self, Self::Completions | Self::Embeddings | Self::Pooling)
    }

    /// The embeddings or scores that a request asks for. A rerank's first prompt is its query.
    pub(super) fn num_inputs(self, request: &SampleRequest) -> usize {
        request.prompts.len() - usize::from(self == Self::Rerank)
    }

    pub(super) fn body(self, request: &SampleRequest) -> Value {
        let prompts = &request.prompts;
        let prompt = &prompts[0];
        let messages = || json!([{"role": "user", "content": prompt}]);
        let max_tokens = request.output_len;
        let mut body = match self {
            Self::Completions => json!({"prompt": prompt, "max_tokens": max_tokens}),
            Self::Chat => json!({"messages": messages(), "max_tokens": max_tokens}),
            Self::Responses => {
                json!({"input": prompt, "max_output_tokens": max_tokens, "store": false})
            }
            Self::Embeddings | Self::Pooling => json!({"input": prompts}),
            Self::ChatEmbeddings => json!({"messages": messages()}),
            Self::Rerank => json!({"query": prompt, "documents": prompts[1..]}),
        };
        if self.generates() {
            body["stream"] = true.into();
        } else {
            // The context of many such models is shorter than the default prompt.
            body["truncate_prompt_tokens"] = (-1).into();
        }
        if matches!(self, Self::Completions | Self::Chat) {
            body["stream_options"] = json!({"include_usage": true});
        }
        body
    }

    /// The text of a chunk that has a token, which is empty for reasoning and tool calls.
    pub(super) fn token_text(self, chunk: &Value) -> Option<&str> {
        if self == Self::Responses {
            return match chunk["type"].as_str()? {
                "response.output_text.delta" => chunk["delta"].as_str(),
                event => event.ends_with(".delta").then_some(""),
            };
        }
        let choice = &chunk["choices"][0];
        let delta = &choice["delta"];
        let text = choice["text"].as_str().or(delta["content"].as_str());
        let text = text.unwrap_or_default();
        // A chat's first chunk only names the role.
        let is_role_only = delta["role"].is_string() && text.is_empty();
        (choice.is_object() && !is_role_only).then_some(text)
    }
}

/// The prompt and output tokens that a reply or a chunk counts.
pub(super) fn token_counts(reply: &Value) -> Option<[usize; 2]> {
    let usage = &reply.get("response").unwrap_or(reply)["usage"];
    let count = |keys: &[&str]| keys.iter().find_map(|&key| usage[key].as_u64());
    // A rerank's usage may have only a total.
    let prompt = count(&["prompt_tokens", "input_tokens", "total_tokens"])?;
    let output = count(&["completion_tokens", "output_tokens"]).unwrap_or(0);
    Some([prompt as usize, output as usize])
}

/// The error with which a chunk ends its stream.
pub(super) fn stream_error(chunk: &Value) -> Option<&Value> {
    if chunk["type"] == "error" {
        return Some(chunk);
    }
    let error = &chunk.get("response").unwrap_or(chunk)["error"];
    (!error.is_null()).then_some(error)
}
