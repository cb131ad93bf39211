//! Puts system and developer messages where a template will render them.

use serde_json::{Value, json};

use super::probe::{LaterInstructions, Outcome};
use super::{MessageSupport, SEPARATOR, append, has_image, parts, text_of};

/// A key that marks a merged message until its content format is chosen.
pub const MERGED: &str = "tokenmill_merged";

pub fn place(mut messages: Vec<Value>, support: &MessageSupport, is_agent: bool) -> Vec<Value> {
    let opens_with_system = messages
        .first()
        .is_some_and(|first| first["role"] == "system");
    let takes_developer = match support.first_developer {
        _ if !support.names_developer => false,
        Outcome::Shown | Outcome::Moved => true,
        // vLLM leaves the role to a template that names it.
        Outcome::Dropped => !is_agent && opens_with_system,
        Outcome::Refused => false,
    };
    if !takes_developer
        && messages
            .iter()
            .any(|message| message["role"] == "developer")
    {
        for message in messages
            .iter_mut()
            .filter(|message| is_instruction(message))
        {
            message["role"] = "system".into();
        }
        // vLLM then moves them all to the front, which changes the prompt from its start. Images
        // must keep their order.
        let has_image = |message: &Value| is_instruction(message) && has_image(message);
        if !is_agent && !messages.iter().any(has_image) {
            let must_merge = messages.iter().skip(1).any(is_instruction);
            messages.sort_by_key(|message| !is_instruction(message));
            if must_merge {
                merge_opening(&mut messages);
            }
        }
    }
    let opening = opening(&messages);
    let must_merge = |message: &Value| {
        let outcome = later(support, message).second;
        let keeps_vllm_prompt = !is_agent && message["role"] == "developer";
        outcome == Outcome::Refused || outcome == Outcome::Dropped && !keeps_vllm_prompt
    };
    if opening.iter().skip(1).any(must_merge) {
        merge_opening(&mut messages);
    }

    let worst_kept = if is_agent {
        Outcome::Shown
    } else {
        Outcome::Moved
    };
    let takes_opening = match support.first_system() {
        Outcome::Shown | Outcome::Moved => !(is_agent && support.drops_system_after_results),
        Outcome::Dropped => !is_agent,
        Outcome::Refused => false,
    };
    let opening_len = self::opening(&messages).len();
    let len = messages.len();
    fold(messages, |index, message| {
        let later = later(support, message);
        // An agent's last message must stay as it is when more follow.
        let outcome = match index + 1 == len {
            _ if is_agent => later.in_turns.max(later.last),
            true => later.last,
            false => later.in_turns,
        };
        is_instruction(message)
            && if index < opening_len {
                !takes_opening
            } else {
                outcome > worst_kept
            }
    })
}

fn is_instruction(message: &Value) -> bool {
    message["role"] == "system" || message["role"] == "developer"
}

fn later(support: &MessageSupport, message: &Value) -> LaterInstructions {
    if message["role"] == "developer" {
        support.later_developer
    } else {
        support.later_system
    }
}

/// The instructions before the first turn.
fn opening(messages: &[Value]) -> &[Value] {
    let len = messages
        .iter()
        .take_while(|message| is_instruction(message))
        .count();
    &messages[..len]
}

fn merge_opening(messages: &mut Vec<Value>) {
    let opening = opening(messages);
    let texts: Vec<String> = opening
        .iter()
        .map(text_of)
        .filter(|text| !text.is_empty())
        .collect();
    let mut merged = json!({"role": "system", "content": texts.join(SEPARATOR), MERGED: true});
    for image in opening
        .iter()
        .flat_map(parts)
        .filter(|part| part["type"] != "text")
    {
        append(&mut merged, json!([image]));
    }
    messages.splice(..opening.len(), [merged]);
}

/// Writes each chosen message into the user's or tool's message before it, or else the user's after
/// it. No earlier text moves, so the prefix cache still hits, and the roles still alternate.
fn fold(messages: Vec<Value>, is_chosen: impl Fn(usize, &Value) -> bool) -> Vec<Value> {
    let mut folded = Vec::<Value>::with_capacity(messages.len());
    // Whether the last message is a user's that was made here.
    let mut is_open = false;
    for (index, mut message) in messages.into_iter().enumerate() {
        let is_chosen = is_chosen(index, &message);
        let joins = |last: &Value| {
            is_chosen && (last["role"] == "user" || last["role"] == "tool")
                || is_open && message["role"] == "user"
        };
        if let Some(last) = folded.last_mut().filter(|last| joins(last)) {
            append(last, message["content"].take());
            is_open &= is_chosen;
            continue;
        }
        if is_chosen {
            message = json!({"role": "user", "content": message["content"].take()});
        }
        is_open = is_chosen;
        folded.push(message);
    }
    folded
}
