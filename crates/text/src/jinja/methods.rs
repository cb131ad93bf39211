//! The methods of Python's dicts and lists. As in transformers' sandbox, none may change its object.

use minijinja::value::{Value, ValueKind};
use minijinja::{Error, State};
use minijinja_contrib::pycompat;

use super::arguments::bind;
use super::{ensure_fuel, failure, strings};

pub fn call(state: &mut State, value: &Value, name: &str, args: &[Value]) -> Result<Value, Error> {
    if let Some(text) = value.as_str()
        && let Some(result) = strings::call(state, text, name, args)?
    {
        return Ok(result);
    }
    match (value.kind(), name) {
        (ValueKind::Map | ValueKind::Seq | ValueKind::Iterable, "copy") => Ok(value.clone()),
        (ValueKind::Seq | ValueKind::Iterable, "index" | "count") => {
            let [wanted] = bind(args, ["value"])?;
            let wanted = wanted.required()?;
            state.consume_fuel(value.len().unwrap_or(0) as u64)?;
            let mut matches = value.try_iter()?.map(|item| item == *wanted);
            if name == "count" {
                return Ok(matches.filter(|&is_equal| is_equal).count().into());
            }
            let index = matches.position(|is_equal| is_equal);
            Ok(index
                .ok_or_else(|| failure("a value is not in its list"))?
                .into())
        }
        // Only the global `dict` has it.
        (ValueKind::Plain, "fromkeys") => {
            let [keys, item] = bind(args, ["iterable", "value"])?;
            let keys = keys.required()?;
            let item = item.0.unwrap_or(Value::from(()));
            ensure_fuel(
                state,
                keys.len()
                    .unwrap_or(0)
                    .saturating_mul(2 * size_of::<Value>()),
            )?;
            Ok(Value::from_pairs(
                keys.try_iter()?.map(|key| (key, item.clone())),
            ))
        }
        _ => pycompat::unknown_method_callback(state, value, name, args),
    }
}
