//! Derives a model's formats by rendering probe conversations with its chat template, as llama.cpp
//! does.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::pattern::{
    Pattern, Piece, common_prefix_len, common_suffix_len, trim, trim_end, trim_start,
};
use super::{Arguments, CallFormat, Formats, ReplyFormat, Section, example, known};
use crate::{Chat, ReplyDelta, ReplyParser, Tool, Tools};

const QUESTION: &str = "probe_question";
const CONTENT: &str = "probe_content";
const REASONING: &str = "probe_reasoning";
const NAMES: [&str; 2] = ["probe_tool_a", "probe_tool_b"];
/// Mistral's templates want nine letters or digits.
const IDS: [&str; 2] = ["probeidxa", "probeidxb"];
const KEYS: [&str; 2] = ["probe_key_a", "probe_key_b"];
const VALUE: &str = "probe_value";
const NUMBER: u32 = 9_182_736;

struct Prober<'a> {
    render: &'a dyn Fn(&Chat) -> Option<String>,
}

/// A rendering of a reply without reasoning or calls, from the end of the user's text.
#[derive(Default)]
struct PlainReply {
    before: Pattern,
    after: Pattern,
}

/// `lists_tools` is whether the template shows the model its tools. `has_token` is whether the
/// vocabulary has a token with that text.
pub fn derive(
    render: &dyn Fn(&Chat) -> Option<String>,
    source: &str,
    lists_tools: bool,
    has_token: &dyn Fn(&str) -> bool,
) -> Formats {
    let prober = Prober { render };
    let prompt = Pattern::new(&prober.render(None).unwrap_or_default());
    let plain = prober.plain_reply().unwrap_or_default();
    let reply = known::harmony_if_mentioned(source)
        .or_else(|| {
            let mut format = prober.reasoning_format(&prompt, &plain)?;
            prober.probe_preamble(&prompt, &mut format);
            Some(format)
        })
        .unwrap_or_else(|| mentioned_format(source, &prompt, &plain));
    let reply = Arc::new(reply);

    let mut calls = Vec::new();
    if !lists_tools {
        // The prompt then asks for this format.
        calls.push(CallFormat::hermes());
    }
    calls.extend(known::harmony_calls(&reply));
    calls.extend(prober.call_format(&prompt, &plain, &reply));
    // Some templates leave calls out, and some models write a relative of their own format.
    calls.extend(known::call_formats_with(&|tag| source.contains(tag)));
    if calls.is_empty() {
        calls = known::call_formats_with(has_token);
    }
    Formats {
        reply,
        calls: super::without_repeats(calls),
    }
}

impl Prober<'_> {
    /// What follows the user's text: an assistant's message, or else the generation prompt.
    fn render(&self, reply: Option<Value>) -> Option<String> {
        let tools = tools().map(|tool| {
            let function =
                json!({"name": tool.name, "description": "A", "parameters": tool.parameters});
            json!({"type": "function", "function": function})
        });
        let mut chat = Chat {
            messages: vec![json!({"role": "user", "content": QUESTION})],
            add_generation_prompt: reply.is_none(),
            is_agent: true,
            variables: Map::from_iter([
                ("tools".into(), tools.into()),
                ("enable_thinking".into(), true.into()),
                ("thinking".into(), true.into()),
            ]),
            ..Chat::default()
        };
        chat.messages.extend(reply);
        let text = (self.render)(&chat).or_else(|| {
            // Some templates insist on this key.
            chat.messages.get_mut(1)?["reasoning_content"] = "".into();
            (self.render)(&chat)
        })?;
        Some(text.rsplit_once(QUESTION)?.1.into())
    }

    fn plain_reply(&self) -> Option<PlainReply> {
        let text = self.render(Some(json!({"role": "assistant", "content": CONTENT})))?;
        let (before, after) = text.split_once(CONTENT)?;
        Some(PlainReply {
            before: Pattern::new(before),
            after: Pattern::new(after),
        })
    }

    /// `None` if the template leaves reasoning out.
    fn reasoning_format(&self, prompt: &Pattern, plain: &PlainReply) -> Option<ReplyFormat> {
        let mut message = json!({"role": "assistant", "content": CONTENT});
        for key in ["reasoning_content", "reasoning", "thinking"] {
            message[key] = REASONING.into();
        }
        let text = self.render(Some(message))?;
        let (before, rest) = text.split_once(REASONING)?;
        let before = Pattern::new(before);
        let between = Pattern::new(rest.split_once(CONTENT)?.0);
        let between = trim_start(&between);

        let end_len = end_len(trim_end(&before), between)?;
        let (end, rest) = between.split_at(end_len);
        let plain_start = after_shared(&plain.before, prompt);
        let (trailer, content_start) =
            rest.split_at(rest.len() - common_suffix_len(rest, plain_start));

        // The start is what the role's header does not explain. If even a plain reply has it, it is
        // as long as the end.
        let header = &plain.before[..plain.before.len() - plain_start.len()];
        let before = trim_end(&before);
        let start = [
            after_shared(before, header),
            after_shared(prompt, header),
            &before[before.len().saturating_sub(end_len)..],
        ];
        let start = start.into_iter().find(|start| !trim(start).is_empty())?;
        let reasoning = Section {
            starts: vec![without_tag_space(start)],
            ends: vec![end.into()],
            trailer: trim_end(trailer).into(),
        };
        Some(ReplyFormat {
            reasoning: Some(reasoning),
            content: content_section(content_start, &plain.after),
        })
    }

    /// Text before a call may be a message of another kind than an answer.
    fn probe_preamble(&self, prompt: &Pattern, format: &mut ReplyFormat) -> Option<()> {
        let reasoning = format.reasoning.as_ref()?;
        let text = self.render_calls(CONTENT, &[json!({})])?;
        let (before, after) = text.split_once(CONTENT)?;
        let end = Pattern::join(&[&reasoning.ends[0], &reasoning.trailer]);
        let before = Pattern::new(before);
        let start = after_reasoning(after_shared(&before, prompt), format);
        let content = format.content.as_mut()?;
        if start.iter().any(Piece::is_tag) && Pattern::new(after).starts_with(&end) {
            content.starts.push(without_tag_space(start));
            // It may begin as the end of an answer does, so it is tried first.
            content.ends.insert(0, end);
        }
        Some(())
    }

    /// A message with one call for each of `arguments`.
    fn render_calls(&self, content: &str, arguments: &[Value]) -> Option<String> {
        let call = |(index, arguments)| {
            let function = json!({"name": NAMES[index], "arguments": arguments});
            json!({"id": IDS[index], "type": "function", "function": function})
        };
        let calls: Vec<Value> = arguments.iter().enumerate().map(call).collect();
        self.render(Some(
            json!({"role": "assistant", "content": content, "tool_calls": calls}),
        ))
    }

    fn call_format(
        &self,
        prompt: &Pattern,
        plain: &PlainReply,
        reply: &Arc<ReplyFormat>,
    ) -> Option<CallFormat> {
        let arguments = json!({KEYS[0]: VALUE, KEYS[1]: VALUE});
        let text = self
            .render_calls("", &[arguments.clone(), arguments.clone()])
            .or_else(|| self.render_calls("", std::slice::from_ref(&arguments)))?;
        let example = with_placeholders(&text);
        let prompt = with_placeholders(&prompt.to_string());
        let mut calls = after_shared(&example, &prompt);
        if reply.content.is_none() {
            let plain_start = with_placeholders(&plain.before.to_string());
            let len = after_shared(&example, &plain_start).len().min(calls.len());
            calls = &calls[calls.len() - len..];
        }
        let mut format = example::read(after_reasoning(calls, reply), &plain.after)?;
        self.probe_value_syntax(&mut format);
        let with_text = self.render_calls(CONTENT, std::slice::from_ref(&arguments));
        format.follows_text = with_text.is_some_and(|text| {
            let after_text = text.split_once(CONTENT);
            after_text.is_some_and(|(_, after)| after.contains(VALUE))
        });
        reads_back(&format, &text, &arguments).then_some(format)
    }

    /// Finds whether tagged arguments declare their types, and how they escape markup.
    fn probe_value_syntax(&self, format: &mut CallFormat) {
        let Arguments::Tagged(tagged) = &mut format.arguments else {
            return;
        };
        let render = |value: Value| self.render_calls("", &[json!({KEYS[0]: value})]);
        tagged.has_cdata = render("<\n".into()).is_some_and(|text| text.contains("<![CDATA[<"));

        let start = &tagged.string_start;
        let key = start.iter().position(|piece| *piece == Piece::Key);
        let after_key = key.map_or(0, |key| key + 1);
        let pieces_after_key = |value| {
            let text = render(value)?;
            let (before_value, _) = text.split_once(&NUMBER.to_string())?;
            Some(Pattern::new(before_value.rsplit_once(KEYS[0])?.1))
        };
        let Some((number, list)) =
            pieces_after_key(json!(NUMBER)).zip(pieces_after_key(json!([NUMBER])))
        else {
            return;
        };
        if number.len() == start.len() - after_key {
            let either = number.iter().zip(list.iter());
            let either = either.map(|(a, b)| if a == b { a.clone() } else { Piece::Id });
            tagged.other_start = Pattern::join(&[&start[..after_key], &Vec::from_iter(either)]);
        }
    }
}

fn tools() -> [Tool; 2] {
    let parameter = json!({"type": "string", "description": "A"});
    let properties = json!({KEYS[0]: parameter, KEYS[1]: parameter});
    NAMES.map(|name| Tool {
        name: name.into(),
        parameters: json!({"type": "object", "properties": properties, "required": KEYS}),
        is_strict: false,
    })
}

fn with_placeholders(text: &str) -> Pattern {
    let mut text = text.replace(VALUE, "$value");
    for (probes, placeholder) in [(NAMES, "$name"), (IDS, "$id"), (KEYS, "$key")] {
        for probe in probes {
            text = text.replace(probe, placeholder);
        }
    }
    Pattern::new(&text)
}

/// Whether the parser finds the probe's first call in its rendering.
fn reads_back(format: &CallFormat, text: &str, arguments: &Value) -> bool {
    let opener = format.opener().to_string();
    let fixed = opener.split(['$', '0']).next().unwrap_or_default();
    let name = text.find(NAMES[0]).unwrap_or(text.len());
    // Tools may be listed after the user's text, so the call is looked for from the values back.
    let value = text.find(VALUE).unwrap_or(name);
    let starts = text[..value].rmatch_indices(if fixed.is_empty() { NAMES[0] } else { fixed });
    let tools = Tools::new(tools().into(), [format.clone()].into());
    starts.take(8).any(|(start, _)| {
        let mut parser = ReplyParser::new(Arc::default(), None, Some(tools.clone()), false);
        matches!(
            &parser.push(&text[start..], true)[..],
            [ReplyDelta::Call(name), ReplyDelta::Arguments(json), ..]
                if name == NAMES[0] && json.parse().is_ok_and(|json: Value| json == *arguments)
        )
    })
}

/// For a template that leaves earlier reasoning out: the well-known tags that its source mentions.
fn mentioned_format(source: &str, prompt: &Pattern, plain: &PlainReply) -> ReplyFormat {
    let mut format = ReplyFormat {
        reasoning: known::mentioned_reasoning(source),
        content: None,
    };
    let rest_of_prompt = after_shared(prompt, &plain.before);
    let is_same_header = match &format.reasoning {
        _ if trim(rest_of_prompt).is_empty() => true,
        Some(reasoning) => trim(rest_of_prompt).starts_with(&reasoning.starts[0]),
        None => false,
    };
    if is_same_header {
        let start = after_reasoning(after_shared(&plain.before, prompt), &format);
        format.content = content_section(start, &plain.after);
    }
    format
}

/// `None` if no tag comes before content.
fn content_section(start: &[Piece], after: &[Piece]) -> Option<Section> {
    if !start.iter().any(Piece::is_tag) {
        return None;
    }
    let after = trim(after);
    let (end, trailer) = after.split_at(end_len(trim_end(start), after)?);
    Some(Section {
        starts: vec![without_tag_space(start)],
        ends: vec![end.into()],
        trailer: trailer.into(),
    })
}

/// Drops the whitespace before a first tag. Before a word it is a part of the model's token.
fn without_tag_space(start: &[Piece]) -> Pattern {
    match trim_start(start) {
        trimmed @ [first, ..] if first.is_tag() => trimmed.into(),
        _ => start.into(),
    }
}

/// How many pieces of `after` end the section that follows `before`: one tag, or as many as mirror
/// its start, as `<|close|>think<|sep|>` does `<|open|>think<|sep|>`.
fn end_len(before: &[Piece], after: &[Piece]) -> Option<usize> {
    if !after.first()?.is_tag() {
        return Some(trim_end(after).len());
    }
    let is_mirror = |&len: &usize| after[1].is_word() && before.ends_with(&after[1..len]);
    Some((2..=after.len()).find(is_mirror).unwrap_or(1))
}

/// The pieces after the start that they share with `other`, whatever the whitespace.
fn after_shared<'a>(mut pieces: &'a [Piece], mut other: &[Piece]) -> &'a [Piece] {
    loop {
        let len = common_prefix_len(pieces, other);
        pieces = &pieces[len..];
        other = trim_start(&other[len..]);
        if other.is_empty() || trim_start(pieces).first() != other.first() {
            return pieces;
        }
        pieces = trim_start(pieces);
    }
}

/// Drops the empty reasoning that many templates put at the start of every reply.
fn after_reasoning<'a>(pieces: &'a [Piece], format: &ReplyFormat) -> &'a [Piece] {
    let Some(reasoning) = &format.reasoning else {
        return pieces;
    };
    let strip = |pieces: &'a [Piece], prefix| trim_start(pieces).strip_prefix(trim(prefix));
    let opened = strip(pieces, &reasoning.starts[0]).unwrap_or(pieces);
    match strip(opened, &reasoning.ends[0]) {
        Some(rest) => strip(rest, &reasoning.trailer).unwrap_or(rest),
        None => opened,
    }
}
