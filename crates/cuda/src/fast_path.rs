//! Optimized code paths that the startup self-test can disable.

use crate::Cuda;

/// Each has a simpler fallback.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastPath {
    SkinnyGemm,
    TiledGemm,
    CublasLt,
    FlashAttention,
    CudaGraphs,
}

impl Cuda {
    pub(crate) fn is_enabled(&self, path: FastPath) -> bool {
        !self.disabled.contains(&path)
    }
}
