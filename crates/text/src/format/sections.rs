//! How a model marks its reasoning and its content.

use std::sync::Arc;

use super::pattern::{Pattern, trim};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ReplyFormat {
    pub(crate) reasoning: Option<Section>,
    /// Most models put nothing around their content. The others write a series of messages, as
    /// gpt-oss does.
    pub(crate) content: Option<Section>,
}

/// The text around a part of a reply. The first start and the first end are those that
/// a grammar or a thinking budget has the model write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Section {
    pub starts: Vec<Pattern>,
    pub ends: Vec<Pattern>,
    /// What follows the end, such as the header of the next message. A model may leave it out.
    pub trailer: Pattern,
}

/// The reasoning settings of one request.
#[derive(Clone, Debug)]
pub struct Thinking {
    pub(crate) format: Arc<ReplyFormat>,
    /// Whether the prompt has already opened the reasoning.
    pub is_open: bool,
    /// After this many reasoning tokens, the end tag is forced.
    pub budget: Option<usize>,
}

impl Section {
    pub fn new(start: &str, end: &str) -> Self {
        Self {
            starts: vec![Pattern::new(start)],
            ends: vec![Pattern::new(end)],
            trailer: Pattern::default(),
        }
    }

    pub fn start_text(&self) -> String {
        self.starts[0].to_string()
    }

    /// The end with its trailer.
    pub fn end_text(&self) -> String {
        let end = Pattern::join(&[&self.ends[0], &self.trailer]);
        Pattern::from(trim(&end)).to_string()
    }
}

impl ReplyFormat {
    pub fn has_reasoning(&self) -> bool {
        self.reasoning.is_some()
    }

    /// What comes before the text of an answer.
    pub fn answer_prefix(&self) -> String {
        let content = self.content.as_ref();
        content.map(Section::start_text).unwrap_or_default()
    }

    /// A text with every marker. The parser needs those even if special tokens are skipped.
    pub fn markers(&self) -> String {
        let sections = self.reasoning.iter().chain(&self.content);
        let patterns = sections.flat_map(|section| {
            let starts_and_ends = section.starts.iter().chain(&section.ends);
            starts_and_ends.chain([&section.trailer])
        });
        patterns.map(Pattern::to_string).collect()
    }
}

impl Thinking {
    /// The state after a prompt, which ends in `prefill` if it continues a reply. Returns `None` if
    /// the model does not reason, or the prompt has closed the reasoning to turn thinking off.
    pub fn after(
        format: &Arc<ReplyFormat>,
        prompt: &str,
        prefill: &str,
        budget: Option<usize>,
    ) -> Option<Self> {
        let reasoning = format.reasoning.as_ref()?;
        let start = reasoning.start_text();
        let start = start.trim();
        let end = reasoning.end_text();
        let prompt = prompt.trim_end();
        let is_open = prompt.ends_with(start) || prefill.trim_start().starts_with(start);
        let before_end = prompt.strip_suffix(&end).map(str::trim_end);
        let is_closed = if format.content.is_some() {
            // The user's message may end as reasoning does.
            before_end.is_some_and(|text| text.ends_with(start))
                || prompt.ends_with(format.answer_prefix().trim())
                || !is_open && !prefill.is_empty()
        } else {
            before_end.is_some()
        };
        (!is_closed && !prefill.contains(&end)).then(|| Self {
            format: format.clone(),
            is_open,
            budget,
        })
    }

    pub(crate) fn start_tag(&self) -> String {
        let reasoning = self.format.reasoning.as_ref();
        let start = reasoning.map(Section::start_text).unwrap_or_default();
        start.trim_end().into()
    }

    pub(crate) fn end_tag(&self) -> String {
        let reasoning = self.format.reasoning.as_ref();
        reasoning.map_or_else(String::new, |section| section.ends[0].to_string())
    }

    /// What follows the end tag, whatever comes next.
    pub(crate) fn trailer(&self) -> String {
        let reasoning = self.format.reasoning.as_ref();
        reasoning.map_or_else(String::new, |section| section.trailer.to_string())
    }
}
