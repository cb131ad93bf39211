//! Finds and opens GPUs, and reports the versions of NVIDIA's libraries.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use ops::{Result, bail};

use crate::ffi::driver::{self, Attribute, Context, Module};
use crate::ffi::{blas, nccl, nvrtc};
use crate::kernels::Program;

pub struct Gpu {
    pub ordinal: usize,
    pub name: String,
    /// Its compute capability, such as 86 for sm_86.
    pub compute_capability: usize,
    pub multiprocessors: usize,
    pub(crate) context: Context,
    pub(crate) modules: Mutex<HashMap<Program, Module>>,
}

impl Gpu {
    /// The UUID, which is the same in every process. Each MIG slice has its own.
    pub fn identity(&self) -> Result<[u8; 16]> {
        self.context.uuid()
    }

    /// Fails if there is no driver that works.
    pub fn count() -> Result<usize> {
        driver::device_count()
    }

    /// Each GPU is opened once per process, since creating a context is slow.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(gpu) = open.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let context = Context::open(ordinal).map_err(|error| Self::blame(ordinal, error))?;
        let name = context.name()?;
        let generation =
            10 * context.attribute(Attribute::Major)? + context.attribute(Attribute::Minor)?;
        if generation < 80 {
            bail!(
                "old-card",
                "GPU {ordinal}, {name}, is sm_{generation}, and sm_80 or later is needed; choose \
                 another with CUDA_VISIBLE_DEVICES, or use --device cpu"
            );
        }
        let multiprocessors = context.attribute(Attribute::Multiprocessors)?;
        let gpu = Box::leak(Box::new(Self {
            ordinal,
            name,
            compute_capability: generation,
            multiprocessors,
            context,
            modules: Mutex::default(),
        }));
        open.push(gpu);
        Ok(gpu)
    }

    /// Names the GPU in an error, unless that already names one.
    pub fn blame(ordinal: usize, error: ops::Error) -> ops::Error {
        if error.message.starts_with("GPU ") {
            error
        } else {
            ops::Error::new(error.code, format!("GPU {ordinal}: {error}"))
        }
    }

    /// Free and total bytes, of the slice if this is a MIG slice.
    pub fn memory(&self) -> Result<[u64; 2]> {
        self.context.memory()
    }

    /// Peak memory bandwidth in bytes per second, from the memory clock and bus width.
    pub fn bandwidth(&self) -> Result<f64> {
        let kilohertz = self.context.attribute(Attribute::MemoryKilohertz)? as f64;
        let bus_bits = self.context.attribute(Attribute::MemoryBusBits)? as f64;
        // Two transfers per clock.
        Ok(2e3 * kilohertz * bus_bits / 8.0)
    }

    pub(crate) fn architecture(&self) -> String {
        format!(
            "sm_{}{}",
            self.compute_capability,
            if self.compute_capability == 90 {
                "a"
            } else {
                ""
            }
        )
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, sm_{}", self.name, self.compute_capability)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Library {
    Driver,
    Nvrtc,
    /// Optional. Without it, large GEMMs are slower.
    CublasLt,
    /// Needed only for tensor parallelism.
    Nccl,
}

impl Library {
    pub const ALL: [(Self, &str); 4] = [
        (Self::Driver, "driver"),
        (Self::Nvrtc, "NVRTC"),
        (Self::CublasLt, "cuBLASLt"),
        (Self::Nccl, "NCCL"),
    ];

    /// Fails with the reason if the library cannot be used.
    pub fn version(self) -> Result<String> {
        match self {
            Self::Driver => driver::version()
                .map(|version| format!("CUDA {}.{}", version / 1000, version % 1000 / 10)),
            Self::Nvrtc => nvrtc::version(),
            Self::CublasLt => blas::version(),
            Self::Nccl => nccl::version(),
        }
    }
}
