//! The fields that hold a reply to a format.

use engine::{Constraint, Invalid, JsonStyle};
use serde_json::{Value, json};

use crate::context::RequestContext;
use crate::fields::{Fields, shown};

const KINDS: [&str; 4] = ["json", "regex", "choice", "grammar"];

/// Whether checking a request, in any protocol, may compile a grammar.
pub fn may_compile(fields: &Fields) -> bool {
    let peek = |key: &str| fields.peek(key).unwrap_or(&Value::Null);
    let formats = [
        peek("response_format"),
        peek("output_format"),
        &peek("text")["format"],
        &peek("output_config")["format"],
    ];
    let choice = peek("tool_choice");
    let is_strict = |tool: &Value| tool["strict"] == true || tool["function"]["strict"] == true;
    let has_call_grammar = match choice
        .as_str()
        .or(choice["type"].as_str())
        .unwrap_or("auto")
    {
        "none" => false,
        "auto" => peek("tools")
            .as_array()
            .is_some_and(|tools| tools.iter().any(is_strict)),
        _ => true,
    };
    has_call_grammar
        || formats
            .iter()
            .any(|format| !format.is_null() && format["type"] != "text")
        || !peek("structured_outputs").is_null()
        || KINDS
            .iter()
            .any(|kind| !peek(&format!("guided_{kind}")).is_null())
}

/// The request's one constraint, with the name of its field.
pub fn read(
    context: &RequestContext,
    fields: &mut Fields,
) -> Result<Option<(String, Constraint)>, Invalid> {
    let mut own = fields.object("structured_outputs")?;
    let pattern = own
        .get("whitespace_pattern")?
        .or(fields.get("guided_whitespace_pattern")?);
    let style = JsonStyle {
        whitespace: own
            .or("disable_any_whitespace", false)?
            .then(String::new)
            .or(pattern),
        is_lenient: false,
    };
    // Objects that list their properties get no others in any case.
    own.get::<bool>("disable_additional_properties")?;
    own.refuse("structural_tag", &[], "use a grammar")?;
    let mut found = Vec::new();
    if own.or("json_object", false)? {
        found.push((
            own.name("json_object"),
            Constraint::Json(json!({"type": "object"}), style.clone()),
        ));
    }
    for kind in KINDS {
        found.extend(of_kind(context, &mut own, kind, kind, &style)?);
        found.extend(of_kind(
            context,
            fields,
            &format!("guided_{kind}"),
            kind,
            &style,
        )?);
    }
    found.extend(
        response_format(context, fields)?
            .map(|schema| ("response_format".into(), Constraint::Json(schema, style))),
    );
    fields.absorb(own);
    // A schema says all that `json_object` does.
    if found
        .iter()
        .filter(|(_, constraint)| matches!(constraint, Constraint::Json(..)))
        .count()
        == 2
    {
        found.retain(|(name, constraint)| {
            name != "response_format"
                || !matches!(constraint, Constraint::Json(schema, _) if *schema == json!({"type": "object"}))
        });
    }
    match &found[..] {
        [(one, _), (other, _), ..] => Err(Invalid::new(
            other,
            format!("{one} cannot be combined with {other}; keep one"),
        )),
        _ => Ok(found.pop()),
    }
}

fn of_kind(
    context: &RequestContext,
    fields: &mut Fields,
    key: &str,
    kind: &str,
    style: &JsonStyle,
) -> Result<Option<(String, Constraint)>, Invalid> {
    let name = fields.name(key);
    let constraint = match kind {
        "json" => fields
            .take(key)
            .map(|value| schema(context, &name, value))
            .transpose()?
            .map(|schema| Constraint::Json(schema, style.clone())),
        "regex" => fields.get(key)?.map(Constraint::Regex),
        "choice" => fields.get(key)?.map(Constraint::Choice),
        _ => fields.get(key)?.map(Constraint::Grammar),
    };
    Ok(constraint.map(|constraint| (name, constraint)))
}

/// A schema, or the text of one.
fn schema(context: &RequestContext, name: &str, value: Value) -> Result<Value, Invalid> {
    let parsed = match &value {
        Value::String(text) if text.len() <= 1 << 20 => {
            context.parse_json(name, text)?.unwrap_or_default()
        }
        other => other.clone(),
    };
    Some(parsed)
        .filter(|schema: &Value| schema.is_object() || *schema == true)
        .ok_or_else(|| Invalid::value(name, "a JSON schema", shown(&value)))
}

fn response_format(
    context: &RequestContext,
    fields: &mut Fields,
) -> Result<Option<Value>, Invalid> {
    if fields.peek("response_format").is_none() {
        return Ok(None);
    }
    let mut format = fields.object("response_format")?;
    let found = match format.require::<String>("type")?.as_str() {
        "text" => None,
        "json_object" => Some(
            format
                .take("schema")
                .map_or(Ok(json!({"type": "object"})), |own| {
                    schema(context, "response_format.schema", own)
                })?,
        ),
        "json_schema" => {
            let mut described = format.object("json_schema")?;
            // A schema is always enforced, and its name is for the client.
            described
                .get::<bool>("strict")
                .and(described.get::<String>("name"))?;
            let found = schema(
                context,
                &described.name("schema"),
                described.take("schema").unwrap_or_default(),
            )?;
            fields.absorb(described);
            Some(found)
        }
        other => {
            return Err(Invalid::value(
                "response_format.type",
                "text, json_object or json_schema",
                shown(&other.into()),
            ));
        }
    };
    fields.absorb(format);
    Ok(found)
}
