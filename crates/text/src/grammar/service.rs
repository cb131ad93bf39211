//! Runs llguidance in a worker process, because compiling cannot be interrupted, and recurses as
//! deeply as a grammar nests.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use llguidance::api::TopLevelGrammar;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{
    InferenceCapabilities, TokEnv, TokRxInfo, TokTrie, TokenId, TokenizerEnv,
};
use llguidance::{Matcher, ParserFactory};
use ops::{Error, Result, bail, error};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use worker::Service;

use super::digits::{DigitTokens, Tail};
use super::structural_tag;
use super::tool_calls::CallRules;
use super::{Constraint, JsonStyle, Mask, SpecialIds, gbnf, literal, schema};
use crate::Tokenizer;

const MAX_GRAMMAR_BYTES: usize = 1 << 20;

/// A model's vocabulary, in the form that grammars are matched against.
#[derive(Serialize, Deserialize)]
pub struct Vocabulary {
    token_bytes: Vec<Vec<u8>>,
    eos_token_ids: Vec<u32>,
    special_ids: SpecialIds,
}

#[derive(Serialize, Deserialize)]
pub enum GrammarRequest {
    /// A `Constraint` as JSON. The reply is its first mask.
    Compile(Arc<str>),
    /// The reply is the sequence's next mask, or `None` once the grammar is complete.
    Consume {
        sequence: u64,
        token: u32,
    },
    /// As `Consume`, for a new `sequence` that is a copy of `parent`, or else at the start. The
    /// token is only a draft, so the reply is also `None` if it fails.
    Branch {
        parent: Option<u64>,
        sequence: u64,
        token: u32,
    },
    Release {
        sequence: u64,
    },
}

/// One compiled grammar, and each sequence's state in it.
pub struct GrammarService {
    factory: ParserFactory,
    special_ids: SpecialIds,
    eos_token_ids: Vec<u32>,
    start: Option<Matcher>,
    sequences: HashMap<u64, (Matcher, Tail)>,
    digits: DigitTokens,
    /// Whether the grammar has JSON, whose numbers are bounded.
    has_schema: bool,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize, eos_token_ids: &[u32]) -> Self {
        let bytes_of = |id: u32| {
            if tokenizer.is_special(id) || eos_token_ids.contains(&id) {
                return [
                    &[TokTrie::SPECIAL_TOKEN_MARKER],
                    tokenizer.name(id).as_bytes(),
                ]
                .concat();
            }
            let bytes = tokenizer.bytes(id);
            // Valid UTF-8 never has the marker's byte.
            if bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                Vec::new()
            } else {
                bytes
            }
        };
        Self {
            token_bytes: (0..vocab_size as u32).map(bytes_of).collect(),
            eos_token_ids: eos_token_ids.into(),
            special_ids: tokenizer.special_ids(),
        }
    }
}

struct TrieEnv(TokTrie);

impl TokenizerEnv for TrieEnv {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.0.greedy_tokenize(bytes)
    }

    /// Disables forced tokens, so that the model may choose any tokenization of the required text.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

impl Service for GrammarService {
    const NAME: &str = "grammar";

    type Setup = Vocabulary;
    type Request = GrammarRequest;
    type Reply = Option<Mask>;

    fn new(vocabulary: Vocabulary) -> std::result::Result<Self, String> {
        let Vocabulary {
            token_bytes,
            eos_token_ids,
            special_ids,
        } = vocabulary;
        let Some(&eos) = eos_token_ids.first() else {
            return Err(
                "the model names no eos_token_id, with which constrained output would end".into(),
            );
        };
        let info = TokRxInfo::new(token_bytes.len() as u32, eos);
        let trie = TokTrie::from(&info, &token_bytes).with_eos_tokens(&eos_token_ids);
        drop(token_bytes);
        let environment: TokEnv = Arc::new(TrieEnv(trie));
        let slices = SlicedBiasComputer::general_slices();
        let mut factory =
            ParserFactory::new(&environment, InferenceCapabilities::default(), &slices)
                .map_err(|cause| grammar_error(cause).message)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self {
            factory,
            special_ids,
            eos_token_ids,
            start: None,
            sequences: HashMap::new(),
            digits: DigitTokens::new(environment.tok_trie()),
            has_schema: false,
        })
    }

    fn handle(&mut self, request: GrammarRequest) -> std::result::Result<Option<Mask>, String> {
        let reply = match request {
            GrammarRequest::Compile(json) => self.load(&json).map(Some),
            GrammarRequest::Consume { sequence, token } => self.consume(sequence, token),
            GrammarRequest::Branch {
                parent,
                sequence,
                token,
            } => {
                if let Some(state) = parent.and_then(|parent| self.sequences.get(&parent)) {
                    self.sequences.insert(sequence, state.clone());
                }
                Ok(self.consume(sequence, token).unwrap_or_default())
            }
            GrammarRequest::Release { sequence } => {
                self.sequences.remove(&sequence);
                Ok(None)
            }
        };
        reply.map_err(|error| error.message)
    }
}

impl GrammarService {
    fn load(&mut self, json: &str) -> Result<Mask> {
        let constraint: Constraint = serde_json::from_str(json).map_err(grammar_error)?;
        let (matcher, mask) = self.compile(&constraint)?;
        self.start = Some(matcher);
        self.has_schema = constraint.has_schema();
        Ok(mask)
    }

    fn consume(&mut self, sequence: u64, token: u32) -> Result<Option<Mask>> {
        let start = self
            .start
            .as_ref()
            .ok_or_else(|| grammar_error("no grammar has been compiled"))?;
        let (matcher, tail) = self
            .sequences
            .entry(sequence)
            .or_insert_with(|| (start.clone(), Tail::default()));
        matcher.consume_token(token).map_err(grammar_error)?;
        if matcher.is_stopped() {
            return Ok(None);
        }
        let mut mask = matcher.compute_mask_or_eos().map_err(grammar_error)?;
        if self.has_schema {
            tail.push(self.factory.tok_env().tok_trie().token(token));
            self.digits.limit(&mut mask, tail, |digit| {
                let mut ahead = matcher.clone();
                ahead.consume_token(digit).ok()?;
                ahead.compute_mask_or_eos().ok()
            });
        }
        Ok(Some(mask.as_slice().into()))
    }

    fn compile(&self, constraint: &Constraint) -> Result<(Matcher, Mask)> {
        // Closing a schema's objects can make it unsatisfiable, so the original is tried next.
        self.matcher(constraint, true).or_else(|error| {
            if constraint.has_schema() {
                self.matcher(constraint, false)
            } else {
                Err(error)
            }
        })
    }

    fn to_lark(&self, constraint: &Constraint, closes_objects: bool) -> Result<String> {
        let json = |schema: &Value, style: &JsonStyle| schema::rule(schema, style, closes_objects);
        let call_rules = |tools| CallRules::new(tools, &self.special_ids, &self.eos_token_ids);
        Ok(match constraint {
            Constraint::Json(schema, style) => format!("start: {}", json(schema, style)?),
            Constraint::StructuralTag(format, style) => {
                structural_tag::to_lark(format, style, &self.special_ids, &json)?
            }
            Constraint::Regex(regex) if regex.is_empty() => "start: \"\"".into(),
            // Users expect `\d` and `\w` to match only ASCII.
            Constraint::Regex(regex) => {
                format!("start: /{}/", llguidance::regex_to_lark(regex, "dw"))
            }
            Constraint::Choice(choices) if choices.is_empty() => {
                bail!("bad-grammar", "there must be at least one choice")
            }
            Constraint::Choice(choices) => {
                let literals: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                format!("start: CHOICE\nCHOICE: {}", literals.join(" | "))
            }
            Constraint::Grammar(text) if text.len() <= MAX_GRAMMAR_BYTES && gbnf::is_gbnf(text) => {
                gbnf::to_lark(text)?
            }
            Constraint::Grammar(text) => text.clone(),
            Constraint::Calls(tools) => {
                format!("start: calls\n{}", call_rules(tools).rules(&json)?)
            }
            Constraint::CallsOr(tools, None) => {
                let calls = call_rules(tools);
                format!("{}\n{}", calls.auto_start_rule(), calls.rules(&json)?)
            }
            Constraint::CallsOr(tools, Some((schema, style))) => {
                let calls = call_rules(tools);
                let prefix = calls.answer_prefix();
                let answer = json(schema, style)?;
                format!(
                    "start: calls | {prefix} other\nother: {answer}\n{}",
                    calls.rules(&json)?
                )
            }
        })
    }

    fn matcher(&self, constraint: &Constraint, closes_objects: bool) -> Result<(Matcher, Mask)> {
        let lark = self.to_lark(constraint, closes_objects)?;
        if lark.len() > MAX_GRAMMAR_BYTES {
            bail!(
                "bad-grammar",
                "it has {} bytes, over the limit of {MAX_GRAMMAR_BYTES}",
                lark.len()
            );
        }
        // A matcher turns the library's panics into errors, but only once it exists.
        let create = std::panic::AssertUnwindSafe(|| {
            self.factory.create_parser(TopLevelGrammar::from_lark(lark))
        });
        let mut matcher = Matcher::new(Ok(
            llguidance::panic_utils::catch_unwind(create).map_err(grammar_error)?
        ));
        // The first mask finishes the compiler's lazy work, and detects a grammar that allows
        // nothing.
        let mask = compute_mask(&mut matcher)?;
        Ok((matcher, mask))
    }
}

fn compute_mask(matcher: &mut Matcher) -> Result<Mask> {
    Ok(matcher
        .compute_mask_or_eos()
        .map_err(grammar_error)?
        .as_slice()
        .into())
}

/// The library's message, without its copy of the grammar and its traces.
fn grammar_error(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    let cause = ["<state>", "<backtrace>", "Stack backtrace"]
        .iter()
        .fold(&*cause, |cause, trace| {
            cause.split(trace).next().unwrap_or(cause)
        });
    let lines: Vec<_> = cause
        .lines()
        .map(str::trim)
        .filter(|line| !line.contains(" | ") && !line.starts_with('|'))
        .take(6)
        .collect();
    static INTERNAL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"at \d+\(\d+\):? ?|\s*\^+\s*$|<non-verbose/>").expect("the pattern is fixed")
    });
    let text = INTERNAL
        .replace_all(&lines.join(" "), "")
        .replace("NoExtensionBias", "nothing can match it");
    let message = if text.contains("coerce_one_of") {
        "oneOf cannot be enforced where its alternatives may overlap; use anyOf"
    } else {
        text.trim()
    };
    error!("bad-grammar", "{message:.400}")
}
