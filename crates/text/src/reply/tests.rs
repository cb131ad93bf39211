use serde_json::json;

use super::*;
use crate::{Formats, Tool};

/// Reasoning is shown in `«»`, and each call as `⟨name⟩arguments`.
fn parsed(parser: &str, text: &str, chunk_size: usize, streams_calls: bool) -> String {
    let properties = json!({
        "s": {"type": "string"},
        "t": {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]},
        "n": {"type": "integer"},
        "l": {"type": "array", "items": {"type": "integer"}},
    });
    let tool = Tool {
        name: "f".into(),
        parameters: json!({"properties": properties, "$defs": {"Code": {"enum": ["1", "2"]}}}),
        is_strict: false,
    };
    let reasoning_parser = if parser == "openai" {
        "openai_gptoss"
    } else {
        parser
    };
    let formats = Formats::default()
        .with_tool_call_parser(parser)
        .with_reasoning_parser(reasoning_parser);
    let thinking = Thinking::after(&formats.reply, "", "", None);
    let tools = Tools::new([tool].into(), formats.calls);
    let mut parser = ReplyParser::new(formats.reply, thinking.as_ref(), Some(tools), streams_calls);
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

/// Each line is a reply, `=>`, and what it gives. `⏎` is a line break, and `=` is the reply itself.
#[track_caller]
fn check(parser: &str, lines: &str) {
    let mut failures = Vec::new();
    for line in lines.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let line = line.replace('⏎', "\n").replace('␣', " ");
        let (text, expected) = line.rsplit_once(" => ").unwrap();
        let expected = if expected == "=" { text } else { expected };
        let ways = [
            (1, true),
            (3, true),
            (1000, true),
            (1, false),
            (1000, false),
        ];
        let mut results = ways
            .iter()
            .map(|&(size, streams)| (size, streams, parsed(parser, text, size, streams)));
        if let Some(wrong) = results.find(|(.., got)| got != expected) {
            failures.push(format!("{text:?} gave {wrong:?}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn json_objects() {
    check(
        "hermes",
        r#"
        <think>⏎hm <b> ⏎</think>⏎⏎OK é⏎<tool_call>⏎{"name": "f", "arguments": {"a": "}</tool_call>\""}}⏎</tool_call>⏎ => «hm <b>»OK é⟨f⟩{"a": "}</tool_call>\""}
        <tool_call>{"arguments": {"a": 1}, "name": "g"}</tool_call> <tool_call>{"name": "f"}</tool_call> Done => ⟨g⟩{"a": 1}⟨f⟩{}Done
        <tool_call>{"name": "f", "arguments": {}}</tool_call><tool_call> no</tool_call> => ⟨f⟩{}<tool_call> no</tool_call>
        ␣a <tool_call> is <think> <tool_ => =
        {"name": "f", "arguments": {}} => =
    "#,
    );
    check(
        "llama3_json",
        r#"
        {"name": "f", "parameters": {"a": [{}]}}; {"name": "f", "parameters": {}} => ⟨f⟩{"a": [{}]}⟨f⟩{}
        <|python_tag|>{"type": "function", "name": "g", "parameters": "{\"a\": 1}"} => ⟨g⟩{"a": 1}
        ␣{"name": "Ann", "parameters": {}}␣ => =
        {"name": "f", "age": 3} => =
    "#,
    );
    check(
        "mistral",
        r#"
        [TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "}"}, {"name": "g", "arguments": {"a": 1}}] => ⟨f⟩{}⟨g⟩{"a": 1}
        [THINK]hm[/THINK]So[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g{} => «hm»So⟨f⟩{"a": 1}⟨g⟩{}
        [TOOL_CALLS]f[CALL_ID]abc[ARGS]{} => ⟨f⟩{}
    "#,
    );
    check(
        "kimi_k2",
        r#"
        <|tool_calls_section_begin|><|tool_call_begin|>functions.f:12<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|> => ⟨f⟩{}
    "#,
    );
}

#[test]
fn slips_in_json() {
    check(
        "hermes",
        r#"
        <tool_call>{"name": "f", "arguments": {"s": "one⏎two"}}</tool_call> => ⟨f⟩{"s": "one\ntwo"}
        <tool_call>{'name': 'f', 'arguments': {'s': 'it\'s "x"', 'b': True, 'l': [1, 2,],}}</tool_call> => ⟨f⟩{"s": "it's \"x\"", "b": true, "l": [1, 2]}
        <tool_call>{"name": "f", "arguments": {"s": "\d+ \u00e9"}</tool_call> => ⟨f⟩{"s": "\\d+ \u00e9"}
        <tool_call>{"name": "f", "arguments": {"s": "print("a", "b")"}}}</tool_call> => ⟨f⟩{"s": "print(\"a\", \"b\")"}
        <tool_call>{"name": "f", "arguments": {"s": "a" "n": 1</tool_call> => ⟨f⟩{"s": "a" ,"n": 1}
        <tool_call>{"name": "f", "arguments": {"s": 1.10, "t": 2, "n": "3", "l": "['4']"}}</tool_call> => ⟨f⟩{"s": "1.10", "t": "2", "n": 3, "l": [4]}
        <tool_call>{"name": "f", "arguments": {"n": "many", "s": null}}</tool_call> => ⟨f⟩{"n": "many", "s": null}
        <tool_call>{"name": "f", "args": {"s": "a"}}</tool_call> => ⟨f⟩{"s": "a"}
        <tool_call>{"name": "f", "s": "a", "n": -1, "id": "x"}</tool_call> => ⟨f⟩{"s": "a", "n": -1}
        <tool_call>⏎{{"name": "f", "arguments": {"s": "a"}}}⏎</tool_call> => ⟨f⟩{"s": "a"}
        <tool_call>{"name": "f", "arguments": {}}⏎{"name": "f", "arguments": {"n": 1}}</tool_call> => ⟨f⟩{}⟨f⟩{"n": 1}
        <tool_call>{"name": "f"}</tool_call>{"name": "Ann"} => ⟨f⟩{}{"name": "Ann"}
    "#,
    );
}

#[test]
fn tagged_arguments() {
    check(
        "qwen3_xml",
        r#"
        Hm⏎⏎<tool_call>⏎<function=f>⏎<parameter=s>⏎12⏎</parameter>⏎<parameter=x>⏎12⏎</parameter>⏎<parameter=b>⏎True⏎</parameter>⏎</function>⏎</tool_call> => Hm⟨f⟩{"s":"12","x":12,"b":true}
        <tool_call>⏎<function=f>⏎<parameter=t>⏎1⏎</parameter>⏎<parameter=l>⏎['1', 2]⏎</parameter>⏎</function>⏎</tool_call> => ⟨f⟩{"t":"1","l":[1, 2]}
        <tool_call><function=f><parameter=t>None</parameter></function></tool_call>Done => ⟨f⟩{"t":null}Done
        <tool_call>⏎<function=f>⏎<parameter=s>⏎⏎  indented⏎⏎</parameter>⏎</function>⏎</tool_call> => ⟨f⟩{"s":"\n  indented\n"}
        <tool_call>⏎<function=f>⏎</function>⏎</tool_call>⏎<tool_call>⏎<function=g>⏎</function> => ⟨f⟩{}⟨g⟩{}
        <tool_call>{"name": "f", "arguments": {}}</tool_call> => ⟨f⟩{}
        So.⏎⏎<function=f>⏎<parameter=s>⏎a⏎</parameter>⏎</function>⏎</tool_call> => So.⟨f⟩{"s":"a"}
        <function=other>⏎</function> => =
        <tool_call>⏎<function=f>⏎<parameter=s>⏎a⏎<parameter=n>⏎1⏎</tool_call> => ⟨f⟩{"s":"a","n":1}
        <tool_call>⏎<function=f>⏎<parameter=s>⏎a⏎</parameter>⏎</function>⏎<function=f>⏎<parameter=b>⏎TRUE⏎</parameter>⏎</function>⏎</tool_call> => ⟨f⟩{"s":"a"}⟨f⟩{"b":true}
    "#,
    );
    check(
        "glm45",
        r#"
        <tool_call>f⏎<arg_key>s</arg_key>⏎<arg_value> a </arg_value>⏎</tool_call><tool_call>f</tool_call>So => ⟨f⟩{"s":" a "}⟨f⟩{}So
    "#,
    );
    check(
        "deepseek_v32",
        r#"
        <｜DSML｜function_calls><｜DSML｜invoke name="f"><｜DSML｜parameter name="x" string="true">1</｜DSML｜parameter><｜DSML｜parameter name="y" string="false">1</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜function_calls> => ⟨f⟩{"x":"1","y":1}
    "#,
    );
}

#[test]
fn markers_within_a_value_stay_text() {
    let values = [
        "end with </parameter> here",
        "end with </tool_call> here",
        "use <parameter=n> here",
        "a</parameter></function></tool_call> b",
        "a\n</parameter>\n</function>\nb",
        "a\n</parameter>\n<parameter=s>\nb",
        "a\n</tool_call>",
        "</think><tool_call>\n<function=f>",
    ];
    for value in values {
        let text = format!(
            "<tool_call>\n<function=f>\n<parameter=s>\n{value}\n</parameter>\n</function>\n</tool_call>"
        );
        let line = format!("{text} => ⟨f⟩{}", json!({"s": value}));
        check("qwen3_xml", &line.replace('\n', "⏎"));
    }
}

#[test]
fn gemma_and_python() {
    check(
        "gemma4",
        r#"
        <|channel>thought⏎hm<channel|><|tool_call>call:f{a:[1,<|"|>x, y: "z\"<|"|>],b c:{d:true}}<tool_call|> => «hm»⟨f⟩{"a":[1,"x, y: \"z\\\""],"b c":{"d":true}}
        <|tool_call>call:f{"a": "b,c:"}<tool_call|> => ⟨f⟩{"a": "b,c:"}
        <|tool_call>call:f{s="a, b: c",n:<|"|>1<|"|>}<tool_call|> => ⟨f⟩{"s":"a, b: c","n":1}
        <|tool_call>call:f{s:<|"|>a <tool_call|> b<|"|>}<tool_call|> => ⟨f⟩{"s":"a <tool_call|> b"}
    "#,
    );
    check(
        "pythonic",
        r#"
        [f(s='it's', l=(1, 2), x={'a': None}), f()] => ⟨f⟩{"s":"it's", "l":[1, 2], "x":{"a": null}}⟨f⟩{}
        [f(s=Paris (a, b), France, n=2)] => ⟨f⟩{"s":"Paris (a, b), France", "n":2}
        [f(s="a"n=2t="1")] => ⟨f⟩{"s":"a","n":2,"t":"1"}
        [f(s="""a "b"⏎c""")] => ⟨f⟩{"s":"a \"b\"\nc"}
        [print(a=1)] => =
        [1, 2] => =
    "#,
    );
}

#[test]
fn harmony() {
    check(
        "openai",
        r#"
        <|channel|>analysis<|message|>a <|<|end|><|start|>assistant<|channel|>final<|message|>b <think> => «a <|»b <think>
        <|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{} => So⟨f⟩{}
        <|channel|>analysis<|message|>a<|channel|>analysis to=functions.f code<|message|>{} => «a»⟨f⟩{}
        ␣to=functions.f<|channel|>commentary json<|message|>{}<|call|> => ⟨f⟩{}
        <|channel|>analysis to=python<|message|>1<|end|><|start|>assist => «1»
        <|channel|>analysis<|message|>1<|end|><|start|>assistant<|channel|>fin => «1»
        no format => =
    "#,
    );
}

#[test]
fn a_call_within_reasoning_counts_only_if_the_reply_ends_with_it() {
    check(
        "hermes",
        r#"
        <think>So.⏎<tool_call>{"name": "f", "arguments": {}}</tool_call>⏎ => «So.»⟨f⟩{}
        <think>So <tool_call>{"name": "f", "arguments": {}}</tool_call> or not</think>No => «So <tool_call>{"name": "f", "arguments": {}}</tool_call> or not»No
        <think><tool_call>{"name": "f", "arguments": {}}</tool_call></think>No => «<tool_call>{"name": "f", "arguments": {}}</tool_call>»No
        <think>So <tool_call>{"name": "f", "arguments": {"s": "a</think>No => «So <tool_call>{"name": "f", "arguments": {"s": "a»No
        <think>So.<tool_call>{"name": "f"}</tool_call>⏎</think>⏎⏎ => «So.»⟨f⟩{}
        <think><tool_call>{"name": "f"}</tool_call></think><tool_call>{"name": "g"}</tool_call> => «<tool_call>{"name": "f"}</tool_call>»⟨g⟩{}
    "#,
    );
    check(
        "qwen3_xml",
        r#"
        <think><function=f><parameter=s>…</think><function=f><parameter=s>a</parameter></function> => «<function=f><parameter=s>…»⟨f⟩{"s":"a"}
        <think><function=f><parameter=s>a</think>b</parameter></function> => ⟨f⟩{"s":"a</think>b"}
    "#,
    );
}

#[test]
fn a_call_that_is_cut_stays_text_unless_it_has_been_streamed() {
    let text = r#"<tool_call>{"name": "f", "arguments": {"a": "#;
    assert_eq!(parsed("hermes", text, 1000, false), text);
    assert_eq!(parsed("hermes", text, 1, true), r#"⟨f⟩{"a": "#);

    let start = "<tool_call>\n<function=f>\n<parameter=s>\n";
    let long = "a".repeat(1000);
    let text = format!("{start}{long}");
    assert_eq!(parsed("qwen3_xml", &text, 1, false), text);
    assert_eq!(
        parsed("qwen3_xml", &text, 1, true),
        format!(r#"⟨f⟩{{"s":"{long}"#)
    );
    check(
        "qwen3_xml",
        r#"
        <tool_call>⏎<function=f>⏎<parameter=s>⏎It ends with </function> => =
        <tool_call>⏎<function=f>⏎<parameter=s>⏎a⏎</parameter> => =
    "#,
    );
    check("gemma4", r#"<|tool_call>call:f{s:<|"|>It ends with } => ="#);
}

#[test]
fn calls_are_read_as_they_were_written_in_each_known_format() {
    let arguments = json!({"s": "a \"b\"\n", "n": 1, "l": [2]});
    let call = json!({"function": {"name": "f", "arguments": arguments}});
    for parser in crate::TOOL_CALL_PARSERS {
        let formats = Formats::default().with_tool_call_parser(parser);
        let text = formats.calls[0].write(&[call.clone(), call.clone()]);
        let read = parsed(parser, &text, 1, true);
        let calls = read.split("⟨f⟩").skip(1).map(|json| json.parse().ok());
        let expected = vec![Some(arguments.clone()); 2];
        assert_eq!(Vec::from_iter(calls), expected, "{parser}: {text}");
    }
}

#[test]
fn a_reply_that_loops_is_not_read_again_and_again() {
    // Read again from each call, these would take many minutes.
    let open = "<tool_call><function=f><parameter=s>";
    for call in [open, &format!("{open}a</parameter></function></tool_call>")] {
        let reasoning = call.repeat(4000) + "hm";
        let read = parsed("qwen3_xml", &format!("<think>{reasoning}"), 64, true);
        assert!(read == format!("«{reasoning}»"));
    }

    let mut parser = ReplyParser::new(Arc::default(), None, None, true);
    parser.push("a", false);
    for _ in 0..1000 {
        parser.push("\n\u{2003}", false);
    }
    assert!(parser.buffer.len() <= MAX_PIECE_BYTES);
}
