//! A pooling model's input format: default prompts, and score templates for query-document pairs.

use std::sync::Arc;

use checkpoint::Folder;
use ops::{Result, bail, error};
use serde_json::{Map, Value, json};
use text::{Chat, ChatTemplate, EncodeOptions, Tokenizer};

/// Sentinels that no template writes, to locate the query and the document in its output.
const QUERY_MARK: &str = "tokenmill7query4e1f";
pub const DOCUMENT_MARK: &str = "tokenmill7document4e1f";

#[derive(Clone, Default)]
pub struct InputFormat {
    /// sentence-transformers' default prompt. It goes before a text or a query, or is a template's
    /// system message.
    pub prompt: String,
    pub layout: Layout,
}

#[derive(Clone, Default)]
pub enum Layout {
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

    /// Refuses a template that drops the query or the document, as a chat template would.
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

    /// Returns `None` if no template applies.
    pub fn render(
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
