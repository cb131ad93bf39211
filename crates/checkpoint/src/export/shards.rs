//! Writes tensors as safetensors files, holding one at a time in memory.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fs::Permissions;
use std::path::Path;

use ops::{Error, Float, Result};
use safetensors::{Dtype as Stored, View};
use serde_json::{Map, json};

use super::unwritable;
use crate::tensor::{Dtype, Tensor};

const SHARD_BYTES: usize = 4_000_000_000;

/// A tensor to write. Its bytes are those of its pieces, one after another.
pub struct OutputTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pieces: Vec<Tensor>,
}

impl From<Tensor> for OutputTensor {
    fn from(tensor: Tensor) -> Self {
        Self {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            pieces: vec![tensor],
        }
    }
}

impl OutputTensor {
    /// `torch.stack`, of at least one piece.
    pub fn stack(name: String, pieces: Vec<Tensor>) -> Self {
        let shape = [&[pieces.len()][..], &pieces[0].shape].concat();
        Self {
            name,
            shape,
            pieces,
        }
    }

    fn num_bytes(&self) -> usize {
        self.pieces
            .iter()
            .map(|piece| piece.len() * piece.dtype.bytes())
            .sum()
    }

    fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for piece in &self.pieces {
            // A clone frees what it has gathered of a strided tensor.
            let piece_bytes = piece.clone().read(0..piece.len())?;
            if bytes.is_empty() {
                bytes = piece_bytes;
            } else {
                bytes.extend(piece_bytes);
            }
        }
        Ok(bytes)
    }
}

struct LazyView<'a> {
    tensor: &'a OutputTensor,
    /// A `View` cannot return an error, so the first one is kept here.
    failure: &'a OnceCell<Error>,
}

impl View for LazyView<'_> {
    fn dtype(&self) -> Stored {
        match self.tensor.pieces[0].dtype {
            Dtype::Float(Float::F32) => Stored::F32,
            Dtype::Float(Float::F16) => Stored::F16,
            Dtype::Float(Float::Bf16) => Stored::BF16,
            Dtype::Float(Float::E8m0) => safetensors::Dtype::F8_E8M0,
            Dtype::Float(Float::E4m3) => Stored::F8_E4M3,
            Dtype::I8 => Stored::I8,
            Dtype::U8 | Dtype::Other(_) => Stored::U8,
            Dtype::I16 => Stored::I16,
            Dtype::I32 => Stored::I32,
            Dtype::I64 => Stored::I64,
        }
    }

    fn shape(&self) -> &[usize] {
        &self.tensor.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        match self.tensor.read() {
            Ok(bytes) => bytes.into(),
            Err(error) => {
                self.failure.get_or_init(|| error);
                Cow::default()
            }
        }
    }

    fn data_len(&self) -> usize {
        self.tensor.num_bytes()
    }
}

pub fn write(folder: &Path, tensors: &[OutputTensor], permissions: &Permissions) -> Result<()> {
    let shards = split(tensors);
    if let [shard] = shards[..] {
        return write_shard(&folder.join("model.safetensors"), shard, permissions);
    }
    let mut weight_map = Map::new();
    for (shard, number) in shards.iter().zip(1..) {
        let name = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        write_shard(&folder.join(&name), shard, permissions)?;
        for tensor in *shard {
            weight_map.insert(tensor.name.clone(), name.as_str().into());
        }
    }
    let total_size: usize = tensors.iter().map(OutputTensor::num_bytes).sum();
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    super::write(
        &folder.join("model.safetensors.index.json"),
        format!("{index:#}\n").as_bytes(),
    )
}

fn split(tensors: &[OutputTensor]) -> Vec<&[OutputTensor]> {
    let mut shard_bytes = tensors.first().map_or(0, OutputTensor::num_bytes);
    let shards = tensors.chunk_by(|_, next| {
        let fits = shard_bytes + next.num_bytes() <= SHARD_BYTES;
        if !fits {
            shard_bytes = 0;
        }
        shard_bytes += next.num_bytes();
        fits
    });
    shards.collect()
}

fn write_shard(path: &Path, tensors: &[OutputTensor], permissions: &Permissions) -> Result<()> {
    let failure = OnceCell::new();
    let views = tensors.iter().map(|tensor| {
        (
            &tensor.name,
            LazyView {
                tensor,
                failure: &failure,
            },
        )
    });
    let metadata = [("format".into(), "pt".into())].into();
    safetensors::serialize_to_file(views, Some(metadata), path)
        .map_err(|cause| unwritable(path, cause))?;
    if let Some(error) = failure.into_inner() {
        return Err(error);
    }
    // The library leaves the file readable by its owner alone.
    std::fs::set_permissions(path, permissions.clone()).ok();
    Ok(())
}
