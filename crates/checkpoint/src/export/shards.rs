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

struct Unread<'a> {
    tensor: &'a Tensor,
    /// The library takes no error from a tensor, so the first waits here.
    failure: &'a OnceCell<Error>,
}

fn bytes(tensor: &Tensor) -> usize {
    tensor.len() * tensor.dtype.bytes()
}

impl View for Unread<'_> {
    fn dtype(&self) -> Stored {
        match self.tensor.dtype {
            Dtype::Float(Float::F32) => Stored::F32,
            Dtype::Float(Float::F16) => Stored::F16,
            Dtype::Float(Float::Bf16) => Stored::BF16,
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
        // A clone frees what it has gathered of a strided tensor.
        let read = self.tensor.clone().read(0..self.tensor.len());
        read.map_err(|error| self.failure.set(error))
            .unwrap_or_default()
            .into()
    }

    fn data_len(&self) -> usize {
        bytes(self.tensor)
    }
}

pub fn write(folder: &Path, tensors: &[Tensor], permissions: &Permissions) -> Result<()> {
    let mut filled = tensors.first().map_or(0, bytes);
    let shards = tensors.chunk_by(|_, next| {
        let fits = filled + bytes(next) <= SHARD_BYTES;
        filled = bytes(next) + if fits { filled } else { 0 };
        fits
    });
    let shards = Vec::from_iter(shards);
    let mut homes = Map::new();
    for (shard, number) in shards.iter().zip(1..) {
        let name = match shards.len() {
            1 => "model.safetensors".into(),
            count => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        let path = folder.join(&name);
        let failure = OnceCell::new();
        let views = shard.iter().map(|tensor| {
            (
                &tensor.name,
                Unread {
                    tensor,
                    failure: &failure,
                },
            )
        });
        safetensors::serialize_to_file(views, Some([("format".into(), "pt".into())].into()), &path)
            .map_err(|cause| unwritable(&path, cause))?;
        failure.into_inner().map_or(Ok(()), Err)?;
        // The library leaves the file readable by its owner alone.
        std::fs::set_permissions(&path, permissions.clone()).ok();
        homes.extend(
            shard
                .iter()
                .map(|tensor| (tensor.name.clone(), name.as_str().into())),
        );
    }
    if shards.len() == 1 {
        return Ok(());
    }
    let index = json!({"metadata": {"total_size": tensors.iter().map(bytes).sum::<usize>()}, "weight_map": homes});
    super::write(
        &folder.join("model.safetensors.index.json"),
        format!("{index:#}\n").as_bytes(),
    )
}
