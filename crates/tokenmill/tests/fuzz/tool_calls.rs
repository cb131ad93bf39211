//! Replies with reasoning and calls give the same pieces however they are cut.

use text::CallFormat::{Gemma, Harmony, Hermes, Llama3, Mistral, MistralNamed, QwenXml};
use text::{Reasoning, ReplyDelta, ReplyParser, Thinking, Tool, Tools};

use crate::json::NthRandom;
use crate::{ShownOnPanic, fuzz};

/// Each is cut into parts at `¦`.
const REPLIES: [(text::CallFormat, &str); 7] = [
    (
        Hermes,
        "<think>¦hm¦</think>¦\n¦<tool_call>¦{¦\"name\": ¦\"f\"¦,¦\"arguments\":¦ ¦{¦\"s\": \
         ¦\"¦é¦\\\"¦\"¦}¦}¦</tool_call>",
    ),
    (
        Llama3,
        "<|python_tag|>¦{¦\"name\": \"f\"¦, \"parameters\": ¦{}¦}¦;¦ ¦{\"name\": \"f\"}",
    ),
    (
        Mistral,
        "[TOOL_CALLS]¦[¦{\"name\": \"f\", \"arguments\": ¦\"{}\"¦}¦,¦{\"name\": \"g\"}¦]",
    ),
    (
        MistralNamed,
        "So¦[TOOL_CALLS]¦f¦[CALL_ID]¦x¦[ARGS]¦{¦\"a\": 1¦}",
    ),
    (
        QwenXml,
        "<tool_call>¦\n¦<function=¦f¦>¦<parameter=¦s¦>¦\n¦True¦</parameter>¦</function>¦</\
         tool_call>",
    ),
    (
        Gemma,
        "<|channel>¦thought\n¦hm¦<channel|>¦<|tool_call>¦call:¦f¦{¦a¦:¦[¦1¦,¦<|\"|>¦x¦<|\"\
         |>¦]¦}¦<tool_call|>",
    ),
    (
        Harmony,
        "<|channel|>¦analysis¦<|message|>¦hm¦<|end|>¦<|start|>¦assistant¦<|channel|>¦commentary¦ \
         to=¦functions.¦f¦<|message|>¦{}¦<|call|>",
    ),
];

/// Parses in chunks, and joins adjacent pieces of the same type.
fn pieces(mut parser: ReplyParser, characters: &[char], chunk_size: usize) -> Vec<ReplyDelta> {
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
    pieces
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
        let style = match format {
            Harmony => Reasoning::Harmony,
            Gemma => Reasoning::Gemma,
            _ => Reasoning::Think,
        };
        let thinking = (random.u8(..8) > 0).then(|| Thinking {
            style,
            is_open: random.u8(..8) == 0,
            budget: None,
        });
        let list = vec![Tool {
            name: "f".into(),
            parameters: serde_json::json!({}),
            is_strict: false,
        }];
        let parser = ReplyParser::new(
            thinking,
            Some(Tools {
                list: list.into(),
                format,
                parallel: random.bool(),
            }),
            random.bool(),
        );
        let characters: Vec<_> = parts.concat().chars().collect();
        let whole = pieces(parser.clone(), &characters, usize::MAX);
        assert_eq!(pieces(parser, &characters, random.usize(1..9)), whole);
        whole
            .iter()
            .any(|piece| matches!(piece, ReplyDelta::Call(_)))
    });
}
