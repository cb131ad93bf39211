//! How a text, or a query and a document, become what the model reads: prompts and score templates.

use std::sync::Arc;

use checkpoint::Folder;
use ops::{Error, Result, bail, error};
use serde_json::{Map, Value, json};
use text::{Chat, ChatTemplate, Cut, EncodeOptions, Passage, Tokenizer};

use crate::{Engine, Invalid};

/// Texts that no template writes, to find places in what it renders.
const QUERY_MARK: &str = "tokenmill7query4e1f";
const DOCUMENT_MARK: &str = "tokenmill7document4e1f";

#[derive(Clone, Default)]
pub struct InputFormat {
    /// sentence-transformers' default prompt. It goes before a text or a query, or is a template's
    /// system message.
    pub(super) prompt: String,
    pub(super) layout: Layout,
}

#[derive(Clone, Default)]
pub(super) enum Layout {
    /// A pair is joined as the tokenizer joins it.
    #[default]
    Separated,
    /// A pair is one text, as vLLM's `use_sep_token: false` has it.
    Concatenated,
    /// llama.cpp's rerank template, with `{query}` and `{document}`.
    Placeholders(String),
    /// vLLM's score template, which leaves single texts as they are.
    ScoreTemplate(Arc<ChatTemplate>),
    /// sentence-transformers' messages, for single texts too. The template writes all special
    /// tokens.
    Messages {
        template: Arc<ChatTemplate>,
        variables: Map<String, Value>,
    },
}

/// What a request says about how its texts are read.
#[derive(Clone, Default)]
pub struct InputOptions {
    pub encoding: EncodeOptions,
    pub chat_template_kwargs: Map<String, Value>,
}

impl Layout {
    pub fn score_template(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self::ScoreTemplate(Arc::new(ChatTemplate::new(
            source, tokenizer,
        )?)))
    }

    /// `variables` are those that sentence-transformers saved, and may name one of the folder's
    /// templates.
    pub fn messages(
        folder: &Folder,
        tokenizer: &Tokenizer,
        mut variables: Map<String, Value>,
    ) -> Result<Self> {
        let name = variables.remove("chat_template");
        let name = name.as_ref().and_then(Value::as_str).unwrap_or("default");
        let Some(template) = ChatTemplate::load_named(folder, tokenizer, name)? else {
            bail!(
                "no-chat-template",
                "sentence_bert_config.json asks for the chat template {name:.80?}, which {} \
                 lacks; download it again",
                folder.name
            );
        };
        Ok(Self::Messages {
            template: Arc::new(template),
            variables,
        })
    }
}

impl InputFormat {
    /// Whether a request's variable of this name has any effect.
    pub fn reads_variable(&self, name: &str, is_pair: bool) -> bool {
        match &self.layout {
            Layout::ScoreTemplate(template) => is_pair && template.source().contains(name),
            Layout::Messages { template, .. } => template.source().contains(name),
            _ => false,
        }
    }

    /// A template for chats would give every pair the same score.
    pub(super) fn check_pairs(&self) -> Result<()> {
        let refused = |cause: &str| {
            error!(
                "bad-chat-template",
                "the score template {cause}; give --chat-template one that writes the messages of \
                 the roles query and document"
            )
        };
        match self.render(QUERY_MARK, Some(DOCUMENT_MARK), &InputOptions::default()) {
            Ok(Some(text)) if !text.to_lowercase().contains(QUERY_MARK) => {
                Err(refused("leaves out the query"))
            }
            Ok(Some(text)) if !text.to_lowercase().contains(DOCUMENT_MARK) => {
                Err(refused("leaves out the document"))
            }
            // A template that fails may need a variable that requests will give.
            _ => Ok(()),
        }
    }

    /// Gives nothing where no template applies.
    fn render(
        &self,
        text: &str,
        document: Option<&str>,
        options: &InputOptions,
    ) -> Result<Option<String>> {
        let (template, mut variables) = match (&self.layout, document) {
            (Layout::Placeholders(template), Some(document)) => {
                let pieces = template
                    .split("{query}")
                    .map(|piece| piece.replace("{document}", document));
                return Ok(Some(pieces.collect::<Vec<_>>().join(text)));
            }
            (Layout::ScoreTemplate(template), Some(_)) => (template, Map::new()),
            (
                Layout::Messages {
                    template,
                    variables,
                },
                _,
            ) => (template, variables.clone()),
            _ => return Ok(None),
        };
        let mut messages = Vec::new();
        if !self.prompt.is_empty() {
            messages.push(json!({"role": "system", "content": self.prompt}));
        }
        if let Some(document) = document {
            messages.push(json!({"role": "query", "content": text}));
            messages.push(json!({"role": "document", "content": document}));
        } else {
            messages.push(json!({"role": "user", "content": text}));
        }
        variables.extend(options.chat_template_kwargs.clone());
        let add_generation_prompt = variables
            .get("add_generation_prompt")
            .is_some_and(|is_on| is_on == true);
        let chat = Chat {
            messages,
            add_generation_prompt,
            variables,
            ..Chat::default()
        };
        let budget = &options.encoding.budget;
        // The caller soon drops it, and is charged for its tokens.
        template
            .render(&chat, budget)
            .inspect(|text| budget.refund(text.len()))
            .map(Some)
    }
}

impl Engine {
    /// The tokens of the text of `field`, or of a query and a document, in the model's format.
    pub fn pooling_input(
        &self,
        field: &str,
        text: &str,
        document: Option<&str>,
        options: &InputOptions,
    ) -> std::result::Result<Passage, Invalid> {
        let format = &self.pooler()?.format;
        let invalid = |error: Error| Invalid::new(field, error.message);
        let render = |text, document| format.render(text, document, options).map_err(invalid);
        let Some(rendered) = render(text, document)? else {
            let mut first = format!("{}{text}", format.prompt);
            let mut second = document;
            if let Layout::Concatenated = format.layout {
                first.extend(second.take());
            }
            return self.passage(field, (&first, second), &options.encoding);
        };
        let encoding = &options.encoding;
        let add_special_tokens =
            encoding.add_special_tokens && matches!(format.layout, Layout::ScoreTemplate(_));
        let tokenize = |text: &str, cut| {
            self.passage(
                field,
                (text, None),
                &EncodeOptions {
                    add_special_tokens,
                    cut,
                    ..encoding.clone()
                },
            )
        };
        let Some(Cut {
            keep,
            from_start: false,
        }) = encoding.cut
        else {
            return tokenize(&rendered, encoding.cut);
        };
        let mut passage = tokenize(
            &rendered,
            Some(Cut {
                keep: keep + 1,
                from_start: false,
            }),
        )?;
        if passage.tokens.len() <= keep {
            return Ok(passage);
        }
        // The model answers at the template's end, so a cut keeps that.
        let marked = match document {
            Some(_) => render(DOCUMENT_MARK, Some(DOCUMENT_MARK))?,
            None => render(DOCUMENT_MARK, None)?,
        };
        let marked = marked.unwrap_or_default();
        let ending = tokenize(
            marked
                .rsplit_once(DOCUMENT_MARK)
                .map_or("", |(_, ending)| ending),
            None,
        )?
        .tokens;
        // Without what the tokenizer puts first.
        let opening = tokenize("", None)?.tokens;
        let shared = opening
            .iter()
            .zip(&passage.tokens)
            .take_while(|(a, b)| a == b)
            .count();
        let ending = ending.get(shared..).unwrap_or_default();
        if ending.len() >= keep {
            let expected = format_args!(
                "above the {} tokens that end the model's template",
                ending.len()
            );
            return Err(Invalid::value("truncate_prompt_tokens", expected, keep));
        }
        passage.tokens.truncate(keep - ending.len());
        passage.tokens.extend(ending);
        Ok(passage)
    }
}
