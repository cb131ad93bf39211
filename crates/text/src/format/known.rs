//! The formats behind vLLM's parser names. They also serve a template that leaves calls or
//! reasoning out, and so shows no format of its own.

use super::pattern::Pattern;
use super::{Arguments, CallFormat, ReplyFormat, Section, TaggedArguments};

/// The values of `--tool-call-parser`. One without a row in `CALL_FORMATS` names a format that its
/// models' templates show.
#[rustfmt::skip]
pub const TOOL_CALL_PARSERS: &[&str] = &[
    "apertus", "beam", "cohere_command3", "cohere_command4", "deepseek_v3", "deepseek_v31",
    "deepseek_v32", "deepseek_v4", "deepseek_v41", "dots", "ergo", "ernie45", "functiongemma",
    "gemma4", "gigachat3", "glm45", "glm47", "granite", "granite-20b-fc", "granite4",
    "granite_toolcall_parser", "hermes", "hf", "hunyuan_a13b", "hy_v3", "hy_v4", "inkling",
    "internlm", "jamba", "k2_horizon", "kimi_k2", "kimi_k3", "lfm2", "ling3", "llama3_json",
    "llama4_json", "llama4_pythonic", "longcat", "mimo", "minicpm5", "minimax", "minimax_m2",
    "minimax_m3", "mistral", "muse", "muse_glimmer", "musespark", "nemotron_json", "olmo3",
    "openai", "phi4_mini_json", "plamo3", "poolside_v1", "pythonic", "qwen3_coder", "qwen3_json",
    "qwen3_xml", "qwen4", "ripple", "seed_oss", "step3", "step3p5", "step5", "xlam", "zaya",
    "zaya_xml",
];

/// The values of `--reasoning-parser`. One without a row in `REASONING_TAGS` stands for `<think>`.
#[rustfmt::skip]
pub const REASONING_PARSERS: &[&str] = &[
    "none", "beam", "cohere_command3", "cohere_command4", "deepseek_r1", "deepseek_v3",
    "deepseek_v4", "deepseek_v41", "ergo", "ernie45", "gemma4", "glm45", "glm47", "granite",
    "granite_thinking_parser", "hf", "holo2", "hunyuan_a13b", "hy_v3", "hy_v4", "inkling",
    "k2_horizon", "kimi_k2", "kimi_k3", "ling3", "mimo", "minicpmv", "minimax_m2",
    "minimax_m2_append_think", "minimax_m3", "mistral", "muse", "muse_glimmer", "musespark",
    "nano_v3", "nemotron_v3", "olmo3", "openai_gptoss", "plamo3", "poolside_v1", "qwen3", "qwen4",
    "ripple", "seed_oss", "step3", "step3p5", "step5", "zaya",
];

struct KnownCall {
    parsers: &'static [&'static str],
    /// Before the calls, between two of them, and after the last.
    section: [&'static str; 3],
    /// `$value` stands for the arguments.
    call: &'static str,
    arguments: KnownArguments,
}

enum KnownArguments {
    Json,
    Python,
    Quoted(&'static str),
    Tagged(&'static str),
}

const OBJECT: &str = r#"{"name": "$name", "arguments": $value}"#;
const LLAMA_OBJECT: &str = r#"{"name": "$name", "parameters": $value}"#;
const INVOKE: &str = "<invoke name=\"$name\">$value\n</invoke>";
const INVOKE_PARAMETER: &str = "\n<parameter name=\"$key\">$value</parameter>";
const DSML_INVOKE: &str = "<｜DSML｜invoke name=\"$name\">$value\n</｜DSML｜invoke>";
const DSML_PARAMETER: &str =
    "\n<｜DSML｜parameter name=\"$key\" string=\"true\">$value</｜DSML｜parameter>";

const HERMES: KnownCall = KnownCall {
    parsers: &["hermes", "qwen3_json", "granite4", "ernie45"],
    section: ["", "\n", ""],
    call: "<tool_call>\n{\"name\": \"$name\", \"arguments\": $value}\n</tool_call>",
    arguments: KnownArguments::Json,
};

/// Of two that start alike, the one with more tags comes first.
const CALL_FORMATS: &[KnownCall] = &[
    KnownCall {
        parsers: &["qwen3_coder", "qwen3_xml", "step3p5"],
        section: ["", "\n", ""],
        call: "<tool_call>\n<function=$name>$value\n</function>\n</tool_call>",
        arguments: KnownArguments::Tagged("\n<parameter=$key>\n$value\n</parameter>"),
    },
    KnownCall {
        parsers: &["glm45", "glm47", "ling3", "poolside_v1"],
        section: ["", "", ""],
        call: "<tool_call>$name$value</tool_call>",
        arguments: KnownArguments::Tagged("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>"),
    },
    HERMES,
    KnownCall {
        parsers: &["seed_oss"],
        section: ["", "\n", ""],
        call: "<seed:tool_call>\n<function=$name>$value\n</function>\n</seed:tool_call>",
        arguments: KnownArguments::Tagged("\n<parameter=$key>$value</parameter>"),
    },
    KnownCall {
        parsers: &["minimax_m2"],
        section: ["<minimax:tool_call>\n", "\n", "\n</minimax:tool_call>"],
        call: INVOKE,
        arguments: KnownArguments::Tagged(INVOKE_PARAMETER),
    },
    KnownCall {
        parsers: &["dots"],
        section: ["<dots_function_call>\n", "\n", "\n</dots_function_call>"],
        call: INVOKE,
        arguments: KnownArguments::Tagged(INVOKE_PARAMETER),
    },
    KnownCall {
        parsers: &["deepseek_v32"],
        section: [
            "<｜DSML｜function_calls>\n",
            "\n",
            "\n</｜DSML｜function_calls>",
        ],
        call: DSML_INVOKE,
        arguments: KnownArguments::Tagged(DSML_PARAMETER),
    },
    KnownCall {
        parsers: &["deepseek_v4"],
        section: ["<｜DSML｜tool_calls>\n", "\n", "\n</｜DSML｜tool_calls>"],
        call: DSML_INVOKE,
        arguments: KnownArguments::Tagged(DSML_PARAMETER),
    },
    KnownCall {
        parsers: &["deepseek_v3"],
        section: ["<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"],
        call: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$value\n```<｜tool▁call▁end｜>",
        arguments: KnownArguments::Json,
    },
    KnownCall {
        parsers: &["deepseek_v31"],
        section: ["<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"],
        call: "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$value<｜tool▁call▁end｜>",
        arguments: KnownArguments::Json,
    },
    KnownCall {
        parsers: &["kimi_k2"],
        section: [
            "<|tool_calls_section_begin|>",
            "",
            "<|tool_calls_section_end|>",
        ],
        call: "<|tool_call_begin|>functions.$name:0<|tool_call_argument_begin|>$value<|tool_call_end|>",
        arguments: KnownArguments::Json,
    },
    KnownCall {
        parsers: &["gemma4"],
        section: ["", "", ""],
        call: "<|tool_call>call:$name$value<tool_call|>",
        arguments: KnownArguments::Quoted("<|\"|>"),
    },
    KnownCall {
        parsers: &["functiongemma"],
        section: ["", "", ""],
        call: "<start_function_call>call:$name$value<end_function_call>",
        arguments: KnownArguments::Quoted("<escape>"),
    },
    KnownCall {
        parsers: &["mistral"],
        section: ["", "", ""],
        call: "[TOOL_CALLS]$name[ARGS]$value",
        arguments: KnownArguments::Json,
    },
    KnownCall {
        parsers: &["mistral"],
        section: ["", "", ""],
        call: "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$value",
        arguments: KnownArguments::Json,
    },
    objects(&["mistral"], ["[TOOL_CALLS][", ", ", "]"], OBJECT),
    objects(
        &["llama3_json", "llama4_json"],
        ["", "; ", ""],
        LLAMA_OBJECT,
    ),
    objects(&["llama3_json"], ["<|python_tag|>", "; ", ""], LLAMA_OBJECT),
    objects(&["granite"], ["<|tool_call|>[", ", ", "]"], OBJECT),
    objects(
        &["granite-20b-fc"],
        ["<function_call> ", "\n<function_call> ", ""],
        OBJECT,
    ),
    objects(&["phi4_mini_json"], ["functools[", ", ", "]"], OBJECT),
    objects(&["xlam"], ["[", ", ", "]"], OBJECT),
    objects(
        &["hunyuan_a13b", "jamba"],
        ["<tool_calls>[", ", ", "]</tool_calls>"],
        OBJECT,
    ),
    objects(
        &["minimax"],
        ["<tool_calls>\n", "\n", "\n</tool_calls>"],
        OBJECT,
    ),
    objects(
        &["nemotron_json"],
        ["<TOOLCALL>[", ", ", "]</TOOLCALL>"],
        OBJECT,
    ),
    objects(
        &["internlm"],
        ["", "", ""],
        "<|action_start|><|plugin|>\n{\"name\": \"$name\", \"parameters\": $value}<|action_end|>",
    ),
    objects(
        &["longcat"],
        ["", "\n", ""],
        "<longcat_tool_call>\n{\"name\": \"$name\", \"arguments\": $value}\n</longcat_tool_call>",
    ),
    pythonic(&["pythonic", "llama4_pythonic"], ["[", ", ", "]"]),
    pythonic(
        &["llama4_pythonic"],
        ["<|python_start|>[", ", ", "]<|python_end|>"],
    ),
    pythonic(
        &["lfm2"],
        ["<|tool_call_start|>[", ", ", "]<|tool_call_end|>"],
    ),
    pythonic(&["olmo3"], ["<function_calls>", "\n", "</function_calls>"]),
];

/// gpt-oss orders a call's header otherwise than its template does, and not always alike.
const HARMONY_CALLS: [&str; 3] = [
    "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$value",
    "<|channel|>$id to=functions.$name$any<|message|>$value",
    " to=functions.$name$any<|message|>$value",
];

/// A parser's name, and its start and end tags.
const REASONING_TAGS: [(&str, &str, &str); 8] = [
    ("gemma4", "<|channel>thought", "<channel|>"),
    ("seed_oss", "<seed:think>", "</seed:think>"),
    ("minimax_m3", "<mm:think>", "</mm:think>"),
    ("mistral", "[THINK]", "[/THINK]"),
    ("cohere_command3", "<|START_THINKING|>", "<|END_THINKING|>"),
    ("cohere_command4", "<|START_THINKING|>", "<|END_THINKING|>"),
    ("qwen3", "<think>", "</think>"),
    (
        "granite",
        "Here is my thought process:",
        "Here is my response:",
    ),
];

const fn objects(
    parsers: &'static [&'static str],
    section: [&'static str; 3],
    call: &'static str,
) -> KnownCall {
    KnownCall {
        parsers,
        section,
        call,
        arguments: KnownArguments::Json,
    }
}

const fn pythonic(parsers: &'static [&'static str], section: [&'static str; 3]) -> KnownCall {
    KnownCall {
        parsers,
        section,
        call: "$name$value",
        arguments: KnownArguments::Python,
    }
}

fn split_at_value(text: &str) -> (Pattern, Pattern) {
    let (start, end) = text.split_once("$value").unwrap_or((text, ""));
    (Pattern::new(start), Pattern::new(end))
}

impl KnownCall {
    fn format(&self) -> CallFormat {
        let [section_start, separator, section_end] = self.section.map(Pattern::new);
        let (call_start, call_end) = split_at_value(self.call);
        CallFormat {
            section_start,
            call_start,
            arguments: self.arguments.syntax(),
            call_end,
            separator: Some(separator),
            section_end,
            turn_end: Pattern::default(),
            follows_text: false,
        }
    }
}

impl KnownArguments {
    fn syntax(&self) -> Arguments {
        let parameter = match *self {
            Self::Json => return Arguments::Json,
            Self::Python => return Arguments::Python,
            Self::Quoted(quote) => return Arguments::Quoted(quote.into()),
            Self::Tagged(parameter) => parameter,
        };
        let (string_start, end) = split_at_value(parameter);
        let (other_start, _) = split_at_value(&parameter.replace("\"true\"", "\"false\""));
        Arguments::Tagged(Box::new(TaggedArguments {
            string_start,
            other_start,
            end,
            separator: Pattern::default(),
            has_cdata: false,
        }))
    }
}

impl CallFormat {
    pub fn hermes() -> Self {
        HERMES.format()
    }
}

pub fn call_formats(parser: &str) -> Vec<CallFormat> {
    if parser == "openai" {
        return harmony_calls(&harmony());
    }
    let named = CALL_FORMATS.iter();
    let named = named.filter(|known| known.parsers.contains(&parser));
    named.map(KnownCall::format).collect()
}

/// The formats whose opening tags all pass a test.
pub fn call_formats_with(has_tag: &dyn Fn(&str) -> bool) -> Vec<CallFormat> {
    let has_its_tags = |format: &CallFormat| {
        let parameter_tag = match &format.arguments {
            Arguments::Tagged(tagged) => tagged.string_start.tags().next(),
            _ => None,
        };
        let opener = format.opener();
        let mut tags = opener.tags().chain(parameter_tag);
        format.marker().is_some() && tags.all(has_tag)
    };
    let formats = CALL_FORMATS.iter().map(KnownCall::format);
    let mut formats: Vec<CallFormat> = formats.filter(has_its_tags).collect();
    // Llama 3 usually leaves this tag out.
    if has_tag("<|python_tag|>") {
        formats.extend(call_formats("llama3_json"));
    }
    formats
}

fn harmony() -> ReplyFormat {
    let section = |starts: &[&str]| Section {
        starts: starts.iter().copied().map(Pattern::new).collect(),
        ends: [
            "<|end|>",
            "<|return|>",
            "<|call|>",
            "<|start|>assistant",
            "<|channel|>$any<|message|>",
        ]
        .map(Pattern::new)
        .into(),
        trailer: Pattern::new("<|start|>assistant"),
    };
    ReplyFormat {
        // Built-in tools are not run, so a message to one counts as reasoning.
        reasoning: Some(section(&[
            "<|channel|>analysis<|message|>",
            "<|channel|>analysis$any<|message|>",
            "<|channel|>$id to=$any<|message|>",
            " to=$any<|message|>",
        ])),
        content: Some(section(&[
            "<|channel|>final<|message|>",
            "<|channel|>$any<|message|>",
        ])),
    }
}

pub fn harmony_if_mentioned(source: &str) -> Option<ReplyFormat> {
    source.contains("<|channel|>").then(harmony)
}

pub fn harmony_calls(reply: &ReplyFormat) -> Vec<CallFormat> {
    if *reply != harmony() {
        return Vec::new();
    }
    let format = |call| CallFormat {
        // A call ends the reply.
        separator: None,
        turn_end: Pattern::new("<|call|><|end|><|start|>assistant"),
        ..objects(&[], ["", "", ""], call).format()
    };
    HARMONY_CALLS.map(format).into()
}

pub fn mentioned_reasoning(source: &str) -> Option<Section> {
    let sections = REASONING_TAGS.map(|(_, start, end)| Section::new(start, end));
    sections.into_iter().find(|section| {
        let mut tags = section.starts[0].tags().chain(section.ends[0].tags());
        tags.any(|tag| source.contains(tag))
    })
}

pub fn reply_format(parser: &str) -> ReplyFormat {
    if parser == "openai_gptoss" {
        return harmony();
    }
    let known = REASONING_TAGS.iter().find(|(name, ..)| *name == parser);
    let (start, end) = known.map_or(("<think>", "</think>"), |&(_, start, end)| (start, end));
    ReplyFormat {
        reasoning: Some(Section::new(start, end)),
        content: None,
    }
}
