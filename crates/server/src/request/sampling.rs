//! The sampling parameters and output options of every request that generates.

use config::Params;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::body::JsonObject;
use super::coerce::{as_bool, as_integer, as_number};
use super::context::RequestContext;
use super::deserialize::StringOr;
use crate::error::{ApiError, Result, is_empty_list, quote, reject, reject_unless};

/// A field that is absent takes its default from the model's generation_config.json.
#[derive(Default, Deserialize, ToSchema)]
pub struct SamplingParams {
    #[schema(minimum = 1, maximum = 16384)]
    pub n: Option<i64>,
    #[schema(minimum = 0)]
    pub max_tokens: Option<i64>,
    /// Overrides `max_tokens`.
    #[schema(minimum = 0)]
    pub max_completion_tokens: Option<i64>,
    #[schema(minimum = 0)]
    min_tokens: Option<i64>,
    #[schema(minimum = 0, maximum = 2)]
    pub temperature: Option<f64>,
    #[schema(exclusive_minimum = 0, maximum = 1)]
    pub top_p: Option<f64>,
    #[schema(minimum = -1)]
    top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f64>,
    #[schema(exclusive_minimum = 0, maximum = 1000000)]
    repetition_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f64>,
    /// From token ids to biases of -100 to 100.
    #[schema(value_type = Option<std::collections::HashMap<String, f64>>)]
    logit_bias: Option<JsonObject>,
    allowed_token_ids: Option<Vec<i64>>,
    /// Words that the output must not have.
    #[schema(max_items = 1024)]
    bad_words: Option<Vec<String>>,
    /// -1 is no seed.
    seed: Option<i64>,
    #[schema(inline)]
    pub stop: Option<StringOr<Vec<String>>>,
    stop_token_ids: Option<Vec<i64>>,
    ignore_eos: Option<bool>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    #[schema(minimum = 0)]
    pub prompt_logprobs: Option<i64>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    return_token_ids: Option<bool>,
    /// Writes the tokens in logprobs as `token_id:N`.
    return_tokens_as_token_ids: Option<bool>,

    // These are not supported.
    #[schema(ignore)]
    use_beam_search: Option<Value>,
    #[schema(ignore)]
    best_of: Option<Value>,
    #[schema(ignore)]
    logprob_token_ids: Option<Value>,
    #[schema(ignore)]
    multi_modal_data: Option<Value>,
    #[schema(ignore)]
    prompt_embeds: Option<Value>,
    #[schema(ignore)]
    logits_processors: Option<Value>,
    #[schema(ignore)]
    repetition_detection: Option<Value>,
    #[schema(ignore)]
    kv_transfer_params: Option<Value>,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// How a response is written.
#[derive(Clone, Copy, Default)]
pub struct OutputOptions {
    pub stream: bool,
    pub include_usage: bool,
    pub continuous_usage_stats: bool,
    pub return_token_ids: bool,
    pub return_tokens_as_token_ids: bool,
}

impl SamplingParams {
    pub fn output_options(&self, context: &mut RequestContext) -> OutputOptions {
        let settings = context.settings;
        let ignored = &mut context.ignored;
        let stream = self.stream.unwrap_or(false);
        let options = self.stream_options.unwrap_or_default();
        let is_on = |option: Option<bool>| settings.force_include_usage || option == Some(true);
        let include_usage = stream && is_on(options.include_usage);
        if !stream && options.include_usage.is_some() {
            ignored.push("stream_options.include_usage");
        }
        if !include_usage && options.continuous_usage_stats.is_some() {
            ignored.push("stream_options.continuous_usage_stats");
        }
        OutputOptions {
            stream,
            include_usage,
            continuous_usage_stats: include_usage && is_on(options.continuous_usage_stats),
            return_token_ids: self.return_token_ids.unwrap_or(false),
            return_tokens_as_token_ids: self
                .return_tokens_as_token_ids
                .unwrap_or(settings.return_tokens_as_token_ids),
        }
    }

    /// Adds these to `base`. The engine checks their ranges.
    pub fn into_params(self, context: &RequestContext, base: Params) -> Result<Params> {
        let stream = self.stream.unwrap_or(false);
        if stream && self.prompt_logprobs.is_some() {
            let message = "prompt_logprobs cannot be streamed; set stream to false";
            return Err(ApiError::bad_field("prompt_logprobs", message));
        }
        self.reject_unsupported()?;
        let stop = match self.stop {
            None => Vec::new(),
            Some(StringOr::String(stop)) => vec![stop],
            Some(StringOr::Other(stops)) => stops,
        };
        let keep_special_tokens = match self.skip_special_tokens {
            Some(skip) => !skip,
            None => context.engine.default_params().keep_special_tokens,
        };
        Ok(Params {
            n: self.n,
            max_tokens: self.max_completion_tokens.or(self.max_tokens),
            min_tokens: self.min_tokens,
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            presence_penalty: self.presence_penalty,
            logit_bias: parse_logit_bias(self.logit_bias.unwrap_or_default())?,
            allowed_token_ids: self.allowed_token_ids,
            bad_words: self.bad_words.unwrap_or_default(),
            seed: self.seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
            stop,
            stop_token_ids: self.stop_token_ids.unwrap_or_default(),
            ignore_eos: self.ignore_eos.unwrap_or(false),
            include_stop_str_in_output: self.include_stop_str_in_output.unwrap_or(false),
            keep_special_tokens,
            prompt_logprobs: self.prompt_logprobs,
            stream,
            ..base
        })
    }

    /// For a protocol whose response holds one sequence and no logprobs.
    pub fn expect_single_sequence(&self) -> Result<()> {
        if let Some(n) = self.n.filter(|&n| n != 1) {
            return Err(ApiError::unsupported("n", n, "send several requests"));
        }
        if let Some(count) = self.prompt_logprobs {
            return Err(ApiError::unsupported(
                "prompt_logprobs",
                count,
                "use chat completions",
            ));
        }
        Ok(())
    }

    fn reject_unsupported(&self) -> Result<()> {
        let is_false = |value: &Value| as_bool(value) == Some(false);
        reject_unless(
            "use_beam_search",
            &self.use_beam_search,
            is_false,
            "sample with n",
        )?;
        let is_n = |value: &Value| as_integer(value) == Some(self.n.unwrap_or(1));
        let advice = "sample with n and logprobs, and choose";
        reject_unless("best_of", &self.best_of, is_n, advice)?;
        let advice = "use allowed_token_ids or more logprobs";
        reject_unless(
            "logprob_token_ids",
            &self.logprob_token_ids,
            is_empty_list,
            advice,
        )?;
        let advice = "send images as image_url parts of a chat";
        reject("multi_modal_data", &self.multi_modal_data, advice)?;
        reject(
            "prompt_embeds",
            &self.prompt_embeds,
            "send text or token ids",
        )?;
        let advice = "leave it out";
        reject("logits_processors", &self.logits_processors, advice)?;
        reject("repetition_detection", &self.repetition_detection, advice)?;
        reject("kv_transfer_params", &self.kv_transfer_params, advice)
    }
}

fn parse_logit_bias(biases: JsonObject) -> Result<Vec<(i64, f64)>> {
    let mut parsed = Vec::new();
    for (key, value) in biases {
        let (Ok(token_id), Some(bias)) = (key.parse(), as_number(&value)) else {
            let entry = quote(JsonObject::from_iter([(key, value)]));
            let expected = "a map from token ids to numbers";
            return Err(ApiError::bad_value("logit_bias", expected, entry));
        };
        parsed.push((token_id, bias));
    }
    Ok(parsed)
}
