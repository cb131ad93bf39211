//! The fields that completions and chat completions share.

use engine::{Cut, Engine, Invalid, Params, Prompt};
use serde_json::{Map, Value, json};

use crate::constraints;
use crate::context::RequestContext;
use crate::fields::{Fields, shown};
use crate::footprint::text_bytes;

const MAX_ECHO_BYTES: usize = 64 << 20;

/// How a reply is written, as against what is generated.
#[derive(Clone, Copy, Default)]
pub struct Style {
    pub stream: bool,
    pub final_usage: bool,
    pub continuous_usage: bool,
    pub token_ids: bool,
    /// Write tokens in logprobs as `token_id:N`.
    pub tokens_as_ids: bool,
}

pub struct Common {
    pub params: Params,
    pub style: Style,
    pub request_id: Option<String>,
    truncation: Option<Truncation>,
}

struct Truncation {
    /// Absent for as many as fit.
    keep: Option<usize>,
    from_start: bool,
}

impl Common {
    /// The fields that say where and when a request runs, and how its prompt is cut, by default on
    /// this `side`.
    pub fn placement(
        context: &RequestContext,
        fields: &mut Fields,
        side: &str,
    ) -> Result<Self, Invalid> {
        let is_honoured = context.settings.has_priorities
            || fields
                .peek("priority")
                .is_some_and(|priority| priority == 0);
        let params = Params {
            cache_salt: fields.or("cache_salt", String::new())?,
            replica: fields.get("data_parallel_rank")?,
            adapter: fields
                .get("model")?
                .filter(|name| context.engine.adapters().contains(name)),
            priority: if is_honoured {
                fields.or("priority", 0)?
            } else {
                0
            },
            tenant: context.tenant,
            budget: context.budget.clone(),
            ..Params::default()
        };
        let request_id = fields.get::<String>("request_id")?;
        if let Some(long) = request_id.as_ref().filter(|id| id.len() > 256) {
            return Err(Invalid::value(
                "request_id",
                "at most 256 bytes",
                long.len(),
            ));
        }
        Ok(Self {
            params,
            style: Style::default(),
            request_id,
            truncation: Truncation::read(context.engine, fields, side)?,
        })
    }

    pub fn read(context: &RequestContext, fields: &mut Fields) -> Result<Self, Invalid> {
        context.engine.expect_generating()?;
        let placed = Self::placement(context, fields, "left")?;
        let stream = fields.or("stream", false)?;
        let mut options = fields.object("stream_options")?;
        let final_usage = stream && options.or("include_usage", false)?;
        let continuous_usage = final_usage && options.or("continuous_usage_stats", false)?;
        fields.absorb(options);
        let token_ids = fields.or("return_token_ids", false)?;
        let tokens_as_ids = fields.or("return_tokens_as_token_ids", false)?;
        let params = Params {
            n: fields.get("n")?,
            max_tokens: fields.get("max_tokens")?,

            min_tokens: fields.get("min_tokens")?,
            temperature: fields.get("temperature")?,
            top_p: fields.get("top_p")?,
            top_k: fields.get("top_k")?,
            min_p: fields.get("min_p")?,
            repetition_penalty: fields.get("repetition_penalty")?,
            frequency_penalty: fields.get("frequency_penalty")?,
            presence_penalty: fields.get("presence_penalty")?,
            logit_bias: logit_bias(fields.or("logit_bias", Map::new())?)?,
            allowed_token_ids: fields.get("allowed_token_ids")?,
            seed: fields
                .get::<i64>("seed")?
                .filter(|&seed| seed != -1)
                .map(|seed| seed as u64),
            stop: match fields.peek("stop") {
                Some(Value::String(_)) => vec![fields.require("stop")?],
                _ => fields.or("stop", Vec::new())?,
            },
            stop_token_ids: fields.or("stop_token_ids", Vec::new())?,
            ignore_eos: fields.or("ignore_eos", false)?,
            include_stop_str_in_output: fields.or("include_stop_str_in_output", false)?,
            keep_special_tokens: !fields.or(
                "skip_special_tokens",
                !context.engine.default_params().keep_special_tokens,
            )?,
            prompt_logprobs: fields.get("prompt_logprobs")?,
            stream,
            constraint: constraints::read(context, fields)?,
            ..placed.params
        };
        if stream && params.prompt_logprobs.is_some() {
            return Err(Invalid::new(
                "prompt_logprobs",
                "prompt_logprobs cannot be streamed; set stream to false",
            ));
        }
        refuse_unsupported(fields, params.n.unwrap_or(1))?;
        let style = Style {
            stream,
            final_usage,
            continuous_usage,
            token_ids,
            tokens_as_ids,
        };
        Ok(Self {
            params,
            style,
            ..placed
        })
    }

    pub fn charge_echoes(
        &self,
        context: &RequestContext,
        echoes: &[String],
    ) -> Result<(), Invalid> {
        let samples = self.params.n.unwrap_or(1).max(1) as usize;
        let total = echoes
            .iter()
            .map(String::len)
            .sum::<usize>()
            .saturating_mul(samples);
        if total > MAX_ECHO_BYTES {
            let limit = format_args!("of at most {MAX_ECHO_BYTES} bytes, counting each n times");
            return Err(Invalid::value("echo", limit, total));
        }
        context.charge(
            "echo",
            echoes.iter().map(|echo| text_bytes(echo)).sum::<usize>() * samples,
        )
    }

    pub fn truncates(&self) -> bool {
        self.truncation.is_some()
    }

    /// What is kept of a prompt, if the request asks for it to be cut and it is too long.
    pub fn truncated_prompt(&self, engine: &Engine, prompt: Prompt) -> Result<Prompt, Invalid> {
        match self.truncated(engine, prompt.tokens()) {
            Some(_) if prompt.has_images() => Err(Invalid::new(
                "truncate_prompt_tokens",
                "a prompt with images cannot be truncated; send less",
            )),
            kept => Ok(kept.map_or(prompt, Into::into)),
        }
    }

    pub fn truncated(&self, engine: &Engine, prompt: &[u32]) -> Option<Vec<u32>> {
        let room = engine
            .max_model_len()
            .saturating_sub(self.params.max_tokens.unwrap_or(1).max(0) as usize);
        kept(prompt, self.cut(room.max(1))?)
    }

    /// `room` is the most that fits.
    pub fn cut(&self, room: usize) -> Option<Cut> {
        self.truncation
            .as_ref()
            .map(|&Truncation { keep, from_start }| Cut {
                keep: keep.unwrap_or(room),
                from_start,
            })
    }
}

/// Gives nothing for a prompt that is short enough.
pub fn kept(prompt: &[u32], Cut { keep, from_start }: Cut) -> Option<Vec<u32>> {
    (keep < prompt.len()).then(|| {
        if from_start {
            &prompt[prompt.len() - keep..]
        } else {
            &prompt[..keep]
        }
        .into()
    })
}

impl Truncation {
    fn read(
        engine: &Engine,
        fields: &mut Fields,
        usual_side: &str,
    ) -> Result<Option<Self>, Invalid> {
        let limit = engine.max_model_len();
        let keep = match fields.get::<i64>("truncate_prompt_tokens")? {
            None => return Ok(None),
            Some(-1) => None,
            Some(keep) if (1..=limit as i64).contains(&keep) => Some(keep as usize),
            Some(keep) => {
                return Err(Invalid::value(
                    "truncate_prompt_tokens",
                    format_args!("-1, or from 1 to {limit}"),
                    keep,
                ));
            }
        };
        match fields
            .or("truncation_side", String::from(usual_side))?
            .as_str()
        {
            side @ ("left" | "right") => Ok(Some(Self {
                keep,
                from_start: side == "left",
            })),
            side => Err(Invalid::value(
                "truncation_side",
                "left or right",
                shown(&side.into()),
            )),
        }
    }
}

fn logit_bias(map: Map<String, Value>) -> Result<Vec<(i64, f64)>, Invalid> {
    let entry = |(key, bias): (String, Value)| {
        let malformed = || {
            Invalid::value(
                "logit_bias",
                "a map from token ids to numbers",
                shown(&json!({&key: bias})),
            )
        };
        key.parse().ok().zip(bias.as_f64()).ok_or_else(malformed)
    };
    map.into_iter().map(entry).collect()
}

/// Fields that would change the answer if they were honoured. Those that would not are only
/// reported.
fn refuse_unsupported(fields: &mut Fields, n: i64) -> Result<(), Invalid> {
    fields.refuse("structural_tag", &[], "use a grammar")?;
    fields.refuse("use_beam_search", &[json!(false)], "sample with n")?;
    fields.refuse(
        "best_of",
        &[json!(n)],
        "sample with n and logprobs, and choose",
    )?;
    fields.refuse("bad_words", &[json!([])], "ban tokens with logit_bias")?;
    fields.refuse(
        "logprob_token_ids",
        &[json!([])],
        "use allowed_token_ids or more logprobs",
    )?;
    fields.refuse(
        "multi_modal_data",
        &[],
        "send images as image_url parts of a chat",
    )?;
    fields.refuse("prompt_embeds", &[], "send text or token ids")?;
    for key in [
        "logits_processors",
        "repetition_detection",
        "kv_transfer_params",
    ] {
        fields.refuse(key, &[], "leave it out")?;
    }
    Ok(())
}
