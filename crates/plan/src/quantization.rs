//! How a model is quantized, by its tensors, its config and the flags, and where those disagree.

use checkpoint::{Declared, Quantization};
use ops::{Bytes, Error, Form, Result, Role, Source, bail, error};

use crate::model::Model;

impl Model {
    /// The format of the first quantized weight, if there is one.
    pub fn stored_quantization(&self) -> Option<&'static str> {
        self.inventory
            .matrices()
            .map(|(entry, _)| &entry.stored)
            .find(|stored| !matches!(stored.spec.form, Form::Dense(_)))
            .map(|stored| stored.format)
    }

    /// Whether it was made for 8-bit activations, as `--quantization fp8` is in vLLM too.
    pub fn declares_narrow_activations(&self) -> bool {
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
    pub fn conversion(&self, flag: Option<&str>) -> Result<Option<Quantization>> {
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
                 leave the flag out, or quantize on load with int8, int4, fp8 or bitsandbytes"
            ),
            (None, on_load) => Ok(on_load),
        }
    }

    /// Where the config and the tensors tell different stories about quantization.
    pub fn disagreement(&self) -> Option<Error> {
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
        let differs = |(entry, role): (&crate::InventoryEntry, Role)| {
            let stored = entry.stored.spec;
            let said = declared
                .spec(&entry.name, stored.outputs, stored.inputs, role)
                .ok()??
                .1;
            let name = &entry.name;
            let bits = stored.form.bits();
            // Other methods' configs do not state their groups.
            let has_groups = matches!(
                method,
                "awq" | "gptq" | "fp8" | "compressed-tensors" | "modelopt" | "auto-round"
            );
            let difference = match stored.form {
                Form::Dense(_) => return None,
                _ if said.form.bits() != bits => {
                    format!(
                        "{}-bit {method}, but {name} is {bits}-bit {format}",
                        said.form.bits()
                    )
                }
                _ if has_groups && said.groups() != stored.groups() => {
                    format!(
                        "{} scales a row, but {name} has {}",
                        said.groups(),
                        stored.groups()
                    )
                }
                _ => return None,
            };
            Some(error!(
                "quantization-mismatch",
                "config.json declares {difference}, and runs as that"
            ))
        };
        self.inventory.matrices().take(32).find_map(differs)
    }
}
