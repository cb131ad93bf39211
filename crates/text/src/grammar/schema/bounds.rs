//! Keeps a number's bounds within what llguidance can compile.

use serde_json::Value;

use super::normalize::Refusal;

/// llguidance reads a bound's integer part into an i64, and this is the largest f64 that fits.
const LARGEST: f64 = 9_223_372_036_854_774_784.0;
/// It rounds a bound on the near side up to a power of ten, which must fit too.
const LARGEST_NEAR: f64 = 1e18;
/// Each side's inclusive and exclusive keyword, and the sign of the way out of the range.
const SIDES: [([&str; 2], f64); 2] = [
    (["minimum", "exclusiveMinimum"], -1.0),
    (["maximum", "exclusiveMaximum"], 1.0),
];

/// A bound that is refused is also removed.
pub fn fit(schema: &mut Value) -> Result<(), (&'static str, Refusal)> {
    let is_integer = schema["type"] == "integer";
    let Some(schema) = schema.as_object_mut() else {
        return Ok(());
    };
    let mut outcome = Ok(());
    for (keywords, sign) in SIDES {
        for keyword in keywords {
            let Some(bound) = schema.get(keyword).and_then(Value::as_f64) else {
                continue;
            };
            let outward = bound * sign;
            if outward == f64::MAX && !is_integer {
                // No number is written that an f64 cannot hold.
                schema.shift_remove(keyword);
            } else if outward > LARGEST && !(is_integer && sign > 0.0) {
                schema[keyword] = (LARGEST * sign).into();
            } else if outward <= -LARGEST_NEAR {
                schema.shift_remove(keyword);
                outcome = Err((keyword, "it needs numbers of 19 digits or more".into()));
            }
        }
    }
    // llguidance admits a whole exclusive bound if the range is narrower than 1.
    for (side, ([_, exclusive], sign)) in SIDES.into_iter().enumerate() {
        let number = |keyword: &str| schema.get(keyword).and_then(Value::as_f64);
        let opposite = SIDES[1 - side].0.into_iter().find_map(number);
        if let Some((bound, opposite)) = number(exclusive).zip(opposite)
            && bound.fract() == 0.0
            && (0.0..1.0).contains(&((bound - opposite) * sign))
        {
            let step = 10_f64.powf((bound - opposite).abs().log10().floor() - 9.0);
            schema[exclusive] = (bound - step * sign).into();
        }
    }
    outcome
}
