//! A checked copy of an adapter, in a temporary file that has no name.
//!
//! It takes none of the plan's memory, and stays the same whatever happens to the adapter's folder.
//! Each layer is stored as the message that the ranks are sent.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use checkpoint::{Adapter, LowRank};
use models::LoraModule;
use ops::{Error, Float, Result, Stored, bail, error};
use serde::{Deserialize, Serialize};

use crate::messages::{decode_borrowed, encode};

pub struct AdapterFile {
    file: File,
    /// Each layer's offset and length.
    layers: Vec<(u64, usize)>,
}

/// One layer's `lora_A` and scaled `lora_B` as f32, by module.
#[derive(Serialize, Deserialize)]
pub(super) struct LayerWeights<'a>(#[serde(borrow)] BTreeMap<&'a str, [&'a [u8]; 2]>);

impl AdapterFile {
    /// Reads and checks all of the adapter's values. `modules` are the whole model's.
    pub fn write(adapter: &Adapter, family: &str, modules: &BTreeSet<LoraModule>) -> Result<Self> {
        let mut by_layer = BTreeMap::<_, Vec<_>>::new();
        for module in modules {
            if let Some(matrices) = module.find_in(adapter, family)? {
                let layer = module
                    .name
                    .split('.')
                    .find_map(|part| part.parse::<usize>().ok());
                by_layer
                    .entry(layer)
                    .or_default()
                    .push((module.name.as_str(), matrices));
            }
        }
        adapter.expect_all_used()?;

        let mut file = tempfile::tempfile().map_err(unwritable)?;
        let mut layers = Vec::new();
        let mut offset = 0;
        for matrices in by_layer.into_values() {
            let bytes = encode_layer(matrices)?;
            file.write_all(&bytes).map_err(unwritable)?;
            layers.push((offset, bytes.len()));
            offset += bytes.len() as u64;
        }
        Ok(Self { file, layers })
    }

    /// The layers that it adapts, of which there is at least one.
    pub fn num_layers(&self) -> usize {
        self.layers.len()
    }

    pub(crate) fn read_layer(&self, index: usize) -> Result<Vec<u8>> {
        let (offset, len) = self.layers[index];
        let mut bytes = vec![0; len];
        self.file
            .read_exact_at(&mut bytes, offset)
            .map_err(|cause| {
                error!(
                    "unreadable-file",
                    "cannot read the copy of an adapter: {cause}"
                )
            })?;
        Ok(bytes)
    }
}

fn encode_layer(matrices: Vec<(&str, LowRank)>) -> Result<Vec<u8>> {
    let mut modules = Vec::new();
    for (name, LowRank { down, up }) in matrices {
        let up = up.values()?;
        if !up.iter().all(|value| value.is_finite()) {
            bail!(
                "not-finite",
                "the adapter's scaling makes {name} infinite; check its lora_alpha"
            );
        }
        modules.push((
            name,
            [down.values()?, up].map(|values| Float::F32.encode_all(&values)),
        ));
    }
    let borrowed = modules
        .iter()
        .map(|(name, [down, up])| (*name, [&down[..], &up[..]]));
    Ok(encode(&LayerWeights(borrowed.collect())))
}

fn unwritable(cause: std::io::Error) -> Error {
    error!(
        "unwritable-cache",
        "cannot copy the adapter into {}: {cause}; set TMPDIR to a folder with room for it",
        std::env::temp_dir().display()
    )
}

impl<'a> LayerWeights<'a> {
    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        decode_borrowed(bytes)
    }

    pub fn find(&self, module: &LoraModule) -> Option<LowRank> {
        let [down, up] = self
            .0
            .get(module.name.as_str())?
            .map(|bytes| Float::F32.decode_all(bytes));
        let rank = down.len() / module.inputs;
        Some(LowRank {
            down: matrix(down, module.inputs),
            up: matrix(up, rank),
        })
    }
}

fn matrix(values: Vec<f32>, width: usize) -> Stored {
    Stored::dense([values.len() / width, width], Float::F32, move |rows| {
        Ok(values[rows.start * width..rows.end * width].into())
    })
}
