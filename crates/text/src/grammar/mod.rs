//! What a reply may be held to, and its compiling with llguidance.

mod calls;
mod gbnf;
mod schema;

use std::sync::{Arc, LazyLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{InferenceCapabilities, TokEnv, TokRxInfo, TokTrie, TokenId, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use ops::{Error, Result, bail, error};
use regex::Regex;
pub use schema::JsonStyle;
use serde_json::Value;

use crate::{Tokenizer, Tools};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub enum Constraint {
    /// By a JSON schema.
    Json(Value, JsonStyle),
    Regex(String),
    Choice(Vec<String>),
    /// GBNF or Lark.
    Grammar(String),
    /// At least one call.
    Calls(Tools),
    /// Calls, or else any text, or JSON by this schema.
    CallsOr(Tools, Option<(Value, JsonStyle)>),
}

/// A model's vocabulary, in the form that grammars are matched against.
pub struct Grammars {
    factory: ParserFactory,
    tokenizer: Arc<Tokenizer>,
}

struct Vocabulary(TokTrie);

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.0.greedy_tokenize(bytes)
    }

    /// So no token is ever forced: the model chooses among all that spell what the grammar needs.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

/// The library's message, without its copy of the grammar and its traces.
pub(crate) fn refusal(cause: impl std::fmt::Display) -> Error {
    let cause = cause.to_string();
    let cause = ["<state>", "<backtrace>", "Stack backtrace"]
        .iter()
        .fold(&*cause, |cause, trace| cause.split(trace).next().unwrap_or(cause));
    let lines: Vec<_> =
        cause.lines().map(str::trim).filter(|line| !line.contains(" | ") && !line.starts_with('|')).take(6).collect();
    static INTERNAL: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"at \d+\(\d+\):? ?|\s*\^+\s*$|<non-verbose/>").expect("the pattern is fixed"));
    let text = INTERNAL.replace_all(&lines.join(" "), "").replace("NoExtensionBias", "nothing can match it");
    error!(
        "bad-grammar",
        "{:.400}",
        if text.contains("coerce_one_of") { "oneOf is not supported; use anyOf" } else { text.trim() }
    )
}

impl Grammars {
    /// `ends` are the tokens that end a sequence.
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, ends: &[u32]) -> Result<Self> {
        let Some(&end) = ends.first() else {
            bail!("bad-grammar", "the model names no eos_token_id, with which constrained output would end");
        };
        let word = |id: u32| match tokenizer.is_special(id) || ends.contains(&id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.name(id).as_bytes()].concat(),
            // No text has the marker's byte.
            false => Some(tokenizer.bytes(id))
                .filter(|bytes| !bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER))
                .unwrap_or_default(),
        };
        let words: Vec<_> = (0..vocabulary as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &words).with_eos_tokens(ends);
        let (environment, slices): (TokEnv, _) =
            (Arc::new(Vocabulary(trie)), llguidance::earley::SlicedBiasComputer::general_slices());
        let mut factory =
            ParserFactory::new(&environment, InferenceCapabilities::default(), &slices).map_err(refusal)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, tokenizer })
    }

    pub(crate) fn compile(&self, constraint: &Constraint) -> Result<Matcher> {
        // Closing a schema's objects can leave nothing that it allows.
        let has_schema = matches!(constraint, Constraint::Json(..) | Constraint::Calls(_) | Constraint::CallsOr(..));
        self.matcher(constraint, true)
            .or_else(|error| if has_schema { self.matcher(constraint, false) } else { Err(error) })
    }

    fn matcher(&self, constraint: &Constraint, closes_objects: bool) -> Result<Matcher> {
        let json = |schema: &Value, style: &JsonStyle| schema::rule(schema, style, closes_objects);
        let lark = match constraint {
            Constraint::Json(schema, style) => format!("start: {}", json(schema, style)?),
            Constraint::Regex(regex) if regex.is_empty() => "start: \"\"".into(),
            // Whoever writes `\d` and `\w` means ASCII.
            Constraint::Regex(regex) => format!("start: /{}/", llguidance::regex_to_lark(regex, "dw")),
            Constraint::Choice(choices) if choices.is_empty() => {
                bail!("bad-grammar", "there must be at least one choice")
            }
            Constraint::Choice(choices) => {
                format!(
                    "start: CHOICE\nCHOICE: {}",
                    choices.iter().map(|choice| literal(choice)).collect::<Vec<_>>().join(" | ")
                )
            }
            Constraint::Grammar(text) if text.len() <= MAX_GRAMMAR_BYTES && gbnf::is_gbnf(text) => gbnf::to_lark(text)?,
            Constraint::Grammar(text) => text.clone(),
            Constraint::Calls(tools) => format!("start: calls\n{}", calls::rules(tools, &self.tokenizer, &json)?),
            Constraint::CallsOr(tools, other) => {
                let start = match other {
                    Some((schema, style)) => format!(
                        "start: calls | {} other\nother: {}",
                        calls::answer_lead(tools, &self.tokenizer),
                        json(schema, style)?
                    ),
                    None => calls::among_text(tools, &self.tokenizer),
                };
                format!("{start}\n{}", calls::rules(tools, &self.tokenizer, &json)?)
            }
        };
        if lark.len() > MAX_GRAMMAR_BYTES {
            bail!("bad-grammar", "it has {} bytes, over the limit of {MAX_GRAMMAR_BYTES}", lark.len());
        }
        // A matcher turns the library's panics into errors, but only once it exists.
        let create = std::panic::AssertUnwindSafe(|| self.factory.create_parser(TopLevelGrammar::from_lark(lark)));
        let mut matcher = Matcher::new(Ok(llguidance::panic_utils::catch_unwind(create).map_err(refusal)?));
        // The first mask does the work that the compiler puts off, and finds a grammar that allows nothing.
        matcher.compute_mask_or_eos().map_err(refusal)?;
        Ok(matcher)
    }
}

/// Lark's strings are JSON's.
fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
