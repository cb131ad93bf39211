use super::*;
use crate::Tool;

const FORMATS: [CallFormat; 6] = [
    CallFormat::Hermes,
    CallFormat::Llama3,
    CallFormat::Mistral,
    CallFormat::QwenXml,
    CallFormat::Gemma,
    CallFormat::Harmony,
];

/// Reasoning is shown in `«»`, and each call as `⟨name⟩arguments`.
fn parsed(format: CallFormat, text: &str, chunk_size: usize, streams_calls: bool) -> String {
    let list = vec![Tool {
        name: "f".into(),
        parameters: serde_json::json!({"properties": {"s": {"type": "string"}}}),
        is_strict: false,
    }];
    let style = match format {
        CallFormat::Harmony => Reasoning::Harmony,
        CallFormat::Gemma => Reasoning::Gemma,
        _ => Reasoning::Think,
    };
    let thinking = Thinking {
        style,
        is_open: false,
        budget: None,
    };
    let tools = Tools {
        list: list.into(),
        format,
        parallel: true,
    };
    let mut parser = ReplyParser::new(Some(thinking), Some(tools), streams_calls);
    let characters = Vec::from_iter(text.chars());
    let mut pieces: Vec<ReplyDelta> = characters
        .chunks(chunk_size)
        .flat_map(|chunk| parser.push(&String::from_iter(chunk), false))
        .collect();
    pieces.extend(parser.push("", true));
    let shown = pieces.into_iter().map(|piece| match piece {
        ReplyDelta::Reasoning(text) => format!("«{text}»"),
        ReplyDelta::Call(name) => format!("⟨{name}⟩"),
        ReplyDelta::Text(text) | ReplyDelta::Arguments(text) => text,
    });
    shown.collect::<String>().replace("»«", "")
}

#[test]
fn each_format_gives_its_calls_however_it_is_cut() {
    let [hermes, llama, mistral, xml, gemma, harmony] = FORMATS;
    let cases = [
        (
            xml,
            "Hm\n\n<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n<parameter=n>\n12\n\
             </parameter>\n<parameter=b>\nTrue\n</parameter>\n</function>\n</tool_call>",
            r#"Hm⟨f⟩{"s":"12","n":12,"b":true}"#,
        ),
        (
            xml,
            r#"<tool_call>{"name": "f", "arguments": {}}</tool_call><tool_call> no</tool_call>"#,
            "⟨f⟩{}<tool_call> no</tool_call>",
        ),
        (
            gemma,
            "<|channel>thought\nhm<channel|><|tool_call>call:f{a:[1,<|\"|>x, y: \"z\"<|\"|>],b \
             c:{d:true}}<tool_call|>",
            r#"«hm»⟨f⟩{"a":[1,"x, y: \"z\""],"b c":{"d":true}}"#,
        ),
        (
            gemma,
            r#"<|tool_call>call:f{"a": "b,c:"}<tool_call|>"#,
            r#"⟨f⟩{"a":"b,c:"}"#,
        ),
        (
            harmony,
            "<|channel|>analysis<|message|>a \
             <|<|end|><|start|>assistant<|channel|>final<|message|>b <think>",
            "«a <|»b <think>",
        ),
        (
            harmony,
            "<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary \
             to=functions.f <|constrain|>json<|message|>{}",
            "So⟨f⟩{}",
        ),
        (
            harmony,
            " to=functions.f<|channel|>commentary json<|message|>{}<|call|>",
            "⟨f⟩{}",
        ),
        (
            harmony,
            "<|channel|>analysis to=python<|message|>1<|end|><|start|>assist",
            "«1»",
        ),
        (harmony, "no format", "no format"),
        (
            hermes,
            "<think>\nhm <b> \n</think>\n\nOK é\n<tool_call>\n{\"name\": \"f\", \"arguments\": \
             {\"a\": \"}</tool_call>\\\"\"}}\n</tool_call>\n",
            "«hm <b>»OK é⟨f⟩{\"a\": \"}</tool_call>\\\"\"}",
        ),
        (
            hermes,
            r#"<tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call> <tool_call>{"name": "f"}</tool_call> Done"#,
            r#"⟨g⟩{"a":1}⟨f⟩{}Done"#,
        ),
        (
            hermes,
            " a <tool_call> is <think> <tool_",
            " a <tool_call> is <think> <tool_",
        ),
        (
            llama,
            r#"{"name": "f", "parameters": {"a": [{}]}}; {"name": "f", "parameters": {}}"#,
            r#"⟨f⟩{"a": [{}]}⟨f⟩{}"#,
        ),
        (
            llama,
            r#"<|python_tag|>{"type": "function", "name": "g", "parameters": "{\"a\": 1}"}"#,
            r#"⟨g⟩{"a":1}"#,
        ),
        (
            llama,
            r#" {"name": "Ann", "parameters": {}} "#,
            r#" {"name": "Ann", "parameters": {}} "#,
        ),
        (
            mistral,
            r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "}"}, {"name": "g", "arguments": {"a": 1}}]"#,
            r#"⟨f⟩{}⟨g⟩{"a": 1}"#,
        ),
        (
            mistral,
            r#"So[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g{}"#,
            r#"So⟨f⟩{"a": 1}⟨g⟩{}"#,
        ),
    ];
    for (format, text, expected) in cases {
        for (chunk_size, streams_calls) in [
            (1, true),
            (3, true),
            (1000, true),
            (1, false),
            (1000, false),
        ] {
            assert_eq!(
                parsed(format, text, chunk_size, streams_calls),
                expected,
                "{chunk_size} {streams_calls}"
            );
        }
    }
}

#[test]
fn a_broken_call_stays_text_unless_it_has_been_streamed() {
    let text = r#"<tool_call>{"name": "f", "arguments": {"a": "#;
    assert_eq!(parsed(CallFormat::Hermes, text, 1000, false), text);
    assert_eq!(parsed(CallFormat::Hermes, text, 1, true), r#"⟨f⟩{"a": "#);
    let text = r#"<|channel|>commentary to=functions.f<|message|>{"a": "#;
    assert_eq!(parsed(CallFormat::Harmony, text, 1, false), r#"{"a": "#);
    assert_eq!(parsed(CallFormat::Harmony, text, 1, true), r#"⟨f⟩{"a": "#);
}

#[test]
fn a_call_that_is_cut_within_a_value_is_no_call() {
    let cases = [
        (
            CallFormat::QwenXml,
            "<tool_call>\n<function=f>\n<parameter=s>\nIt ends with </function>",
        ),
        (
            CallFormat::Gemma,
            r#"<|tool_call>call:f{s:<|"|>It ends with }"#,
        ),
    ];
    for (format, text) in cases {
        assert_eq!(parsed(format, text, 1, true), text);
    }
}
