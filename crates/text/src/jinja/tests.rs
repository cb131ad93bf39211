use serde_json::{Map, Value as Json};

use super::*;

fn render(source: &str) -> Result<String, Error> {
    environment(10_000)?.render_str(&prepare(source)?, ())
}

/// `tests/reference/test_jinja.py` checks the same answers against Jinja.
#[test]
fn expressions_give_what_they_give_in_jinja() {
    let answers: Map<String, Json> =
        serde_json::from_str(include_str!("expressions.json")).unwrap();
    for (expression, answer) in answers {
        let rendered =
            render(&format!("{{{{ {expression} }}}}")).map_err(|error| error.to_string());
        assert_eq!(
            rendered.as_deref(),
            Ok(answer.as_str().unwrap()),
            "{expression}"
        );
    }
}

#[test]
fn templates_get_what_transformers_gives_them() {
    let marked = "a\r\n  {% generation %}\r\n{{ ' b '.strip().upper() }} {%- endgeneration %}\r\n";
    assert_eq!(render(marked).unwrap(), "a\nB");
    assert_eq!(render("{{ strftime_now('%d %b %Y') }}").unwrap().len(), 11);
    assert_eq!(
        render("{{ raise_exception('no') }}").unwrap_err().detail(),
        Some("no")
    );
}

#[test]
fn operators_are_rewritten_wherever_they_stand() {
    let source = "a % b ~ {% macro m(x='%d'%1) %}{{x~(7)%4~'%'}}{% endmacro %}\
        {% for i in range(4) if i%2 %}{{ m() if ('%s' '~%s')%(i,i)=='1~1' else [i~1e-5][0] }}{% endfor %}";
    assert_eq!(render(source).unwrap(), "a % b ~ 13%31e-05");
}

#[test]
fn a_result_that_fuel_cannot_pay_for_is_not_built() {
    for expression in [
        "'a'.center(10 ** 15)",
        "'1'.zfill(10 ** 15)",
        "'\t'.expandtabs(10 ** 15)",
        "'%1000000000000000d' % 1",
        "'{:1000000000000000}'.format(1)",
        "'a\nb' | indent(10 ** 15)",
        "[1] | tojson(indent=10 ** 15)",
    ] {
        let error = render(&format!("{{{{ {expression} }}}}")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfFuel, "{expression}");
    }
    for filter in ["string", "tojson"] {
        let cycle = format!("{{% set n = namespace() %}}{{% set n.a = n %}}{{{{ n | {filter} }}}}");
        assert!(render(&cycle).is_err());
    }
}
