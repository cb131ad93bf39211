//! The text side of a model: its tokenizer and chat template.

use std::sync::Arc;

use checkpoint::Folder;
use config::Options;
use ops::{Result, error};
use text::{ChatTemplate, Tokenizer};

use crate::diagnostics::{Diagnostics, Severity};

pub struct TextProcessor {
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// A model whose own template is broken still serves completions.
    pub template: Result<Option<ChatTemplate>>,
}

impl TextProcessor {
    /// Whether the options do without this folder's tokenizer.
    pub fn is_skipped(folder: &Folder, options: &Options) -> bool {
        options.skip_tokenizer_init
            || options.tokenizer_optional && Tokenizer::expect_in(folder).is_err()
    }

    pub fn load(folder: &Folder, options: &Options, diagnostics: &mut Diagnostics) -> Option<Self> {
        if Self::is_skipped(folder, options) {
            return Some(Self {
                tokenizer: None,
                template: Ok(None),
            });
        }
        let tokenizer = diagnostics.attempt(Tokenizer::load(folder))?;
        let template = match &options.chat_template {
            Some(source) => Ok(Some(
                diagnostics.attempt(ChatTemplate::new(source, &tokenizer))?,
            )),
            None => ChatTemplate::load(folder, &tokenizer),
        };
        diagnostics.add(Severity::Warning, template.as_ref().err().cloned());
        Some(Self {
            tokenizer: Some(Arc::new(tokenizer)),
            template,
        })
    }

    /// Notes a tokenizer that can produce ids that the model lacks.
    pub fn compare(&self, vocabulary: usize, diagnostics: &mut Diagnostics) {
        if let Some(tokens) = self
            .tokenizer
            .as_ref()
            .map(|tokenizer| tokenizer.id_limit())
            .filter(|&tokens| tokens > vocabulary)
        {
            let finding = error!(
                "tokenizer-too-large",
                "the tokenizer has {tokens} tokens and the model only {vocabulary}, so prompts \
                 with the others will be refused; check that it is this model's tokenizer"
            );
            diagnostics.add(Severity::Warning, [finding]);
        }
    }
}
