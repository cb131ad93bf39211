//! How models mark the reasoning that comes before an answer.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    /// `<think>…</think>`.
    Think,
    /// `<|channel>thought…<channel|>`.
    Gemma,
    /// A message of its own, on harmony's analysis channel.
    Harmony,
}

/// The reasoning settings of one request.
#[derive(Clone, Copy, Debug)]
pub struct Thinking {
    pub style: Reasoning,
    /// Whether the prompt has already opened the reasoning.
    pub is_open: bool,
    /// After this many reasoning tokens, the end tag is forced.
    pub budget: Option<usize>,
}

impl Reasoning {
    /// Reasoning markers, which the parser needs even if special tokens are skipped.
    pub const MARKERS: [&str; 9] = [
        "<think>",
        "</think>",
        "<|channel>",
        "<channel|>",
        "<|start|>",
        "<|channel|>",
        "<|constrain|>",
        "<|message|>",
        "<|end|>",
    ];

    pub(crate) fn of_template(source: &str) -> Option<Self> {
        if source.contains("<|channel|>") {
            Some(Self::Harmony)
        } else if source.contains("<channel|>") {
            Some(Self::Gemma)
        } else if source.contains("<think>") || source.contains("</think>") {
            Some(Self::Think)
        } else {
            None
        }
    }

    pub(crate) fn start_tag(self) -> &'static str {
        match self {
            Self::Think => "<think>",
            Self::Gemma => "<|channel>",
            Self::Harmony => "<|channel|>analysis<|message|>",
        }
    }

    pub fn end_tag(self) -> &'static str {
        match self {
            Self::Think => "</think>",
            Self::Gemma => "<channel|>",
            Self::Harmony => "<|end|><|start|>assistant",
        }
    }

    /// All that comes before the reasoning's text.
    pub(crate) fn reasoning_prefix(self) -> &'static str {
        if self == Self::Gemma {
            "<|channel>thought"
        } else {
            self.start_tag()
        }
    }

    /// What comes between the end tag and the answer's text.
    pub(crate) fn answer_prefix(self) -> &'static str {
        if self == Self::Harmony {
            "<|channel|>final<|message|>"
        } else {
            ""
        }
    }
}

impl Thinking {
    /// The state after a prompt, which ends in `prefill` if it continues a reply. Returns `None` if
    /// the prompt has closed the reasoning, as it does to turn thinking off.
    pub fn after(
        style: Reasoning,
        prompt: &str,
        prefill: &str,
        budget: Option<usize>,
    ) -> Option<Self> {
        let prompt = prompt.trim_end();
        let start_tag = style.start_tag();
        let end_tag = style.end_tag();
        let is_open = prompt.ends_with(style.reasoning_prefix())
            || prefill.trim_start().starts_with(start_tag);
        let is_closed = match style {
            Reasoning::Harmony => !prompt.ends_with("<|start|>assistant"),
            _ => prompt.ends_with(end_tag) || prefill.contains(end_tag),
        };
        (!is_closed).then_some(Self {
            style,
            is_open,
            budget,
        })
    }
}
