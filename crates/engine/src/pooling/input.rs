//! Renders and tokenizes the input of a pooling model.

use ops::Error;
use plan::pooling::{DOCUMENT_MARK, InputOptions, Layout};
use text::{Cut, EncodeOptions, Passage};

use crate::{Engine, Invalid};

impl Engine {
    /// The tokens of the text of `field`, or of a query and a document, in the model's format.
    pub fn pooling_input(
        &self,
        field: &str,
        text: &str,
        document: Option<&str>,
        options: &InputOptions,
    ) -> Result<Passage, Invalid> {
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
