use super::*;
use crate::renderer::Renderer;
use crate::{Formats, jinja};

const EACH: &str = "[{{ m.role }}]{{ m.content }}";

fn looped(body: &str) -> String {
    format!("{{% for m in messages %}}{body}{{% endfor %}}")
}

fn render_messages(source: &str, messages: Vec<Value>, is_agent: bool) -> String {
    let renderer = Renderer::new(source).unwrap();
    let chat = Chat {
        is_agent,
        ..Chat::default()
    };
    let formats = Formats::default().with_tool_call_parser("pythonic");
    let support = MessageSupport::probe(source, &renderer, &Map::new());
    let messages = support.adapt(messages, &chat, formats.calls.first());
    renderer
        .probe(&Map::from_iter([("messages".into(), messages.into())]))
        .unwrap()
}

/// Each letter is a role's first, and each message's text is its index.
fn render(source: &str, roles: &str, is_agent: bool) -> String {
    let messages = roles.chars().enumerate().map(|(index, letter)| {
        let roles = ["system", "developer", "user", "assistant", "tool"];
        let role = roles.into_iter().find(|role| role.starts_with(letter));
        json!({"role": role, "content": index.to_string()})
    });
    render_messages(source, messages.collect(), is_agent).replace("\n\n", "+")
}

#[test]
fn later_instructions_join_a_turn_if_the_template_refuses_or_drops_them() {
    let is_later = "m.role == 'system' and not loop.first";
    for action in ["{{ raise_exception('no') }}", ""] {
        let source = looped(&format!(
            "{{% if {is_later} %}}{action}{{% else %}}{EACH}{{% endif %}}"
        ));
        for is_agent in [false, true] {
            let render = |roles| render(&source, roles, is_agent);
            assert_eq!(render("ssu"), "[system]0+1[user]2");
            assert_eq!(render("sus"), "[system]0[user]1+2");
            assert_eq!(
                render("susassu"),
                "[system]0[user]1+2[assistant]3[user]4+5+6"
            );
            assert_eq!(render("uats"), "[user]0[assistant]1[tool]2+3");
        }
    }
}

#[test]
fn only_an_agents_later_instructions_never_change_the_prefix() {
    let source = looped(EACH);
    assert_eq!(render(&source, "sudu", false), "[system]0+2[user]1[user]3");
    assert_eq!(
        render(&source, "sudu", true),
        "[system]0[user]1[system]2[user]3"
    );
    let hoisting = "{% for m in messages if m.role == 'system' %}<{{ m.content }}>{% endfor %}\
        {% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}";
    assert_eq!(render(hoisting, "sus", false), "<0><2>1");
    assert_eq!(render(hoisting, "sus", true), "<0>1+2");
}

#[test]
fn a_template_without_a_system_role_gets_instructions_from_the_user() {
    let source = |action| {
        looped(&format!(
            "{{% if m.role == 'system' %}}{action}{{% else %}}{EACH}{{% endif %}}"
        ))
    };
    assert_eq!(
        render(&source("{{ raise_exception('no') }}"), "sdu", false),
        "[user]0+1+2"
    );
    assert_eq!(render(&source(""), "sdu", true), "[user]0+1+2");
}

#[test]
fn an_agents_developer_message_reaches_a_template_that_reads_only_a_first_one() {
    let source = looped(&format!(
        "{{% if loop.first or m.role not in ['system', 'developer'] %}}{EACH}{{% endif %}}"
    ));
    assert_eq!(render(&source, "du", true), "[developer]0[user]1");
    assert_eq!(render(&source, "sdud", true), "[system]0+1[user]2+3");
}

#[test]
fn the_content_format_is_detected_from_loops() {
    let detect = |source: &str| ContentFormat::detect(&jinja::prepare(source).unwrap());
    let each = |list: &str| format!("{{% for p in {list} %}}{{% endfor %}}");
    let show = format!("{{% macro show(a, b) %}}{}{{% endmacro %}}", each("b"));
    for source in [
        looped(&each("m['content'] | reverse")),
        looped(&each("content")),
        show.clone() + &looped("{{ show(1, m.content) }}"),
        show.clone() + &looped("{{ show(b=m.content) }}"),
        format!(
            "{{% set n = namespace(a=messages[1:]) %}}{{% for m in n.a %}}{}{{% endfor %}}",
            each("m.content")
        ),
    ] {
        assert_eq!(detect(&source), ContentFormat::OpenAi, "{source}");
    }
    for source in [
        looped(&each("m.tool_calls")),
        show + &looped("{{ show(m.content) }}"),
    ] {
        assert_eq!(detect(&source), ContentFormat::String, "{source}");
    }
}

#[test]
fn a_role_gets_the_content_that_the_template_can_render() {
    let parts = json!([text_part("a"), text_part("b")]);
    let messages =
        ["system", "user", "assistant"].map(|role| json!({"role": role, "content": parts}));
    let source = looped(
        "{% if m.role == 'user' %}{% for p in m.content %}({{ p.text }}){% endfor %}\
         {% elif m.role == 'system' %}{{ m.content }}{% else %}{{ m.content[0].text }}{% endif %}",
    );
    assert_eq!(
        render_messages(&source, messages.into(), false),
        "a\nb(a)(b)a\nb"
    );
}

#[test]
fn reasoning_is_given_under_the_key_that_the_template_reads() {
    for (given, read) in [
        ("reasoning_content", "reasoning"),
        ("reasoning", "reasoning_content"),
        ("reasoning", "thinking"),
    ] {
        let source = looped(&format!("{{{{ m.{read} }}}}{{{{ m.content }}}}"));
        let message = json!({"role": "assistant", "content": "b", given: "a"});
        assert_eq!(render_messages(&source, vec![message], true), "ab");
    }
}

#[test]
fn turns_are_joined_only_for_a_template_whose_roles_must_alternate() {
    let strict = "{% for m in messages if m.role != 'tool' and not m.tool_calls %}\
        {{ raise_exception('no') if (m.role == 'user') != loop.index is odd }}{% endfor %}";
    let source = format!("{strict}{}", looped(EACH));
    for is_agent in [false, true] {
        assert_eq!(
            render(&source, "uuaau", is_agent),
            "[user]0+1[assistant]2+3[user]4"
        );
        let prompt = render_messages(&source, tool_loop(), is_agent);
        assert!(prompt.ends_with("[tool]B[tool]A\n\nStop"), "{prompt}");
    }
    assert_eq!(render(&looped(EACH), "uu", true), "[user]0[user]1");
}

/// Two calls, their results in the other order, and an interruption.
fn tool_loop() -> Vec<Value> {
    let call = |id| json!({"id": id, "function": {"name": "f", "arguments": {"x": id}}});
    vec![
        json!({"role": "user", "content": "Go"}),
        json!({"role": "assistant", "content": "So", "tool_calls": [call("a"), call("b")]}),
        json!({"role": "tool", "content": "B", "tool_call_id": "b"}),
        json!({"role": "tool", "content": "A", "tool_call_id": "a"}),
        json!({"role": "user", "content": "Stop"}),
    ]
}

#[test]
fn parallel_calls_are_split_for_a_template_that_takes_one() {
    let render = |calls: &str, is_agent| {
        let each =
            format!("{{% for c in {calls} %}}({{{{ c.function.arguments.x }}}}){{% endfor %}}");
        let source = looped(&format!(
            "{{{{ m.content }}}}{{% set calls = m.tool_calls or [] %}}{each}"
        ));
        render_messages(&source, tool_loop(), is_agent)
    };
    let split = "GoSo(b)B(a)AStop";
    let refusing = "(raise_exception('no') if calls[1:] else calls)";
    assert_eq!(render(refusing, false), split);
    assert_eq!(render("calls[:1]", true), split);
    assert_eq!(render("calls[:1]", false), "GoSo(a)BAStop");
    assert_eq!(render("calls", true), "GoSo(a)(b)BAStop");
}

#[test]
fn an_agents_calls_become_text_for_a_template_that_drops_them() {
    let never = looped("{{ m.content }}");
    let only_alone = looped("{{ m.content or m.tool_calls }}");
    for source in [never, only_alone] {
        let render = |is_agent| render_messages(&source, tool_loop(), is_agent);
        assert_eq!(render(true), "GoSo\n\n[f(x=\"a\"), f(x=\"b\")]BAStop");
        assert_eq!(render(false), "GoSoBAStop");
    }
}
