//! Input for pooling models: embeddings, classification and scores.

use std::borrow::Cow;
use std::sync::Arc;

use config::{Invalid, Params, PoolingParams};
use plan::pooling::{DOCUMENT_MARK, InputOptions, Layout};
use text::{EncodeOptions, Passage, Truncation};

use super::InputProcessor;
use super::limits::CallSize;
use crate::request::{Request, ValidatedParams};

/// In the vectors of one call: OpenAI's 2,048 inputs, at 4,096 dimensions.
const MAX_NUMBERS: usize = 1 << 23;

impl InputProcessor {
    /// The tokens of a text, or of a query and a document, in the model's format.
    pub fn pooling_input(
        &self,
        field: &str,
        text: &str,
        document: Option<&str>,
        options: &InputOptions,
    ) -> Result<Passage, Invalid> {
        let format = &self.pooler()?.format;
        let render = |text, document| {
            let rendered = format.render(text, document, options);
            rendered.map_err(|error| Invalid::new(field, error.message))
        };
        let Some(rendered) = render(text, document)? else {
            let mut first = format!("{}{text}", format.prompt);
            let mut second = document;
            if let Layout::Concatenated = format.layout {
                first.extend(second.take());
            }
            return self.tokenize_passage(field, &first, second, &options.encoding);
        };

        let mut encoding = options.encoding.clone();
        encoding.add_special_tokens &= matches!(format.layout, Layout::ScoreTemplate(_));
        let tokenize = |text: &str, cut| {
            let encoding = EncodeOptions {
                cut,
                ..encoding.clone()
            };
            self.tokenize_passage(field, text, None, &encoding)
        };
        let Some(Truncation {
            keep,
            from_start: false,
        }) = encoding.cut
        else {
            return tokenize(&rendered, encoding.cut);
        };
        // One token more shows whether it needs truncating.
        let one_more = Truncation {
            keep: keep + 1,
            from_start: false,
        };
        let mut passage = tokenize(&rendered, Some(one_more))?;
        if passage.tokens.len() <= keep {
            return Ok(passage);
        }

        // The model answers at the template's end, so truncation keeps that suffix.
        let marked = render(DOCUMENT_MARK, document.map(|_| DOCUMENT_MARK))?.unwrap_or_default();
        let (_, suffix) = marked.rsplit_once(DOCUMENT_MARK).unwrap_or_default();
        let suffix = tokenize(suffix, None)?.tokens;
        let special_tokens = tokenize("", None)?.tokens;
        let num_leading_special = std::iter::zip(&special_tokens, &passage.tokens)
            .take_while(|(a, b)| a == b)
            .count();
        let suffix = suffix.get(num_leading_special..).unwrap_or_default();
        if suffix.len() >= keep {
            let expected = format!(
                "above the {} tokens that end the model's template",
                suffix.len()
            );
            return Err(Invalid::value("truncate_prompt_tokens", expected, keep));
        }
        passage.tokens.truncate(keep - suffix.len());
        passage.tokens.extend(suffix);
        Ok(passage)
    }

    /// Tokenizes a text, or a pair of texts.
    fn tokenize_passage(
        &self,
        field: &str,
        text: &str,
        text_pair: Option<&str>,
        options: &EncodeOptions,
    ) -> Result<Passage, Invalid> {
        let tokenizer = self.tokenizer_for(field, text.len() + text_pair.map_or(0, str::len))?;
        let do_lower_case = self.pooler()?.lowercases;
        let normalize = |text| {
            if do_lower_case {
                Cow::Owned(str::to_lowercase(text))
            } else {
                Cow::Borrowed(text)
            }
        };
        tokenizer
            .passage(
                &normalize(text),
                text_pair.map(normalize).as_deref(),
                options,
            )
            .map_err(|error| self.tokenization_error(field, error))
    }

    /// One request for each passage.
    pub fn pooling_requests(
        &self,
        field: &str,
        passages: Vec<Passage>,
        pooling: PoolingParams,
        params: &Params,
    ) -> Result<Vec<Request>, Invalid> {
        let pooling = self.pooler()?.rules(pooling)?;
        let size = CallSize {
            num_sequences: passages.len(),
            num_tokens: passages.iter().map(|passage| passage.tokens.len()).sum(),
        };
        size.validate(field)?;
        let (num_vectors, unit) = if pooling.per_token {
            (size.num_tokens, "tokens")
        } else {
            (size.num_sequences, "inputs")
        };
        let max_vectors = MAX_NUMBERS / pooling.width;
        if num_vectors > max_vectors {
            let expected =
                format!("at most {max_vectors} {unit}, for a reply of {MAX_NUMBERS} numbers");
            return Err(Invalid::value(field, expected, num_vectors));
        }
        let validated = Arc::new(ValidatedParams {
            pooling: Some(pooling),
            ..self.validate_params(params)?
        });
        size.charge(field, &validated)?;

        let mut requests = Vec::new();
        for (index, passage) in passages.into_iter().enumerate() {
            self.validate_passage(field, index, &passage.tokens)?;
            requests.push(Request {
                prompt: passage.tokens.into(),
                second_text: passage.second_text,
                max_tokens: 0,
                seed: None,
                params: validated.clone(),
            });
        }
        Ok(requests)
    }

    fn validate_passage(&self, field: &str, index: usize, tokens: &[u32]) -> Result<(), Invalid> {
        self.validate_token_ids(field, tokens.iter().map(|&id| id.into()))?;
        if tokens.is_empty() {
            let found = format!("none in input {index}");
            return Err(Invalid::value(field, "at least 1 token", found));
        }
        if tokens.len() > self.max_model_len {
            let details = format!(
                "However, input {index} has {}. Shorten it, or set truncate_prompt_tokens to -1.",
                tokens.len()
            );
            return Err(self.context_length_error(field, details));
        }
        Ok(())
    }
}
