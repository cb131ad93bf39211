//! Recognizes the start of a tool call in any of a request's formats, and reads its arguments.

use serde_json::Value;

use super::input::{Input, Progress};
use super::literal::{self, LiteralReader, Syntax};
use super::tagged::{TaggedReader, Tags};
use super::wrapper;
use crate::Tools;
use crate::format::pattern::{
    Match, Pattern, Piece, match_optional, match_pieces, match_space, matched, trim,
};
use crate::format::{Arguments, CallFormat, Wrapper};
use crate::schema_types::Subschema;

/// Arguments in another syntax than JSON are held back up to this size. A short call then arrives
/// whole or not at all, and a long one does not leave its client waiting.
const HELD_BYTES: usize = 512;

/// One format, in the form that the parser needs.
pub struct CallSyntax {
    arguments: Arguments,
    wrapper: Option<Wrapper>,
    tags: Option<Tags>,
    pub trailer: Pattern,
    pub openers: Vec<Opener>,
}

/// One way in which a call may start.
pub struct Opener {
    required: Pattern,
    /// The rest of the way to the arguments.
    optional: Pattern,
    /// Whether it starts with the format's own marker. If not, the call must name one of the tools.
    is_marked: bool,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// Also within text or reasoning.
    Anywhere,
    /// Where no text has begun, since it looks too much like text.
    Boundary,
    AfterCall,
}

/// A call whose name is known.
#[derive(Clone)]
pub struct Call {
    pub name: String,
    /// The index of its format.
    pub syntax: usize,
    /// The JSON that has not been sent.
    pub arguments: String,
    reader: Reader,
}

#[derive(Clone)]
enum Reader {
    /// The arguments came before the name, in a string, or not at all.
    Finished,
    Literal(LiteralReader),
    Tagged(TaggedReader),
}

impl Opener {
    fn new(pieces: &[Piece], is_marked: bool) -> Self {
        let pieces = trim(pieces);
        let name = pieces.iter().position(|piece| *piece == Piece::Name);
        let (required, optional) = match name {
            Some(name) if is_marked && !pieces.contains(&Piece::Any) => pieces.split_at(name + 1),
            _ => (pieces, &[][..]),
        };
        let mut fixed = pieces.iter().take_while(|piece| !piece.is_placeholder());
        let is_distinct = fixed.any(|piece| piece.is_tag() || piece.is_word());
        Self {
            required: required.into(),
            optional: optional.into(),
            is_marked,
            place: if is_distinct {
                Place::Anywhere
            } else {
                Place::Boundary
            },
        }
    }

    pub fn first_text(&self) -> Option<&str> {
        self.required.first()?.text()
    }

    /// Whether a text that ended too early has begun a call beyond doubt.
    pub fn has_begun(&self, text: &str) -> bool {
        let first_tag = self.required.iter().position(Piece::is_tag);
        let marker = &self.required[..first_tag.map_or(0, |index| index + 1)];
        self.is_marked && matches!(match_pieces(marker, text), Match::Yes(_))
    }
}

impl CallSyntax {
    /// Under a grammar there are no slips, and reading one would get round that grammar.
    pub fn new(format: &CallFormat, allows_slips: bool) -> Self {
        let wrapper = format.wrapper();
        let call_start = match &wrapper {
            Some(wrapper) => &format.call_start[..wrapper.start],
            None => &format.call_start,
        };
        let whole = Pattern::join(&[&format.section_start, call_start]);
        let is_marked = format.marker().is_some();
        let mut openers = vec![Opener::new(&whole, is_marked)];
        if format.follows_text && allows_slips {
            openers[0].place = Place::Anywhere;
        }
        // A model may leave out the first tags, as long as one remains.
        for start in (1..whole.len()).filter(|_| allows_slips) {
            let rest = &whole[start..];
            let has_name = wrapper.is_some() || rest.contains(&Piece::Name);
            let is_start = rest[0].is_tag() || rest[0] == Piece::Name;
            if is_start && has_name && rest.iter().any(Piece::is_tag) {
                openers.push(Opener::new(rest, false));
            }
        }
        // After a pythonic call, a name alone could also begin a sentence.
        let is_next_marked = is_marked && call_start.first() != Some(&Piece::Name);
        openers.push(Opener {
            place: Place::AfterCall,
            ..Opener::new(call_start, is_next_marked)
        });
        if wrapper.is_some() && allows_slips {
            // A further object may share the first one's tags.
            openers.push(Opener {
                place: Place::AfterCall,
                ..Opener::new(&[], false)
            });
        }
        let tags = match &format.arguments {
            Arguments::Tagged(tagged) => Some(Tags::new(format, tagged, allows_slips)),
            _ => None,
        };
        Self {
            arguments: format.arguments.clone(),
            wrapper,
            tags,
            trailer: format.trailer(),
            openers,
        }
    }

    pub fn is_wrapped(&self) -> bool {
        self.wrapper.is_some()
    }

    /// Matches a call up to its arguments, and gives the length of that. `index` is this format's.
    pub fn match_call(
        &self,
        index: usize,
        opener: &Opener,
        input: &Input,
        tools: &Tools,
    ) -> Match<(Call, usize)> {
        let text = input.rest();
        if opener.required.first() == Some(&Piece::Name) {
            // Otherwise every answer would wait for the end of its first word.
            let mut names = tools.list.iter().map(|tool| tool.name.as_str());
            if !names.any(|name| name.starts_with(text) || text.starts_with(name)) {
                return Match::No;
            }
        }
        let captures = matched!(match_pieces(&opener.required, text));
        let mut len = captures.len;
        let mut call = Call {
            name: captures.name.into(),
            syntax: index,
            arguments: String::new(),
            reader: Reader::Literal(LiteralReader::default()),
        };
        let mut optional = &opener.optional[..];
        loop {
            match match_optional(optional, &text[len..]) {
                Match::Yes((index, piece_len)) => {
                    optional = &optional[index + 1..];
                    len += piece_len;
                }
                Match::Partial => return Match::Partial,
                Match::No => break,
            }
        }
        let space = matched!(match_space(&text[len..]));
        let body = &text[len + space..];
        if let Some(wrapper) = &self.wrapper {
            let head = matched!(wrapper::match_head(body, wrapper, opener.is_marked));
            call.name = head.name;
            len += space + head.len;
            if let Some(arguments) = head.arguments {
                let json = literal::parse(&arguments, &schema(tools, &call.name));
                let Some(json) = json.filter(|json| json.starts_with('{')) else {
                    return Match::No;
                };
                call.arguments = json;
                call.reader = Reader::Finished;
            }
        } else if body.starts_with('{')
            || body.starts_with('(') && self.arguments == Arguments::Python
        {
            // In any format, a JSON object may stand for the arguments.
            len += space;
        } else if let Some(tags) = &self.tags {
            matched!(tags.match_start(body, input.is_last));
            call.reader = Reader::Tagged(TaggedReader::default());
        } else {
            return Match::No;
        }
        if opener.is_marked || tools.find(&call.name).is_some() {
            Match::Yes((call, len))
        } else {
            Match::No
        }
    }

    pub fn read(&self, call: &mut Call, input: &mut Input, tools: &Tools) -> Progress {
        let schema = schema(tools, &call.name);
        match (&mut call.reader, &self.tags) {
            (Reader::Literal(reader), _) => {
                reader.read(input, &schema, self.literal_syntax(), &mut call.arguments)
            }
            (Reader::Tagged(reader), Some(tags)) => {
                reader.read(input, tags, &schema, &mut call.arguments)
            }
            _ => Progress::Done,
        }
    }

    /// Whether an unfinished call is streamed, once this much of it has been read.
    pub fn streams(&self, len: usize) -> bool {
        self.arguments == Arguments::Json || len > HELD_BYTES
    }

    fn literal_syntax(&self) -> Syntax<'_> {
        let raw_quote = match &self.arguments {
            Arguments::Quoted(quote) => Some(quote.as_str()),
            _ => None,
        };
        Syntax {
            raw_quote,
            has_bare_strings: raw_quote.is_some() || self.arguments == Arguments::Python,
            end_tag: self.trailer.tags().next(),
        }
    }
}

fn schema<'a>(tools: &'a Tools, name: &str) -> Subschema<'a> {
    Subschema::new(
        tools
            .find(name)
            .map_or(&Value::Null, |tool| &tool.parameters),
    )
}
