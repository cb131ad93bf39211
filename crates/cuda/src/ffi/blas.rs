//! cuBLASLt. Its matrices are column-major, so our rows are its columns: it computes `weights`ᵀ ×
//! `inputs`, which is also the only arrangement that its FP8 and int8 kernels take.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::LazyLock;

use ops::{Result, bail};

use super::driver::{Context, Stream};
use super::{Handle, find, functions, toolkits};
use crate::params::{Address, TYPE_BF16, TYPE_F16, TYPE_F32, TYPE_FP8, TYPE_I8};

pub const WORKSPACE_BYTES: usize = 32 << 20;
/// Of every matrix's address.
pub const ALIGNMENT: u32 = 16;
const MAX_PLANS: usize = 4096;
const COMPUTE_32F: i32 = 68;
const COMPUTE_32I: i32 = 72;
const DESCRIPTOR_TRANSPOSE_A: i32 = 3;
const TRANSPOSED: i32 = 1;
const PREFERENCE_WORKSPACE: i32 = 1;
const PREFERENCE_ALIGNMENTS: [i32; 4] = [5, 6, 7, 8];

#[derive(Default)]
#[repr(C)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace: usize,
    state: i32,
    waves: f32,
    reserved: [i32; 4],
}

functions!(Library {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtCreate(*mut Handle);
    fn cublasLtDestroy(Handle);
    fn cublasLtMatmulDescCreate(*mut Handle, i32, i32);
    fn cublasLtMatmulDescSetAttribute(Handle, i32, *const c_void, usize);
    fn cublasLtMatmulDescDestroy(Handle);
    fn cublasLtMatrixLayoutCreate(*mut Handle, i32, u64, u64, i64);
    fn cublasLtMatrixLayoutDestroy(Handle);
    fn cublasLtMatmulPreferenceCreate(*mut Handle);
    fn cublasLtMatmulPreferenceSetAttribute(Handle, i32, *const c_void, usize);
    fn cublasLtMatmulPreferenceDestroy(Handle);
    fn cublasLtMatmulAlgoGetHeuristic(
        Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut Heuristic, *mut i32
    );
    fn cublasLtMatmul(
        Handle, Handle, *const u32, Address, Handle, Address, Handle, *const u32, Address, Handle,
        Address, Handle, *const [u64; 8], Address, usize, Handle
    );
});

static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| {
    Library::bind(
        find(
            "cublasLt",
            toolkits(),
            ["nvidia-cublas", "nvidia-cublas-cu12"],
        )?,
        "cuBLASLt",
    )
});

fn library() -> Result<&'static Library> {
    LIBRARY.as_ref().map_err(Clone::clone)
}

pub fn version() -> Result<String> {
    // SAFETY: it takes nothing.
    let version = unsafe { (library()?.cublasLtGetVersion)() };
    Ok(format!("{}.{}", version / 10000, version / 100 % 100))
}

/// The weights and the inputs both have contiguous rows of `inputs` values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shape {
    pub outputs: usize,
    pub inputs: usize,
    pub rows: usize,
    pub result_stride: usize,
    pub input_type: u32,
    pub result_type: u32,
}

#[derive(Clone, Copy, Hash)]
pub struct Gemm {
    pub shape: Shape,
    pub weights: Address,
    pub inputs: Address,
    pub result: Address,
    pub accumulates: bool,
}

struct Plan {
    library: &'static Library,
    descriptor: Handle,
    layouts: [Handle; 3],
    algorithm: [u64; 8],
}

pub struct Blas {
    library: &'static Library,
    context: Context,
    handle: Handle,
    workspace: Address,
    plans: HashMap<Shape, Option<Plan>>,
}

fn data_type(dtype: u32) -> i32 {
    match dtype {
        TYPE_F32 => 0,
        TYPE_F16 => 2,
        TYPE_I8 => 3,
        TYPE_BF16 => 14,
        TYPE_FP8 => 28,
        _ => 10,
    }
}

impl Blas {
    pub fn new(context: Context, workspace: Address) -> Result<Self> {
        let library = library()?;
        let mut handle = 0;
        context.make_current()?;
        // SAFETY: it writes one handle.
        match unsafe { (library.cublasLtCreate)(&mut handle) } {
            0 => Ok(Self {
                library,
                context,
                handle,
                workspace,
                plans: HashMap::new(),
            }),
            status => bail!(
                "cuda-failed",
                "cuBLASLt cannot start (error {status}); install it again"
            ),
        }
    }

    /// Whether the library has a kernel for the shape on this GPU.
    pub fn supports(&mut self, shape: Shape) -> bool {
        if !self.plans.contains_key(&shape) {
            if self.plans.len() == MAX_PLANS {
                self.plans.clear();
            }
            self.plans.insert(shape, self.plan(shape));
        }
        self.plans[&shape].is_some()
    }

    fn plan(
        &self,
        Shape {
            outputs,
            inputs,
            rows,
            result_stride,
            input_type,
            result_type,
        }: Shape,
    ) -> Option<Plan> {
        let library = self.library;
        let ok = |status: i32| (status == 0).then_some(());
        let mut plan = Plan {
            library,
            descriptor: 0,
            layouts: [0; 3],
            algorithm: [0; 8],
        };
        let mut preference = 0;
        let (compute, scale) = if input_type == TYPE_I8 {
            (COMPUTE_32I, result_type)
        } else {
            (COMPUTE_32F, TYPE_F32)
        };
        let sizes = [
            (input_type, inputs, outputs, inputs),
            (input_type, inputs, rows, inputs),
            (result_type, outputs, rows, result_stride),
        ];
        let mut found = Heuristic::default();
        let mut count = 0;
        self.context.make_current().ok()?;
        // SAFETY: each attribute has the type that the header gives it, and each handle is used
        // only once it is made.
        unsafe {
            ok((library.cublasLtMatmulDescCreate)(
                &mut plan.descriptor,
                compute,
                data_type(scale),
            ))?;
            ok((library.cublasLtMatmulDescSetAttribute)(
                plan.descriptor,
                DESCRIPTOR_TRANSPOSE_A,
                std::ptr::from_ref(&TRANSPOSED).cast(),
                4,
            ))?;
            for (layout, (dtype, height, width, stride)) in plan.layouts.iter_mut().zip(sizes) {
                ok((library.cublasLtMatrixLayoutCreate)(
                    layout,
                    data_type(dtype),
                    height as u64,
                    width as u64,
                    stride as i64,
                ))?;
            }
            ok((library.cublasLtMatmulPreferenceCreate)(&mut preference))?;
            let prefer = |attribute, value, len| {
                (library.cublasLtMatmulPreferenceSetAttribute)(preference, attribute, value, len)
            };
            let mut status = prefer(
                PREFERENCE_WORKSPACE,
                std::ptr::from_ref(&(WORKSPACE_BYTES as u64)).cast(),
                8,
            );
            for attribute in PREFERENCE_ALIGNMENTS {
                status |= prefer(attribute, std::ptr::from_ref(&ALIGNMENT).cast(), 4);
            }
            let [a, b, c] = plan.layouts;
            status |= (library.cublasLtMatmulAlgoGetHeuristic)(
                self.handle,
                plan.descriptor,
                a,
                b,
                c,
                c,
                preference,
                1,
                &mut found,
                &mut count,
            );
            (library.cublasLtMatmulPreferenceDestroy)(preference);
            ok(status | found.state)?;
        }
        plan.algorithm = found.algorithm;
        (count > 0).then_some(plan)
    }

    pub fn matmul(&mut self, gemm: &Gemm, stream: &Stream) -> Result<()> {
        // The plan may have been evicted since the command was recorded.
        self.supports(gemm.shape);
        // The scalars are i32 for int8, and otherwise f32.
        let alpha = if gemm.shape.input_type == TYPE_I8 {
            1
        } else {
            1f32.to_bits()
        };
        let beta = if gemm.accumulates { alpha } else { 0 };
        let mut status = -1;
        if let Some(plan) = &self.plans[&gemm.shape] {
            let [a, b, c] = plan.layouts;
            // SAFETY: the plan is for this shape, and the two scalars are read before the call
            // returns.
            status = unsafe {
                (self.library.cublasLtMatmul)(
                    self.handle,
                    plan.descriptor,
                    &alpha,
                    gemm.weights,
                    a,
                    gemm.inputs,
                    b,
                    &beta,
                    gemm.result,
                    c,
                    gemm.result,
                    c,
                    &plan.algorithm,
                    self.workspace,
                    WORKSPACE_BYTES,
                    stream.handle,
                )
            };
        }
        match status {
            0 => Ok(()),
            status => bail!(
                "cuda-failed",
                "cublasLtMatmul failed (error {status}); `tokenmill doctor` tests the GPU"
            ),
        }
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: the plan owns these descriptors, and no pending launch refers to them.
        unsafe {
            for layout in self.layouts {
                if layout != 0 {
                    (self.library.cublasLtMatrixLayoutDestroy)(layout);
                }
            }
            if self.descriptor != 0 {
                (self.library.cublasLtMatmulDescDestroy)(self.descriptor);
            }
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        self.context.make_current().ok();
        // SAFETY: this value owns the handle.
        unsafe { (self.library.cublasLtDestroy)(self.handle) };
    }
}
