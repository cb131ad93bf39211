//! The tokens that calibration runs on.

use std::path::{Path, PathBuf};

use config::GenerationConfig;
use engine::{Engine, Options, Params};
use ops::{Result, bail, error};
use serde_json::Value;

use crate::Progress;
use crate::data::{self, Data, DataSpec, Record};
use crate::layerwise::Layerwise;

/// With fewer tokens, statistics say more about the text than about the model.
const MIN_ADVISED_TOKENS: usize = 4096;
/// Text is read for each sample as if every token took this many bytes.
const BYTES_PER_TOKEN: usize = 8;

/// `page` comes last, since a table may have numbers under that name.
const WANTED: DataSpec = DataSpec {
    columns: &["text", "content", "prompt", "page"],
    takes_text: true,
    keeps_blank_rows: false,
};

#[derive(Clone, Debug)]
pub struct Calibration {
    /// Without one, the model generates the text.
    pub file: Option<PathBuf>,
    pub samples: usize,
    /// Tokens in each sample, if the context allows.
    pub length: usize,
}

impl Calibration {
    pub const SAMPLES: usize = 64;
    pub const LENGTH: usize = 512;

    /// The file's text, if there is a file.
    pub(crate) fn text(&self) -> Result<Option<String>> {
        let Some(path) = &self.file else {
            return Ok(None);
        };
        let text = match data::read(path, &WANTED)? {
            Data::Text(text) => text,
            Data::Records(records) => records
                .iter()
                .map(|record| record_text(record, path))
                .collect::<Result<Vec<_>>>()?
                .join("\n\n"),
        };
        if text.trim().is_empty() {
            bail!(
                "bad-data",
                "{} has no text; give --calibration some pages of what the model will read",
                path.display()
            );
        }
        Ok(Some(text))
    }

    pub(crate) fn sequences(&self, model: &Layerwise, progress: Progress) -> Result<Vec<Vec<u32>>> {
        let length = self.length.min(model.max_model_len());
        let Some(text) = self.text()? else {
            return self.generate(model, length, progress);
        };
        let sequences = self.sample_text(&text, model, length)?;
        let tokens: usize = sequences.iter().map(Vec::len).sum();
        if tokens < MIN_ADVISED_TOKENS.min(self.samples * length / 2) {
            tracing::warn!(
                "the calibration text has only {tokens} tokens; {} would give a better model",
                self.samples * length
            );
        }
        Ok(sequences)
    }

    /// Samples from all parts of the text. Only what they need is tokenized, so a large file costs
    /// little.
    fn sample_text(&self, text: &str, model: &Layerwise, length: usize) -> Result<Vec<Vec<u32>>> {
        if text.len() <= self.samples * length * BYTES_PER_TOKEN {
            let bos = model.encode("", true)?;
            let tokens = model.encode(text, false)?;
            let windows: Vec<_> = tokens
                .chunks(length.saturating_sub(bos.len()).max(1))
                .collect();
            let count = self.samples.min(windows.len());
            return Ok((0..count)
                .map(|index| {
                    bos.iter()
                        .chain(windows[index * windows.len() / count])
                        .copied()
                        .take(length)
                        .collect()
                })
                .collect());
        }
        let boundary = |index: usize| {
            (index..text.len())
                .find(|&index| text.is_char_boundary(index))
                .unwrap_or(text.len())
        };
        let sample = |index: usize| {
            let start = index * text.len() / self.samples;
            let mut tokens = model.encode(
                &text[boundary(start)..boundary(start + length * BYTES_PER_TOKEN)],
                true,
            )?;
            tokens.truncate(length);
            Ok(tokens)
        };
        (0..self.samples).map(sample).collect()
    }

    /// Self-calibration: the model continues one random token for each sample, with fixed seeds.
    fn generate(
        &self,
        model: &Layerwise,
        length: usize,
        progress: Progress,
    ) -> Result<Vec<Vec<u32>>> {
        let engine = Engine::start(Options {
            quantization: Some("int8".into()),
            generation_config: GenerationConfig::Neutral,
            max_model_len: Some(length.max(3)),
            enable_prefix_caching: false,
            ..model.options().clone()
        })?;
        let mut random = fastrand::Rng::with_seed(0);
        let bos = model.encode("", true)?;
        let tokens = model.tokenizer().id_limit().min(engine.vocabulary());
        let mut sequences = Vec::new();
        let mut requests = Vec::new();
        for seed in 0..self.samples as u64 {
            // Low ids are the common tokens.
            let prompt = [
                &bos[..bos.len().min(1)],
                &[random.u32(..tokens.min(8192) as u32)],
            ]
            .concat();
            let params = Params {
                seed: Some(seed),
                ignore_eos: true,
                stream: true,
                ..Params::default()
            };
            requests.extend(
                engine
                    .requests(vec![prompt.clone()], &params)
                    .map_err(|invalid| error!("bad-flag", "{invalid}"))?,
            );
            sequences.push(prompt);
        }
        let mut done = sequences.iter().map(Vec::len).sum();
        let total = self.samples * engine.max_model_len();
        engine.run(requests, |output| {
            done += output.tokens.len();
            sequences[output.index].extend(output.tokens);
            progress("writing calibration text", done, total);
        })?;
        Ok(sequences)
    }
}

/// A record that has a conversation often repeats only its first turn as a prompt.
fn record_text(record: &Record, path: &Path) -> Result<String> {
    fn turn_texts(turn: &Value) -> Vec<&str> {
        match ["content", "value", "text"]
            .into_iter()
            .find_map(|key| turn.get(key))
            .unwrap_or(turn)
        {
            Value::Array(parts) => parts.iter().flat_map(turn_texts).collect(),
            other => Vec::from_iter(other.as_str()),
        }
    }
    let turns = ["messages", "conversations"]
        .into_iter()
        .find_map(|key| record.fields.get(key)?.as_array());
    let column_text = || {
        WANTED
            .columns
            .iter()
            .find_map(|key| record.text(key))
            .map(String::from)
    };
    let text = turns
        .map(|turns| {
            turns
                .iter()
                .flat_map(turn_texts)
                .collect::<Vec<_>>()
                .join("\n")
        })
        .or_else(column_text);
    text.ok_or_else(|| {
        record.missing_fields_error(
            path,
            "text, page, content, prompt, messages or conversations",
        )
    })
}
