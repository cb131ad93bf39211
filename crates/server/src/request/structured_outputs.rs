//! Structured outputs (guided decoding): the fields that constrain a response to a format.

use serde::Deserialize;
use serde_json::{Value, json};
use text::{Constraint, JsonStyle, TagFormat};
use utoipa::ToSchema;

use super::context::RequestContext;
use crate::error::{ApiError, Result, quote};

/// Of a schema that is given as a string.
const MAX_SCHEMA_BYTES: usize = 1 << 20;

/// A request may set one format.
#[derive(Default, Deserialize, ToSchema)]
pub struct GuidedDecodingParams {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputsParams>,
    /// A JSON schema, or the text of one.
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    guided_whitespace_pattern: Option<String>,
    /// A structural tag, or the text of one.
    structural_tag: Option<Value>,
    /// Another protocol's field for `response_format`, which it overrides.
    #[serde(skip)]
    pub output_format: Option<OutputFormat>,
}

#[derive(Default, Deserialize, ToSchema)]
struct StructuredOutputsParams {
    /// A JSON schema, or the text of one.
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// GBNF or Lark.
    grammar: Option<String>,
    whitespace_pattern: Option<String>,
    disable_any_whitespace: Option<bool>,
    /// Always in effect for an object that lists its properties.
    #[serde(rename = "disable_additional_properties")]
    _disable_additional_properties: Option<bool>,
    /// A structural tag, or the text of one.
    structural_tag: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct ResponseFormat {
    r#type: ChatResponseFormatType,
    /// For `json_object`.
    schema: Option<Value>,
    json_schema: Option<JsonSchemaResponseFormat>,
    /// For `structural_tag`.
    #[schema(value_type = Option<Object>)]
    format: Option<Value>,
    /// With `triggers`, the older form of `format`.
    #[schema(value_type = Option<Vec<Object>>)]
    structures: Option<Value>,
    #[schema(value_type = Option<Vec<String>>)]
    triggers: Option<Value>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ChatResponseFormatType {
    Text,
    JsonObject,
    JsonSchema,
    StructuralTag,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ResponseFormatType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize, ToSchema)]
struct JsonSchemaResponseFormat {
    schema: Option<Value>,
    #[serde(rename = "name")]
    _name: Option<String>,
    /// A schema is always enforced.
    #[serde(rename = "strict")]
    _strict: Option<bool>,
}

/// `response_format` in any protocol.
pub struct OutputFormat {
    pub field: &'static str,
    pub schema_field: &'static str,
    /// `None` for plain text.
    pub schema: Option<Value>,
}

/// A constraint, with the field that asked for it.
pub struct NamedConstraint {
    pub field: String,
    pub constraint: Constraint,
}

pub fn any_object_schema() -> Value {
    json!({"type": "object"})
}

impl ResponseFormat {
    fn take_structural_tag(&mut self, context: &mut RequestContext) -> Option<Value> {
        let fields = [
            ("format", self.format.take()),
            ("structures", self.structures.take()),
            ("triggers", self.triggers.take()),
        ];
        let given = fields
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)));
        if self.r#type == ChatResponseFormatType::StructuralTag {
            return Some(given.collect());
        }
        for (key, _) in given {
            context.ignored.push(format!("response_format.{key}"));
        }
        None
    }

    fn into_output_format(self, context: &mut RequestContext) -> OutputFormat {
        if self.schema.is_some() && self.r#type != ChatResponseFormatType::JsonObject {
            context.ignored.push("response_format.schema");
        }
        if self.json_schema.is_some() && self.r#type != ChatResponseFormatType::JsonSchema {
            context.ignored.push("response_format.json_schema");
        }
        let mut schema_field = "response_format.schema";
        let schema = match self.r#type {
            ChatResponseFormatType::Text | ChatResponseFormatType::StructuralTag => None,
            ChatResponseFormatType::JsonObject => {
                Some(self.schema.unwrap_or_else(any_object_schema))
            }
            ChatResponseFormatType::JsonSchema => {
                schema_field = "response_format.json_schema.schema";
                let schema = self.json_schema.and_then(|format| format.schema);
                Some(schema.unwrap_or_default())
            }
        };
        OutputFormat {
            field: "response_format",
            schema_field,
            schema,
        }
    }
}

impl GuidedDecodingParams {
    pub fn may_compile_grammar(&self) -> bool {
        let is_json = |format: &ResponseFormat| format.r#type != ChatResponseFormatType::Text;
        let has_schema = |format: &OutputFormat| format.schema.is_some();
        self.response_format.as_ref().is_some_and(is_json)
            || self.output_format.as_ref().is_some_and(has_schema)
            || self.structured_outputs.is_some()
            || self.guided_json.is_some()
            || self.guided_regex.is_some()
            || self.guided_choice.is_some()
            || self.guided_grammar.is_some()
            || self.structural_tag.is_some()
    }

    pub fn into_constraint(
        mut self,
        context: &mut RequestContext,
    ) -> Result<Option<NamedConstraint>> {
        let structured = self.structured_outputs.unwrap_or_default();
        let whitespace = if structured.disable_any_whitespace == Some(true) {
            Some(String::new())
        } else {
            structured
                .whitespace_pattern
                .or(self.guided_whitespace_pattern)
        };
        let style = JsonStyle {
            whitespace,
            is_lenient: false,
        };

        let mut constraints = Vec::new();
        let mut add = |field: &str, constraint: Option<Constraint>| {
            if let Some(constraint) = constraint {
                let field = field.into();
                constraints.push(NamedConstraint { field, constraint });
            }
        };
        let json_object = (structured.json_object == Some(true)).then(any_object_schema);
        for (field, schema) in [
            ("structured_outputs.json_object", json_object),
            ("structured_outputs.json", structured.json),
            ("guided_json", self.guided_json),
        ] {
            if let Some(schema) = schema {
                let schema = parse_schema(context, field, schema)?;
                add(field, Some(Constraint::Json(schema, style.clone())));
            }
        }
        add(
            "structured_outputs.regex",
            structured.regex.map(Constraint::Regex),
        );
        add("guided_regex", self.guided_regex.map(Constraint::Regex));
        add(
            "structured_outputs.choice",
            structured.choice.map(Constraint::Choice),
        );
        add("guided_choice", self.guided_choice.map(Constraint::Choice));
        add(
            "structured_outputs.grammar",
            structured.grammar.map(Constraint::Grammar),
        );
        add(
            "guided_grammar",
            self.guided_grammar.map(Constraint::Grammar),
        );
        let response_format = self.response_format.as_mut();
        for (field, tag) in [
            (
                "structured_outputs.structural_tag",
                structured.structural_tag,
            ),
            ("structural_tag", self.structural_tag),
            (
                "response_format",
                response_format.and_then(|format| format.take_structural_tag(context)),
            ),
        ] {
            if let Some(tag) = tag {
                let format = parse_structural_tag(context, field, tag)?;
                add(
                    field,
                    Some(Constraint::StructuralTag(format, style.clone())),
                );
            }
        }

        let format = self
            .output_format
            .or_else(|| Some(self.response_format?.into_output_format(context)));
        if let Some(format) = format
            && let Some(schema) = format.schema
        {
            let schema = parse_schema(context, format.schema_field, schema)?;
            let is_json =
                |named: &NamedConstraint| matches!(named.constraint, Constraint::Json(..));
            // Another field's schema already says all that `json_object` does.
            let is_redundant = schema == any_object_schema() && constraints.iter().any(is_json);
            if !is_redundant {
                constraints.push(NamedConstraint {
                    field: format.field.into(),
                    constraint: Constraint::Json(schema, style),
                });
            }
        }
        if let [first, second, ..] = &constraints[..] {
            let message = format!(
                "{} cannot be combined with {}; keep one",
                first.field, second.field
            );
            return Err(ApiError::bad_field(&second.field, message));
        }
        Ok(constraints.pop())
    }
}

/// Takes a schema, or the text of one.
fn parse_schema(context: &RequestContext, field: &str, value: Value) -> Result<Value> {
    let is_schema = |value: &Value| value.is_object() || *value == true;
    if is_schema(&value) {
        return Ok(value);
    }
    if let Value::String(text) = &value
        && text.len() <= MAX_SCHEMA_BYTES
        && let Some(schema) = context.parse_json(field, text)?.filter(is_schema)
    {
        return Ok(schema);
    }
    Err(ApiError::bad_value(field, "a JSON schema", quote(&value)))
}

/// Takes a structural tag in either form, or the text of one.
fn parse_structural_tag(context: &RequestContext, field: &str, value: Value) -> Result<TagFormat> {
    let parsed = match value.as_str() {
        Some(text) if text.len() <= MAX_SCHEMA_BYTES => context.parse_json(field, text)?,
        _ => None,
    };
    let tag = parsed.as_ref().unwrap_or(&value);
    let format = match (tag.get("format"), &tag["structures"]) {
        (Some(format), Value::Null) => format,
        (None, Value::Array(structures)) => {
            let tags = structures.iter().map(|structure| {
                let schema = structure.get("schema").filter(|schema| !schema.is_null());
                let content =
                    json!({"type": "json_schema", "json_schema": schema.unwrap_or(&true.into())});
                json!({"begin": structure["begin"], "content": content, "end": structure["end"]})
            });
            &json!({"type": "triggered_tags", "triggers": tag["triggers"], "tags": Value::from_iter(tags)})
        }
        _ => {
            let expected = "a structural tag with either format, or structures and triggers";
            return Err(ApiError::bad_value(field, expected, quote(tag)));
        }
    };
    TagFormat::deserialize(format).map_err(|cause| {
        let cause = cause.to_string();
        ApiError::bad_field(
            field,
            format!("{field} is not a supported structural tag: {cause:.400}"),
        )
    })
}
