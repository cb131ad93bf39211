//! A classifier made of some rows of a language model's head, as rerankers that answer "yes" or
//! "no" have.

use checkpoint::Config;
use models::Architecture;
use ops::{Float, Result, Source, Stored, bail, error};
use text::Tokenizer;

const TOKENS: &str = "classifier_from_token";
const MAX_LABELS: usize = 256;

enum Token {
    Text(String),
    Id(u32),
}

pub struct TokenHead {
    table: Stored,
    tokens: Vec<Token>,
    /// Whether there is one score: the second token's logit minus the first's.
    is_two_way: bool,
}

impl TokenHead {
    /// As vLLM's keys describe it. Returns `None` for a model that has a classification head.
    pub fn from_config(
        config: &Config,
        model: &Architecture,
        source: &dyn Source,
    ) -> Result<Option<Self>> {
        let is_qwen3_reranker = config.or("is_original_qwen3_reranker", false)?;
        let text = config
            .section("text_config")?
            .filter(|text| text.mentions(TOKENS));
        let config = text.as_ref().unwrap_or(config);
        let method = config.get::<String>("method")?;
        if !is_qwen3_reranker
            && method.is_none()
            && (!config.mentions(TOKENS) || source.contains("score"))
        {
            return Ok(None);
        }
        let is_two_way = match method.as_deref() {
            _ if is_qwen3_reranker => true,
            Some("from_2_way_softmax") => true,
            Some("no_post_processing") => false,
            _ => return Err(config.invalid("method", "from_2_way_softmax or no_post_processing")),
        };
        let tokens = config.require::<Vec<String>>(TOKENS)?;
        if is_two_way && tokens.len() != 2 {
            return Err(config.invalid(TOKENS, r#"two tokens, such as ["no", "yes"]"#));
        }
        if !(1..=MAX_LABELS).contains(&tokens.len()) {
            return Err(config.invalid(TOKENS, &format!("from 1 to {MAX_LABELS} tokens")));
        }
        let tokens = tokens.into_iter().map(Token::Text).collect();
        Ok(Some(Self {
            table: models::head_table(model, source)?,
            tokens,
            is_two_way,
        }))
    }

    /// As sentence-transformers' LogitScore module describes it.
    pub fn from_module(
        settings: &Config,
        model: &Architecture,
        source: &dyn Source,
    ) -> Result<Self> {
        settings.expect("module_input_name", "causal_logits")?;
        if model.logit_cap.is_some() {
            bail!(
                "bad-config",
                "a LogitScore module is not supported on a model with final_logit_softcapping"
            );
        }
        let mut tokens = Vec::from_iter(settings.get("false_token_id")?.map(Token::Id));
        tokens.push(Token::Id(settings.require("true_token_id")?));
        Ok(Self {
            table: models::head_table(model, source)?,
            is_two_way: tokens.len() == 2,
            tokens,
        })
    }

    pub fn label_count(&self) -> usize {
        if self.is_two_way {
            1
        } else {
            self.tokens.len()
        }
    }

    /// A row for each label.
    pub fn weight(&self, tokenizer: Option<&Tokenizer>) -> Result<Stored> {
        let ids = self
            .tokens
            .iter()
            .map(|token| self.id(token, tokenizer))
            .collect::<Result<Vec<_>>>()?;
        if self.is_two_way {
            return Ok(difference(&self.table, ids[1], ids[0]));
        }
        let table = self.table.clone();
        let weight = Stored::dense([ids.len(), table.spec.inputs], Float::F32, move |labels| {
            let rows = ids[labels].iter().map(|&id| table.gather([id]).values());
            Ok(rows.collect::<Result<Vec<_>>>()?.concat())
        });
        Ok(weight.named("lm_head"))
    }

    fn id(&self, token: &Token, tokenizer: Option<&Tokenizer>) -> Result<usize> {
        let id = match (token, tokenizer) {
            (Token::Id(id), _) => *id,
            (Token::Text(text), Some(tokenizer)) => tokenizer.token_id(text).ok_or_else(|| {
                error!(
                    "bad-config",
                    "{TOKENS} has {text:.80?}, which is not one token; spell it as the vocabulary \
                     does"
                )
            })?,
            (Token::Text(_), None) => {
                bail!(
                    "no-tokenizer",
                    "{TOKENS} needs a tokenizer, and this model runs without one"
                )
            }
        };
        if id as usize >= self.table.spec.outputs {
            bail!(
                "bad-config",
                "the classifier's token {id} is not among the model's {}",
                self.table.spec.outputs
            );
        }
        Ok(id as usize)
    }
}

/// One row minus another. The sigmoid of its logit equals `positive`'s probability in a softmax
/// over the two.
pub fn difference(weight: &Stored, positive: usize, negative: usize) -> Stored {
    let positive = weight.gather([positive]);
    let negative = weight.gather([negative]);
    let difference = Stored::dense([1, weight.spec.inputs], Float::F32, move |_| {
        Ok(positive
            .values()?
            .iter()
            .zip(negative.values()?)
            .map(|(positive, negative)| positive - negative)
            .collect())
    });
    difference.named(&weight.origin.name)
}
