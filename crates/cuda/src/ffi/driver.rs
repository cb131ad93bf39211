//! The CUDA driver API. Each object makes its context current before it is used or freed, so any
//! thread may own it.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use ops::{Bytes, Result, bail, error};

use super::{Handle, functions, load, string};
use crate::params::Address;

const MIN_VERSION: i32 = 12000;
const OUT_OF_MEMORY: i32 = 2;
const NO_DEVICE: i32 = 100;
const NOT_READY: i32 = 600;
const HOST_DEVICE_MAP: u32 = 2;
const STREAM_NON_BLOCKING: u32 = 1;
const CAPTURE_THREAD_LOCAL: i32 = 1;
const EVENT_DISABLE_TIMING: u32 = 2;
const MAX_DYNAMIC_SHARED_BYTES: i32 = 8;

functions!(Version {
    fn cuDriverGetVersion(*mut i32);
});

functions!(Driver {
    fn cuInit(u32);
    fn cuGetErrorString(i32, *mut *const c_char);
    fn cuDeviceGetCount(*mut i32);
    fn cuDeviceGet(*mut i32, i32);
    fn cuDeviceGetName(*mut c_char, i32, i32);
    fn cuDeviceGetUuid_v2(*mut [u8; 16], i32);
    fn cuDeviceGetAttribute(*mut i32, i32, i32);
    fn cuDevicePrimaryCtxRetain(*mut Handle, i32);
    fn cuCtxSetCurrent(Handle);
    fn cuMemGetInfo_v2(*mut usize, *mut usize);
    fn cuMemAlloc_v2(*mut Address, usize);
    fn cuMemFree_v2(Address);
    fn cuMemHostAlloc(*mut usize, usize, u32);
    fn cuMemHostGetDevicePointer_v2(*mut Address, usize, u32);
    fn cuMemFreeHost(usize);
    fn cuMemcpyHtoD_v2(Address, *const u8, usize);
    fn cuMemcpyDtoH_v2(*mut u8, Address, usize);
    fn cuMemcpyHtoDAsync_v2(Address, usize, usize, Handle);
    fn cuMemcpyDtoHAsync_v2(usize, Address, usize, Handle);
    fn cuStreamCreate(*mut Handle, u32);
    fn cuStreamDestroy_v2(Handle);
    fn cuStreamSynchronize(Handle);
    fn cuStreamWaitEvent(Handle, Handle, u32);
    fn cuStreamBeginCapture_v2(Handle, i32);
    fn cuStreamEndCapture(Handle, *mut Handle);
    fn cuEventCreate(*mut Handle, u32);
    fn cuEventDestroy_v2(Handle);
    fn cuEventRecord(Handle, Handle);
    fn cuEventQuery(Handle);
    fn cuModuleLoadData(*mut Handle, *const u8);
    fn cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    fn cuFuncSetAttribute(Handle, i32, i32);
    fn cuLaunchKernel(
        Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *mut *const c_void, *mut *mut c_void
    );
    fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    fn cuGraphDestroy(Handle);
    fn cuGraphExecDestroy(Handle);
    fn cuGraphLaunch(Handle, Handle);
});

static DRIVER: LazyLock<Result<(Driver, i32)>> = LazyLock::new(|| {
    let library = load("libcuda.so.1".as_ref()).map_err(|_| {
        error!(
            "no-cuda",
            "NVIDIA's driver (libcuda.so.1) was not found; install it, or start the container \
             with --gpus"
        )
    })?;
    let mut version = 0;
    let what = "NVIDIA's driver";
    // SAFETY: it writes one integer.
    unsafe { (Version::bind(library, what)?.cuDriverGetVersion)(&mut version) };
    if version < MIN_VERSION {
        bail!(
            "old-driver",
            "{what} runs CUDA {}.{}, and 12.0 is needed; install version 525 or later",
            version / 1000,
            version % 1000 / 10
        );
    }
    let driver = Driver::bind(library, what)?;
    // SAFETY: it takes no pointer.
    match unsafe { (driver.cuInit)(0) } {
        0 => Ok((driver, version)),
        NO_DEVICE => bail!(
            "no-cuda",
            "{what} sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        ),
        status => bail!(
            "bad-driver",
            "{what} cannot start ({}); check nvidia-smi",
            describe(&driver, status)
        ),
    }
});

fn driver() -> Result<&'static Driver> {
    DRIVER
        .as_ref()
        .map(|(driver, _)| driver)
        .map_err(Clone::clone)
}

fn describe(driver: &Driver, status: i32) -> String {
    let mut text = std::ptr::null();
    // SAFETY: it writes a pointer to a static string, or null.
    unsafe {
        (driver.cuGetErrorString)(status, &mut text);
        format!("error {status}: {}", string(text))
    }
}

fn check(name: &str, status: i32) -> Result<()> {
    match status {
        0 => Ok(()),
        OUT_OF_MEMORY => bail!(
            "out-of-memory",
            "the GPU is out of memory in {name}; lower --gpu-memory-utilization"
        ),
        _ => bail!(
            "cuda-failed",
            "{name} failed ({}); `tokenmill doctor` tests the GPU",
            describe(driver()?, status)
        ),
    }
}

macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        driver().and_then(|driver| check(stringify!($name), (driver.$name)($($argument),*)))
    };
}

/// The newest CUDA that the driver runs, as 1000 × major + 10 × minor.
pub fn version() -> Result<i32> {
    DRIVER
        .as_ref()
        .map(|(_, version)| *version)
        .map_err(Clone::clone)
}

/// Counts the GPUs and MIG slices that `CUDA_VISIBLE_DEVICES` exposes.
pub fn device_count() -> Result<usize> {
    let mut count = 0;
    // SAFETY: it writes one integer.
    unsafe { call!(cuDeviceGetCount(&mut count)) }.map(|()| count as usize)
}

#[derive(Clone, Copy)]
pub enum Attribute {
    Multiprocessors = 16,
    MemoryKilohertz = 36,
    MemoryBusBits = 37,
    Major = 75,
    Minor = 76,
}

/// A device's primary context, which lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Context {
    device: i32,
    handle: Handle,
}

#[derive(Clone, Copy)]
pub struct Module(Handle);

#[derive(Clone, Copy, Hash)]
pub struct Function(Handle);

pub struct Buffer {
    context: Context,
    pub address: Address,
}

/// Page-locked host memory that is mapped into the GPU's address space.
pub struct Pinned {
    context: Context,
    host: usize,
    pub address: Address,
    pub len: usize,
}

pub struct Stream {
    context: Context,
    pub(super) handle: Handle,
}

pub struct Event {
    context: Context,
    handle: Handle,
}

pub struct Graph {
    context: Context,
    handle: Handle,
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Self> {
        let mut device = 0;
        let mut handle = 0;
        // SAFETY: each writes one value.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as i32))
                .and_then(|()| call!(cuDevicePrimaryCtxRetain(&mut handle, device)))?
        };
        Ok(Self { device, handle })
    }

    pub fn make_current(self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.handle)) }
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0; 256];
        // SAFETY: it is told of less room than there is, so the last byte stays zero.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr(), 255, self.device))
                .map(|()| string(name.as_ptr()))
        }
    }

    pub fn uuid(self) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: it writes sixteen bytes.
        unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, self.device)) }.map(|()| uuid)
    }

    pub fn attribute(self, attribute: Attribute) -> Result<usize> {
        let mut value = 0;
        // SAFETY: it writes one integer.
        unsafe {
            call!(cuDeviceGetAttribute(
                &mut value,
                attribute as i32,
                self.device
            ))
        }
        .map(|()| value as usize)
    }

    /// Free and total bytes.
    pub fn memory(self) -> Result<[u64; 2]> {
        let mut free = 0;
        let mut total = 0;
        self.make_current()?;
        // SAFETY: it writes two sizes.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }
            .map(|()| [free as u64, total as u64])
    }

    pub fn allocate(self, bytes: usize) -> Result<Buffer> {
        let mut address = 0;
        self.make_current()?;
        // SAFETY: it writes one address.
        match unsafe { call!(cuMemAlloc_v2(&mut address, bytes.max(1))) } {
            Err(error) if error.code == "out-of-memory" => bail!(
                "out-of-memory",
                "cannot allocate {}, with {} free. Another process may have taken memory since \
                 the plan was made; lower --gpu-memory-utilization",
                Bytes(bytes as u64),
                Bytes(self.memory()?[0])
            ),
            outcome => outcome.map(|()| Buffer {
                context: self,
                address,
            }),
        }
    }

    pub fn alloc_pinned(self, len: usize) -> Result<Pinned> {
        let mut host = 0;
        let mut address = 0;
        self.make_current()?;
        // SAFETY: it writes one pointer.
        unsafe { call!(cuMemHostAlloc(&mut host, len.max(1), HOST_DEVICE_MAP)) }.map_err(|_| {
            error!(
                "out-of-memory",
                "cannot pin {} of the host's memory; free some, or lower --cpu-offload-gb",
                Bytes(len as u64)
            )
        })?;
        let mut pinned = Pinned {
            context: self,
            host,
            address,
            len,
        };
        // SAFETY: the memory was allocated to be mapped.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut address, host, 0))? };
        pinned.address = address;
        Ok(pinned)
    }

    /// A synchronous copy to the GPU. No stream may be using the destination.
    pub fn write(self, to: Address, bytes: &[u8]) -> Result<()> {
        self.make_current()?;
        // SAFETY: the source is a slice, and the driver checks the destination. The copy may return
        // once the bytes are staged, so the null stream, which it runs on, is awaited.
        unsafe {
            call!(cuMemcpyHtoD_v2(to, bytes.as_ptr(), bytes.len()))
                .and_then(|()| call!(cuStreamSynchronize(0)))
        }
    }

    pub fn read(self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.make_current()?;
        // SAFETY: the destination is a slice, which is filled before this returns.
        unsafe { call!(cuMemcpyDtoH_v2(bytes.as_mut_ptr(), from, bytes.len())) }
    }

    pub fn stream(self) -> Result<Stream> {
        let mut handle = 0;
        self.make_current()?;
        // SAFETY: it writes one handle.
        unsafe { call!(cuStreamCreate(&mut handle, STREAM_NON_BLOCKING)) }.map(|()| Stream {
            context: self,
            handle,
        })
    }

    pub fn event(self) -> Result<Event> {
        let mut handle = 0;
        self.make_current()?;
        // SAFETY: it writes one handle.
        unsafe { call!(cuEventCreate(&mut handle, EVENT_DISABLE_TIMING)) }.map(|()| Event {
            context: self,
            handle,
        })
    }

    /// Modules are never unloaded.
    pub fn load_module(self, image: &[u8]) -> Result<Module> {
        let mut handle = 0;
        self.make_current()?;
        // SAFETY: the image is NVRTC's, whole.
        unsafe { call!(cuModuleLoadData(&mut handle, image.as_ptr())) }.map(|()| Module(handle))
    }

    /// A kernel that may take `shared_bytes` of dynamic shared memory.
    pub fn function(self, module: Module, name: &str, shared_bytes: u32) -> Result<Function> {
        let mut handle = 0;
        let name = CString::new(name).unwrap_or_default();
        self.make_current()?;
        // SAFETY: the name ends in a zero, and the module is loaded.
        unsafe {
            call!(cuModuleGetFunction(&mut handle, module.0, name.as_ptr()))?;
            call!(cuFuncSetAttribute(
                handle,
                MAX_DYNAMIC_SHARED_BYTES,
                shared_bytes as i32
            ))?;
        }
        Ok(Function(handle))
    }
}

impl Pinned {
    /// The GPU must not be using it.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it is this value's own allocation.
        unsafe { std::slice::from_raw_parts_mut(self.host as *mut u8, self.len) }
    }
}

/// The stream's context must be current. Arguments must stay alive until the stream has used them.
impl Stream {
    /// `params` is the kernel's one argument.
    pub fn launch(
        &self,
        function: Function,
        [x, y, z]: [u32; 3],
        threads: u32,
        shared_bytes: u32,
        params: &[u8],
    ) -> Result<()> {
        let mut arguments = [params.as_ptr().cast::<c_void>()];
        // SAFETY: the driver copies as many bytes as the kernel's structure has, which is generated
        // from the same Rust struct.
        unsafe {
            call!(cuLaunchKernel(
                function.0,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared_bytes,
                self.handle,
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
    }

    pub fn copy_to_device(
        &self,
        to: Address,
        from: &Pinned,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        assert!(offset + len <= from.len);
        // SAFETY: the source is in bounds, and freeing pinned memory waits for the GPU.
        unsafe {
            call!(cuMemcpyHtoDAsync_v2(
                to,
                from.host + offset,
                len,
                self.handle
            ))
        }
    }

    pub fn copy_to_host(&self, to: &Pinned, from: Address, len: usize) -> Result<()> {
        assert!(len <= to.len);
        // SAFETY: as for `copy_to_device`.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.host, from, len, self.handle)) }
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(event.handle, self.handle)) }
    }

    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(self.handle, event.handle, 0)) }
    }

    /// Captures what `work` launches as a CUDA graph, without running it.
    pub fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut graph = 0;
        let mut executable = 0;
        // SAFETY: the capture ends on this thread whatever `work` returns, and the graph is freed
        // once it is instantiated.
        unsafe {
            call!(cuStreamBeginCapture_v2(self.handle, CAPTURE_THREAD_LOCAL))?;
            let recorded = work();
            let ended = call!(cuStreamEndCapture(self.handle, &mut graph));
            let instantiated = recorded
                .and(ended)
                .and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if graph != 0 {
                call!(cuGraphDestroy(graph)).ok();
            }
            instantiated.map(|()| Graph {
                context: self.context,
                handle: executable,
            })
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuGraphLaunch(graph.handle, self.handle)) }
    }
}

impl Event {
    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: it is alive.
        match unsafe { (driver()?.cuEventQuery)(self.handle) } {
            NOT_READY => Ok(false),
            status => check("a kernel", status).map(|()| true),
        }
    }
}

macro_rules! freed_by {
    ($($kind:ty: $context:tt, $handle:tt, [$($free:ident),+];)*) => {$(
        impl Drop for $kind {
            fn drop(&mut self) {
                self.$context.make_current().ok();
                // SAFETY: this value owns the handle, and nothing uses it afterwards.
                unsafe { $(call!($free(self.$handle)).ok();)+ }
            }
        }
    )*};
}

freed_by! {
    Buffer: context, address, [cuMemFree_v2];
    Pinned: context, host, [cuMemFreeHost];
    Stream: context, handle, [cuStreamSynchronize, cuStreamDestroy_v2];
    Event: context, handle, [cuEventDestroy_v2];
    Graph: context, handle, [cuGraphExecDestroy];
}
