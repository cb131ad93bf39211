//! Structured outputs (guided decoding): the fields that constrain a response to a format.

use serde::Deserialize;
use serde_json::{Value, json};
use text::{Constraint, JsonStyle};
use utoipa::ToSchema;

use super::context::RequestContext;
use crate::error::{ApiError, Result, quote, reject};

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
    #[schema(ignore)]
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
    #[schema(ignore)]
    structural_tag: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct ResponseFormat {
    r#type: ResponseFormatType,
    /// For `json_object`.
    schema: Option<Value>,
    json_schema: Option<JsonSchemaResponseFormat>,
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
    fn into_output_format(self, context: &mut RequestContext) -> OutputFormat {
        if self.schema.is_some() && self.r#type != ResponseFormatType::JsonObject {
            context.ignored.push("response_format.schema");
        }
        if self.json_schema.is_some() && self.r#type != ResponseFormatType::JsonSchema {
            context.ignored.push("response_format.json_schema");
        }
        let mut schema_field = "response_format.schema";
        let schema = match self.r#type {
            ResponseFormatType::Text => None,
            ResponseFormatType::JsonObject => Some(self.schema.unwrap_or_else(any_object_schema)),
            ResponseFormatType::JsonSchema => {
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
        let is_json = |format: &ResponseFormat| format.r#type != ResponseFormatType::Text;
        let has_schema = |format: &OutputFormat| format.schema.is_some();
        self.response_format.as_ref().is_some_and(is_json)
            || self.output_format.as_ref().is_some_and(has_schema)
            || self.structured_outputs.is_some()
            || self.guided_json.is_some()
            || self.guided_regex.is_some()
            || self.guided_choice.is_some()
            || self.guided_grammar.is_some()
    }

    pub fn into_constraint(self, context: &mut RequestContext) -> Result<Option<NamedConstraint>> {
        let structured = self.structured_outputs.unwrap_or_default();
        let advice = "use a grammar";
        reject(
            "structured_outputs.structural_tag",
            &structured.structural_tag,
            advice,
        )?;
        reject("structural_tag", &self.structural_tag, advice)?;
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
