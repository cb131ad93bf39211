//! One sequence's reply as blocks of reasoning, text and tool calls, which every chat protocol is
//! written from.

use engine::{CallFormat, Finish, Output, Piece, ReplyParser, is_json};

#[derive(Clone)]
pub struct Blocks {
    parser: ReplyParser,
    format: Option<CallFormat>,
    pub shows_reasoning: bool,
    pub list: Vec<Block>,
    pub finish: Option<Finish>,
}

#[derive(Clone)]
pub struct Block {
    pub kind: Kind,
    /// Of a call, its arguments.
    pub text: String,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    /// `number` counts the reply's calls from 0.
    Call {
        id: String,
        name: String,
        number: usize,
    },
}

/// With the block's index.
pub enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

impl Block {
    /// Whether it is a call whose arguments have not come to their end.
    pub fn is_cut_call(&self) -> bool {
        matches!(self.kind, Kind::Call { .. }) && !is_json(&self.text)
    }
}

impl Blocks {
    pub fn new(parser: ReplyParser, format: Option<CallFormat>) -> Self {
        Self {
            parser,
            format,
            shows_reasoning: true,
            list: Vec::new(),
            finish: None,
        }
    }

    pub fn push(&mut self, output: &Output) -> Vec<Change> {
        let mut changes = Vec::new();
        for piece in self.parser.push(&output.text, output.finish.is_some()) {
            let (kind, text) = match piece {
                Piece::Reasoning(_) if !self.shows_reasoning => continue,
                Piece::Reasoning(text) => (Some(Kind::Reasoning), text),
                Piece::Text(text) => (Some(Kind::Text), text),
                Piece::Call(name) => (
                    Some(Kind::Call {
                        id: self.call_id(),
                        name,
                        number: self.calls(),
                    }),
                    String::new(),
                ),
                Piece::Arguments(text) => (None, text),
            };
            if let Some(kind) =
                kind.filter(|kind| self.list.last().is_none_or(|last| last.kind != *kind))
            {
                changes.extend(self.list.len().checked_sub(1).map(Change::Closed));
                changes.push(Change::Opened(self.list.len()));
                self.list.push(Block {
                    kind,
                    text: String::new(),
                });
            }
            if let Some(index) = self.list.len().checked_sub(1).filter(|_| !text.is_empty()) {
                self.list[index].text += &text;
                changes.push(Change::Grew(index, text));
            }
        }
        self.finish.clone_from(&output.finish);
        // A reply with nothing in it still has its text.
        if self.finish.is_some() && self.list.is_empty() {
            changes.push(Change::Opened(0));
            self.list.push(Block {
                kind: Kind::Text,
                text: String::new(),
            });
        }
        changes.extend(
            self.finish
                .as_ref()
                .map(|_| Change::Closed(self.list.len() - 1)),
        );
        changes
    }

    fn calls(&self) -> usize {
        self.list
            .iter()
            .filter(|block| matches!(block.kind, Kind::Call { .. }))
            .count()
    }

    /// Whether the reply, once it has finished, has a call that it did not write to the end.
    pub fn has_cut_call(&self) -> bool {
        self.parser.has_cut_call() || self.list.iter().any(Block::is_cut_call)
    }

    /// Whether it stopped in order to have its calls answered.
    pub fn awaits_results(&self) -> bool {
        self.finish
            .as_ref()
            .is_some_and(|finish| *finish != Finish::Length)
            && self.calls() > 0
            && !self.has_cut_call()
    }

    fn call_id(&self) -> String {
        let letters = |count| {
            std::iter::repeat_with(fastrand::alphanumeric)
                .take(count)
                .collect::<String>()
        };
        match self.format {
            // Mistral's templates refuse any other kind.
            Some(CallFormat::Mistral | CallFormat::MistralNamed) => letters(9),
            _ => format!("call_{}", letters(24)),
        }
    }
}
