//! Finds out which messages a template takes, by rendering small conversations.

use serde_json::{Map, Value, json};

use super::{ContentFormat, convert_content, fill_gaps, text_part};
use crate::jinja;
use crate::renderer::Renderer;

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
/// Texts that no template writes, one for each message of a probe.
const MARKERS: [&str; 5] = ["Q7probeA", "Q7probeB", "Q7probeC", "Q7probeD", "Q7probeE"];
/// Mistral's templates want nine letters or digits.
const CALL_ID: &str = "abcdefghi";

/// What a template does with a probe's messages, from the best to the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Outcome {
    #[default]
    Shown,
    /// All are shown, but in another order.
    Moved,
    Dropped,
    /// It fails, or prints a list of parts as Python data.
    Refused,
}

/// What a template does with a system or developer message that is not the first.
#[derive(Clone, Copy, Default)]
pub(super) struct LaterInstructions {
    /// Right after a first one.
    pub second: Outcome,
    /// After the user has spoken.
    pub in_turns: Outcome,
    pub last: Outcome,
}

pub struct MessageSupport {
    /// `--chat-template-content-format`.
    pub given_format: Option<ContentFormat>,
    pub(super) detected_format: ContentFormat,
    /// For each of [`ROLES`], as a string and as parts.
    contents: [[Outcome; 2]; 4],
    /// For each of [`ROLES`].
    reads_one_part: [bool; 4],
    /// Mistral's put it into the last message, and only if that is the user's.
    pub(super) drops_system_after_results: bool,
    pub(super) names_developer: bool,
    pub(super) first_developer: Outcome,
    pub(super) later_system: LaterInstructions,
    pub(super) later_developer: LaterInstructions,
    pub(super) reads_thinking: bool,
    pub(super) is_harmony: bool,
    /// Beside tool calls, as gpt-oss's template does.
    pub(super) refuses_thinking_with_text: bool,
    pub(super) refuses_repeated_role: bool,
    pub(super) refuses_user_after_result: bool,
    pub(super) drops_calls: bool,
    pub(super) drops_calls_beside_text: bool,
    /// For two calls in one message, if one is shown.
    pub(super) parallel_calls: Outcome,
}

struct Prober<'a> {
    renderer: &'a Renderer,
    context: Map<String, Value>,
}

impl MessageSupport {
    pub fn probe(source: &str, renderer: &Renderer, special_tokens: &Map<String, Value>) -> Self {
        let is_quoted =
            |word| source.contains(&format!("'{word}'")) || source.contains(&format!("\"{word}\""));
        let mut support = Self {
            given_format: None,
            detected_format: ContentFormat::detect(&jinja::prepare(source).unwrap_or_default()),
            contents: Default::default(),
            reads_one_part: [false; 4],
            drops_system_after_results: false,
            names_developer: is_quoted("developer"),
            first_developer: Outcome::Shown,
            later_system: LaterInstructions::default(),
            later_developer: LaterInstructions::default(),
            reads_thinking: is_quoted("thinking") || source.contains(".thinking"),
            is_harmony: source.contains("<|channel|>"),
            refuses_thinking_with_text: false,
            refuses_repeated_role: false,
            refuses_user_after_result: false,
            drops_calls: false,
            drops_calls_beside_text: false,
            parallel_calls: Outcome::Shown,
        };
        let mut prober = Prober {
            renderer,
            context: special_tokens.clone(),
        };
        prober
            .context
            .insert("add_generation_prompt".into(), true.into());
        prober.context.insert("documents".into(), Value::Null);
        // Some templates work only with tools. Of one that shows no user's message even so, such as
        // a score template, nothing can be learned.
        for tools in [Value::Null, probe_tools()] {
            prober.context.insert("tools".into(), tools);
            let formats = [ContentFormat::String, ContentFormat::OpenAi];
            let user = formats.map(|format| prober.outcome(vec![message("user", 0, format)]));
            if user.contains(&Outcome::Shown) {
                support.contents[1] = user;
                support.probe_roles(&prober);
                // Some templates show calls only if there are tools.
                prober.context.insert("tools".into(), probe_tools());
                support.probe_turns(&prober);
                break;
            }
        }
        support
    }

    fn probe_roles(&mut self, prober: &Prober) {
        let conversations = [
            (0, &["system", "user"][..]),
            (2, &["user", "assistant", "user"]),
            (3, &["user", "assistant", "tool"]),
        ];
        for (index, roles) in conversations {
            let [string, one_part, two_parts] = [
                json!(MARKERS[4]),
                json!([text_part(MARKERS[4])]),
                json!([text_part("a"), text_part(MARKERS[4])]),
            ]
            .map(|content| {
                let mut messages = self.conversation(roles);
                for message in messages
                    .iter_mut()
                    .filter(|message| message["role"] == ROLES[index])
                {
                    message["content"] = content.clone();
                }
                prober.outcome(messages)
            });
            self.contents[index] = [string, one_part];
            self.reads_one_part[index] = two_parts == Outcome::Dropped;
        }

        let outcome = |roles: &[&str]| prober.outcome(self.conversation(roles));
        let later = |role| LaterInstructions {
            second: outcome(&["system", role, "user"]),
            last: outcome(&["system", "user", role]),
            in_turns: outcome(&["system", "user", "assistant", role, "user"]).max(outcome(&[
                "user",
                role,
                "assistant",
                "user",
            ])),
        };
        let later_system = later("system");
        let drops_system = outcome(&["user", "assistant", "tool"]) == Outcome::Shown
            && outcome(&["system", "user", "assistant", "tool"]) == Outcome::Dropped;
        if self.names_developer {
            (self.first_developer, self.later_developer) =
                (outcome(&["developer", "user"]), later("developer"));
        }
        self.later_system = later_system;
        self.drops_system_after_results = drops_system;

        if self.reads_thinking {
            let mut messages = self.conversation(&["user", "assistant", "tool"]);
            messages[1]["content"] = "a".into();
            let takes_text = prober.render(messages.clone()).is_some();
            messages[1]["thinking"] = "b".into();
            self.refuses_thinking_with_text = takes_text && prober.render(messages).is_none();
        }
    }

    fn probe_turns(&mut self, prober: &Prober) {
        let is_refused = |roles: &[&str]| prober.render(self.conversation(roles)).is_none();
        let refuses_repeated_role = !is_refused(&["user"]) && is_refused(&["user", "user"]);
        self.refuses_user_after_result = !is_refused(&["user", "assistant", "tool"])
            && is_refused(&["user", "assistant", "tool", "user"]);
        self.refuses_repeated_role = refuses_repeated_role;

        let with_calls = |values: &[&str]| {
            let mut messages = self.conversation(&["user", "assistant", "tool"]);
            messages[1]["tool_calls"] = values.iter().copied().map(call).collect();
            prober.outcome(messages)
        };
        if with_calls(&MARKERS[3..4]) == Outcome::Shown {
            self.parallel_calls = with_calls(&MARKERS[3..]);
        }

        let drops_call = |text: &str| {
            let format = self.format_of(&json!({"role": "assistant"}), true);
            let mut messages = self.conversation(&["user", "assistant", "tool"]);
            messages[1]["tool_calls"] = json!([call(MARKERS[3])]);
            messages[1]["content"] = text.into();
            convert_content(&mut messages[1], format);
            let prompt = prober.render(messages);
            prompt.is_some_and(|prompt| !prompt.contains(MARKERS[3]))
        };
        (self.drops_calls, self.drops_calls_beside_text) = (drops_call(""), drops_call("a"));
    }

    /// Messages with these roles, each in a format that is known to work. Before a tool's result,
    /// the assistant calls it.
    fn conversation(&self, roles: &[&str]) -> Vec<Value> {
        let mut messages = Vec::<Value>::new();
        for (index, &role) in roles.iter().enumerate() {
            let format = self.format_of(&json!({"role": role}), true);
            let mut next = message(role, index, format);
            if let ("tool", Some(caller)) = (role, messages.last_mut()) {
                caller["tool_calls"] = json!([call("y")]);
                caller["content"] = "".into();
                convert_content(caller, self.format_of(caller, true));
                next["tool_call_id"] = CALL_ID.into();
            }
            messages.push(next);
        }
        messages
    }

    pub(super) fn outcome(&self, role: &str, format: ContentFormat) -> Outcome {
        self.contents[role_index(role)][format as usize]
    }

    pub(super) fn reads_one_part(&self, role: &str) -> bool {
        self.reads_one_part[role_index(role)]
    }

    /// For a first system message, in the better format.
    pub(super) fn first_system(&self) -> Outcome {
        self.contents[0][0].min(self.contents[0][1])
    }
}

impl Prober<'_> {
    fn render(&self, messages: Vec<Value>) -> Option<String> {
        let mut context = self.context.clone();
        context.insert("messages".into(), messages.into());
        fill_gaps(&mut context);
        self.renderer.probe(&context)
    }

    fn outcome(&self, messages: Vec<Value>) -> Outcome {
        let sent = Value::from(&messages[..]).to_string();
        let Some(prompt) = self.render(messages) else {
            return Outcome::Refused;
        };
        if prompt.contains("'text': 'Q7probe") || prompt.contains("\"text\": \"Q7probe") {
            return Outcome::Refused;
        }
        let mut markers: Vec<_> = MARKERS
            .iter()
            .filter(|marker| sent.contains(*marker))
            .collect();
        markers.sort_by_key(|marker| sent.find(*marker));
        match markers
            .into_iter()
            .map(|marker| prompt.find(marker))
            .collect::<Option<Vec<_>>>()
        {
            Some(offsets) if offsets.is_sorted() => Outcome::Shown,
            Some(_) => Outcome::Moved,
            None => Outcome::Dropped,
        }
    }
}

/// An unknown role counts as the user.
fn role_index(role: &str) -> usize {
    let role = if role == "developer" { "system" } else { role };
    ROLES.iter().position(|known| *known == role).unwrap_or(1)
}

fn message(role: &str, index: usize, format: ContentFormat) -> Value {
    let mut message = json!({"role": role, "content": MARKERS[index]});
    convert_content(&mut message, format);
    message
}

fn call(argument: &str) -> Value {
    let function = json!({"name": "f", "arguments": {"x": argument}});
    json!({"id": CALL_ID, "type": "function", "function": function})
}

fn probe_tools() -> Value {
    let property = json!({"type": "string", "description": "a"});
    let parameters = json!({"type": "object", "properties": {"x": property}, "required": ["x"]});
    json!([{"type": "function", "function": {"name": "f", "description": "a", "parameters": parameters}}])
}
