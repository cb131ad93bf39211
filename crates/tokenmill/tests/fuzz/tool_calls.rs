//! Replies with reasoning and calls give the same pieces however they are cut, streamed or not.

use text::{Formats, ReplyDelta, ReplyParser, Thinking, Tool, Tools, is_json};

use crate::json::NthRandom;
use crate::{ShownOnPanic, fuzz};

/// Each is cut into parts at `¦`.
const REPLIES: [(&str, &str); 10] = [
    (
        "hermes",
        "<think>¦hm¦</think>¦\n¦<tool_call>¦{¦\"name\": ¦\"f\"¦,¦\"arguments\":¦ ¦{¦\"s\": \
         ¦\"¦é¦\\\"¦\"¦}¦}¦</tool_call>",
    ),
    (
        "llama3_json",
        "<|python_tag|>¦{¦\"name\": \"f\"¦, \"parameters\": ¦{}¦}¦;¦ ¦{\"name\": \"f\"}",
    ),
    (
        "mistral",
        "[TOOL_CALLS]¦[¦{\"name\": \"f\", \"arguments\": ¦\"{}\"¦}¦,¦{\"name\": \"g\"}¦]",
    ),
    (
        "mistral",
        "So¦[TOOL_CALLS]¦f¦[CALL_ID]¦x¦[ARGS]¦{¦\"a\": 1¦}",
    ),
    (
        "qwen3_xml",
        "<tool_call>¦\n¦<function=¦f¦>¦<parameter=¦s¦>¦\n¦True¦</parameter>¦</function>¦</\
         tool_call>",
    ),
    (
        "gemma4",
        "<|channel>¦thought\n¦hm¦<channel|>¦<|tool_call>¦call:¦f¦{¦a¦:¦[¦1¦,¦<|\"|>¦x¦<|\"\
         |>¦]¦}¦<tool_call|>",
    ),
    (
        "openai",
        "<|channel|>¦analysis¦<|message|>¦hm¦<|end|>¦<|start|>¦assistant¦<|channel|>¦commentary¦ \
         to=¦functions.¦f¦<|message|>¦{}¦<|call|>",
    ),
    (
        "pythonic",
        "[¦f¦(¦s¦=¦'¦a¦\\x4¦1¦'¦,¦ ¦n=¦[¦1¦,¦]¦)¦, ¦f¦(¦s=¦a b¦)¦]",
    ),
    (
        "glm45",
        "<think>¦hm¦<tool_call>¦f¦\n¦<arg_key>¦n¦</arg_key>¦<arg_value>¦{¦'a'¦: 1¦}¦</arg_value>¦</tool_call>",
    ),
    (
        "minimax_m2",
        "<minimax:tool_call>¦<invoke name=\"f\">¦<parameter name=\"s\">¦some text¦</parameter>¦\n¦</invoke>¦</minimax:tool_call>",
    ),
];

/// Parses in chunks, and joins adjacent pieces of the same type. Also says whether a call was cut.
fn pieces(
    mut parser: ReplyParser,
    characters: &[char],
    chunk_size: usize,
) -> (Vec<ReplyDelta>, bool) {
    let mut pieces: Vec<_> = characters
        .chunks(chunk_size)
        .flat_map(|chunk| parser.push(&String::from_iter(chunk), false))
        .collect();
    pieces.extend(parser.push("", true));
    pieces.dedup_by(|next, last| match (last, next) {
        (ReplyDelta::Text(last), ReplyDelta::Text(next))
        | (ReplyDelta::Reasoning(last), ReplyDelta::Reasoning(next))
        | (ReplyDelta::Arguments(last), ReplyDelta::Arguments(next)) => {
            last.push_str(next);
            true
        }
        _ => false,
    });
    (pieces, parser.has_cut_call())
}

#[test]
fn no_cut_changes_the_pieces() {
    let all_parts: Vec<_> = REPLIES
        .iter()
        .flat_map(|(_, reply)| reply.split('¦'))
        .collect();
    fuzz(20_000, |random| {
        let (format, reply) = REPLIES.into_iter().nth_random(random);
        let mut parts: Vec<_> = reply.split('¦').map(String::from).collect();
        for _ in 0..random.u8(..5) {
            let index = random.usize(..parts.len());
            let other_part = parts.iter().nth_random(random).clone();
            match random.u8(..16) {
                0 => {
                    parts[index] = other_part
                        .chars()
                        .take(3)
                        .collect::<String>()
                        .repeat(random.usize(..300))
                }
                1..4 => parts[index].clear(),
                4..6 => parts.truncate(index + 1),
                6..8 => drop(parts[index].pop()),
                8..12 => parts.insert(index, other_part),
                _ => parts.insert(index, all_parts.iter().nth_random(random).to_string()),
            }
        }
        let _shown = ShownOnPanic(format!("{:?}", parts.concat()));
        let reasoning_parser = if format == "openai" {
            "openai_gptoss"
        } else {
            format
        };
        let formats = Formats::default()
            .with_tool_call_parser(format)
            .with_reasoning_parser(reasoning_parser);
        let mut thinking =
            Thinking::after(&formats.reply, "", "", None).filter(|_| random.u8(..8) > 0);
        if let Some(thinking) = &mut thinking {
            thinking.is_open = random.u8(..8) == 0;
        }
        let tool = Tool {
            name: "f".into(),
            parameters: serde_json::json!({"properties": {"s": {"type": "string"}, "n": {"type": "array"}}}),
            is_strict: false,
        };
        let mut tools = Tools::new([tool].into(), formats.calls);
        tools.parallel = random.bool();
        let parser = |streams| {
            ReplyParser::new(
                formats.reply.clone(),
                thinking.as_ref(),
                Some(tools.clone()),
                streams,
            )
        };
        let characters: Vec<_> = parts.concat().chars().collect();
        let [(whole, is_cut), (streamed, is_stream_cut)] = [false, true].map(|streams| {
            let at_once = pieces(parser(streams), &characters, usize::MAX);
            assert_eq!(
                pieces(parser(streams), &characters, random.usize(1..9)),
                at_once
            );
            at_once
        });
        assert_eq!(is_cut, is_stream_cut);
        assert!(is_cut || whole == streamed, "{whole:?} is not {streamed:?}");
        for piece in &whole {
            if let ReplyDelta::Arguments(json) = piece {
                assert!(json.starts_with('{') && is_json(json), "{json}");
            }
        }
        whole
            .iter()
            .any(|piece| matches!(piece, ReplyDelta::Call(_)))
    });
}
