//! The text side of a model: its tokenizer and chat template.

use std::sync::Arc;

use checkpoint::Folder;
use ops::{Result, error};
use text::{ChatTemplate, Tokenizer};

use crate::Options;
use crate::findings::{Findings, Severity};

pub struct Language {
    pub tokenizer: Option<Arc<Tokenizer>>,
    /// A model whose own template is broken still serves completions.
    pub template: Result<Option<ChatTemplate>>,
}

impl Language {
    /// Whether the options do without this folder's tokenizer.
    pub fn is_skipped(folder: &Folder, options: &Options) -> bool {
        options.skip_tokenizer_init
            || options.tokenizer_optional && Tokenizer::expect_in(folder).is_err()
    }

    pub fn load(folder: &Folder, options: &Options, findings: &mut Findings) -> Option<Self> {
        if Self::is_skipped(folder, options) {
            return Some(Self {
                tokenizer: None,
                template: Ok(None),
            });
        }
        let tokenizer = findings.attempt(Tokenizer::load(folder))?;
        let template = match &options.chat_template {
            Some(source) => Ok(Some(
                findings.attempt(ChatTemplate::new(source, &tokenizer))?,
            )),
            None => ChatTemplate::load(folder, &tokenizer),
        };
        findings.add(Severity::Warning, template.as_ref().err().cloned());
        Some(Self {
            tokenizer: Some(Arc::new(tokenizer)),
            template,
        })
    }

    /// Notes a tokenizer that can produce ids that the model lacks.
    pub fn compare(&self, vocabulary: usize, findings: &mut Findings) {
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
            findings.add(Severity::Warning, [finding]);
        }
    }
}
