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

/// Of a model that may reason before it answers.
#[derive(Clone, Copy, Debug)]
pub struct Thinking {
    pub style: Reasoning,
    /// Whether the prompt has already opened the reasoning.
    pub is_open: bool,
    /// After this many tokens of it, the closing tag is forced.
    pub budget: Option<usize>,
}

impl Reasoning {
    /// Tokens that reasoning is marked with, which must be shown even where they are special.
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
        match () {
            () if source.contains("<|channel|>") => Some(Self::Harmony),
            () if source.contains("<channel|>") => Some(Self::Gemma),
            () => Self::Think
                .tags()
                .iter()
                .any(|tag| source.contains(tag))
                .then_some(Self::Think),
        }
    }

    /// What opens it and what closes it.
    pub fn tags(self) -> [&'static str; 2] {
        match self {
            Self::Think => ["<think>", "</think>"],
            Self::Gemma => ["<|channel>", "<channel|>"],
            Self::Harmony => [
                "<|channel|>analysis<|message|>",
                "<|end|><|start|>assistant",
            ],
        }
    }

    /// All that comes before its text.
    pub(crate) fn opening(self) -> &'static str {
        if self == Self::Gemma {
            "<|channel>thought"
        } else {
            self.tags()[0]
        }
    }

    /// What comes between it and the text of an answer.
    pub(crate) fn lead(self) -> &'static str {
        if self == Self::Harmony {
            "<|channel|>final<|message|>"
        } else {
            ""
        }
    }
}

impl Thinking {
    /// What a prompt leaves to the model, where it ends in the `begun` part of the reply. Nothing
    /// if it has closed the reasoning, as one does that turns thinking off.
    pub fn after(
        style: Reasoning,
        prompt: &str,
        begun: &str,
        budget: Option<usize>,
    ) -> Option<Self> {
        let prompt = prompt.trim_end();
        let [open, close] = style.tags();
        let is_open = prompt.ends_with(style.opening()) || begun.trim_start().starts_with(open);
        let is_closed = match style {
            Reasoning::Harmony => !prompt.ends_with("<|start|>assistant"),
            _ => prompt.ends_with(close) || begun.contains(close),
        };
        (!is_closed).then_some(Self {
            style,
            is_open,
            budget,
        })
    }
}
