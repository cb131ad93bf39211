//! A model's quantization according to its tensors, its config and the flags, and any mismatch
//! between them.

use checkpoint::{Declared, Quantization};
use ops::{Bytes, Error, Form, Result, Role, Source, bail, error};

use crate::{InventoryEntry, Model};

impl Model {
    /// The format of the first quantized weight, if there is one.
    pub fn stored_quantization(&self) -> Option<&'static str> {
        self.inventory.quantized_format
    }

    /// Whether the model is W8A8: made for 8-bit activations, as `--quantization fp8` is in vLLM.
    pub fn is_w8a8(&self) -> bool {
        let first = self
            .inventory
            .matrices()
            .find(|(entry, _)| !matches!(entry.stored.spec.form, Form::Dense(_)));
        match (first, &self.checkpoint) {
            (None, _) => self.on_load == Some(Quantization::Fp8),
            (Some((entry, _)), None) => entry.stored.spec.form == Form::Fp8,
            (Some((entry, role)), Some(checkpoint)) => {
                let declared = checkpoint::AsDeclared(checkpoint).matrix(
                    &entry.name,
                    entry.stored.spec.outputs,
                    entry.stored.spec.inputs,
                    role,
                );
                declared.is_ok_and(|stored| {
                    stored
                        .rounding
                        .is_some_and(|rounding| rounding.outliers.is_none())
                })
            }
        }
    }

    /// What `--quantization` would do to the weights as they load.
    pub fn online_quantization(&self, flag: Option<&str>) -> Result<Option<Quantization>> {
        let Some(method) = flag.map(Declared::canonical) else {
            return Ok(None);
        };
        let is_declared = self.declared().method() == Some(method);
        match (self.stored_quantization(), Quantization::named(method)) {
            (Some(format), _) if is_declared || format.starts_with(method) => Ok(None),
            (Some(format), _) => bail!(
                "flag-contradicts",
                "--quantization {method} contradicts the checkpoint, which is {format}; leave the \
                 flag out"
            ),
            (None, None) if !is_declared => bail!(
                "flag-contradicts",
                "--quantization {method} contradicts the checkpoint, which is not quantized; \
                 leave the flag out, or quantize on load with one of {}",
                Vec::from_iter(Quantization::names()).join(", ")
            ),
            (None, on_load) => Ok(on_load),
        }
    }

    /// A warning if the tensors are not quantized as the config declares.
    pub fn quantization_mismatch(&self) -> Option<Error> {
        let declared = self.declared();
        let (method, format) = match (declared.method(), self.stored_quantization()) {
            (None, None) => return None,
            (Some(method), Some(format)) => (method, format),
            (None, Some(format)) => {
                return Some(error!(
                    "undeclared-quantization",
                    "config.json declares no quantization, but the tensors are {format}, and run \
                     as that"
                ));
            }
            (Some(method), None) => {
                let float = self.inventory.entries[0].stored.format;
                let bytes = self
                    .inventory
                    .entries
                    .iter()
                    .map(|entry| entry.stored.spec.bytes())
                    .sum();
                return Some(error!(
                    "declared-but-plain",
                    "config.json declares {} quantization, but it was never applied: the tensors \
                     are plain {float} ({}), and run as an unquantized model. Quantize it again, \
                     or pass --quantization int8",
                    declared
                        .recipe()
                        .map_or(method.into(), |recipe| format!("{method} {recipe}")),
                    Bytes(bytes)
                ));
            }
        };
        self.inventory
            .matrices()
            .take(32)
            .find_map(|(entry, role)| {
                let difference = spec_difference(declared, method, format, entry, role)?;
                Some(error!(
                    "quantization-mismatch",
                    "config.json declares {difference}, and runs as that"
                ))
            })
    }
}

/// How a weight's bits or group size differ from those that the config declares.
fn spec_difference(
    declared: &Declared,
    method: &str,
    format: &str,
    entry: &InventoryEntry,
    role: Role,
) -> Option<String> {
    let name = &entry.name;
    let stored = entry.stored.spec;
    let (_, expected) = declared
        .spec(name, stored.outputs, stored.inputs, role)
        .ok()??;
    if let Form::Dense(_) = stored.form {
        return None;
    }
    let bits = stored.form.bits();
    let expected_bits = expected.form.bits();
    if expected_bits != bits {
        return Some(format!(
            "{expected_bits}-bit {method}, but {name} is {bits}-bit {format}"
        ));
    }
    // Other methods' configs do not state their group size.
    let declares_groups = matches!(
        method,
        "awq" | "gptq" | "fp8" | "compressed-tensors" | "modelopt" | "auto-round" | "mlx"
    );
    if declares_groups && expected.groups() != stored.groups() {
        return Some(format!(
            "{} scales a row, but {name} has {}",
            expected.groups(),
            stored.groups()
        ));
    }
    None
}
