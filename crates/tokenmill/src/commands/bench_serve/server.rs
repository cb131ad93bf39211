//! The flags of `bench serve` that name the server, and say what each request holds.

use checkpoint::Config;
use clap::Args;
use clap::builder::PossibleValuesParser;
use lab::{Api, BenchClient};
use serde_json::{Map, Value, json};

use super::name_and_value;
use crate::flags::values::json_object;

const BACKENDS: [(&str, Api); 9] = [
    ("openai", Api::Completions),
    ("vllm", Api::Completions),
    ("tokenmill", Api::Completions),
    ("openai-chat", Api::Chat),
    ("openai-responses", Api::Responses),
    ("openai-embeddings", Api::Embeddings),
    ("openai-embeddings-chat", Api::ChatEmbeddings),
    ("vllm-pooling", Api::Pooling),
    ("vllm-rerank", Api::Rerank),
];

#[derive(Args)]
#[command(next_help_heading = "Server")]
pub struct ServerFlags {
    /// The API to use. openai, vllm and tokenmill are all the completions API
    #[arg(long, alias = "endpoint-type", default_value = "openai")]
    #[arg(value_parser = PossibleValuesParser::new(BACKENDS.map(|(name, _)| name)))]
    pub backend: String,
    /// The server's URL, instead of --host and --port
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// The server's host
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The server's port
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The route [default: that of --backend]
    #[arg(long, value_name = "PATH")]
    endpoint: Option<String>,
    /// Headers for each request. OPENAI_API_KEY is sent as the API key
    #[arg(long, value_name = "NAME=VALUE", num_args = 1.., value_parser = name_and_value)]
    header: Vec<(String, String)>,
    /// The model name in requests [default: the server's first model]
    #[arg(long)]
    model: Option<String>,
    /// The model name in requests, which overrides --model
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Do not verify the server's TLS certificate
    #[arg(long)]
    insecure: bool,
    /// The start of each request's X-Request-Id [default: bench- and a random part]
    #[arg(long, value_name = "TEXT")]
    request_id_prefix: Option<String>,
    #[command(flatten)]
    sampling: RequestFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Requests")]
struct RequestFlags {
    /// Keep generating after the EOS token. Always on for generated prompts
    #[arg(long)]
    ignore_eos: bool,
    /// The temperature in each request
    #[arg(long)]
    temperature: Option<f64>,
    /// The top_p in each request
    #[arg(long)]
    top_p: Option<f64>,
    /// The top_k in each request
    #[arg(long, allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// The min_p in each request
    #[arg(long, value_name = "X")]
    min_p: Option<f64>,
    /// The frequency_penalty in each request
    #[arg(long, allow_negative_numbers = true, value_name = "X")]
    frequency_penalty: Option<f64>,
    /// The presence_penalty in each request
    #[arg(long, allow_negative_numbers = true, value_name = "X")]
    presence_penalty: Option<f64>,
    /// The repetition_penalty in each request
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f64>,
    /// The number of top logprobs to ask for with each token
    #[arg(long, value_name = "N")]
    logprobs: Option<u32>,
    /// Extra fields for each request body
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    extra_body: Option<Config>,
}

impl ServerFlags {
    pub fn api(&self) -> Api {
        let named = BACKENDS.iter().find(|(name, _)| *name == self.backend);
        let api = named.map_or(Api::Completions, |(_, api)| *api);
        self.endpoint.as_ref().map_or(api, |route| api.at(route))
    }

    /// Generated prompts mean nothing, so their replies run to the full length.
    pub fn client(&self, has_generated_prompts: bool) -> BenchClient {
        let api = self.api();
        let url = self.url();
        let random_prefix = || format!("bench-{:08x}-", fastrand::u32(..));
        let mut fields = self.sampling.fields(api, has_generated_prompts);
        if let Some(model) = self.served_model_name.as_ref().or(self.model.as_ref()) {
            fields.entry("model").or_insert(json!(model));
        }
        BenchClient {
            base_url: url.trim_end_matches('/').trim_end_matches("/v1").into(),
            endpoint: self.endpoint.as_deref().unwrap_or(api.route()).into(),
            api,
            headers: self.headers(),
            request_id_prefix: self.request_id_prefix.clone().unwrap_or_else(random_prefix),
            fields,
            agent: BenchClient::agent(self.insecure),
        }
    }

    /// Without its owner or folder.
    pub fn short_model_name(&self) -> Option<&str> {
        self.model
            .as_ref()?
            .trim_end_matches('/')
            .rsplit('/')
            .next()
    }

    fn url(&self) -> String {
        if let Some(url) = &self.base_url {
            return url.clone();
        }
        let is_ipv6 = self.host.contains(':');
        if is_ipv6 {
            let address = self.host.trim_matches(['[', ']']);
            format!("http://[{address}]:{}", self.port)
        } else {
            format!("http://{}:{}", self.host, self.port)
        }
    }

    fn headers(&self) -> Vec<(String, String)> {
        let mut headers = self.header.clone();
        let has_key = headers
            .iter()
            .any(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        if !has_key && let Ok(key) = std::env::var("OPENAI_API_KEY") {
            headers.insert(
                0,
                ("Authorization".into(), format!("Bearer {}", key.trim())),
            );
        }
        headers
    }
}

impl RequestFlags {
    /// The fields of every request. `--extra-body` overrides the other flags.
    fn fields(&self, api: Api, has_generated_prompts: bool) -> Map<String, Value> {
        let ignores_eos = self.ignore_eos || (has_generated_prompts && api.generates());
        let mut sampling = vec![
            ("ignore_eos", json!(ignores_eos.then_some(true))),
            ("temperature", json!(self.temperature)),
            ("top_p", json!(self.top_p)),
            ("top_k", json!(self.top_k)),
            ("min_p", json!(self.min_p)),
            ("frequency_penalty", json!(self.frequency_penalty)),
            ("presence_penalty", json!(self.presence_penalty)),
            ("repetition_penalty", json!(self.repetition_penalty)),
        ];
        if let Some(count) = self.logprobs {
            sampling.extend(match api {
                Api::Chat => vec![("logprobs", json!(true)), ("top_logprobs", json!(count))],
                Api::Responses => vec![
                    ("include", json!(["message.output_text.logprobs"])),
                    ("top_logprobs", json!(count)),
                ],
                _ => vec![("logprobs", json!(count))],
            });
        }
        let extra_body = self.extra_body.clone().unwrap_or_default();
        let mut fields = extra_body.entries().clone();
        for (key, value) in sampling.into_iter().filter(|(_, value)| !value.is_null()) {
            if api.generates() {
                fields.entry(key).or_insert(value);
            } else {
                let flag = key.replace('_', "-");
                tracing::info!("notice: --{flag} has no effect: this API generates no tokens");
            }
        }
        fields
    }
}
