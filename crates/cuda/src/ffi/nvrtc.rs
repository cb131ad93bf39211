//! NVRTC, the run-time CUDA compiler.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use ops::{Result, bail};

use super::{Handle, find, functions, toolkits};

functions!(Nvrtc {
    fn nvrtcVersion(*mut i32, *mut i32);
    fn nvrtcCreateProgram(
        *mut Handle, *const c_char, *const c_char, i32, *const *const c_char,
        *const *const c_char
    );
    fn nvrtcCompileProgram(Handle, i32, *const *const c_char);
    fn nvrtcGetProgramLogSize(Handle, *mut usize);
    fn nvrtcGetProgramLog(Handle, *mut u8);
    fn nvrtcGetCUBINSize(Handle, *mut usize);
    fn nvrtcGetCUBIN(Handle, *mut u8);
    fn nvrtcDestroyProgram(*mut Handle);
});

static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(|| {
    Nvrtc::bind(
        find(
            "nvrtc",
            toolkits(),
            ["nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"],
        )?,
        "NVRTC",
    )
});

fn nvrtc() -> Result<&'static Nvrtc> {
    NVRTC.as_ref().map_err(Clone::clone)
}

pub fn version() -> Result<String> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: it writes two integers.
    unsafe { (nvrtc()?.nvrtcVersion)(&mut major, &mut minor) };
    Ok(format!("{major}.{minor}"))
}

/// The one header that a source may include.
#[derive(Clone, Copy)]
pub struct Header {
    pub name: &'static str,
    pub source: &'static str,
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    pub log: String,
}

pub fn compile(source: &str, header: Header, options: &[String]) -> Result<Compiled> {
    let nvrtc = nvrtc()?;
    let text = |text: &str| CString::new(text).unwrap_or_default();
    let source = text(source);
    let name = text(header.name);
    let header = text(header.source);
    let owned = Vec::from_iter(options.iter().map(|option| text(option)));
    let mut program = 0;
    let pointers = Vec::from_iter(owned.iter().map(|option| option.as_ptr()));
    // SAFETY: all strings end in a zero and outlive the program, and each output is as large as the
    // library asks.
    let (status, cubin, log) = unsafe {
        let status = (nvrtc.nvrtcCreateProgram)(
            &mut program,
            source.as_ptr(),
            c"kernels.cu".as_ptr(),
            1,
            &header.as_ptr(),
            &name.as_ptr(),
        );
        if status != 0 {
            bail!(
                "cuda-failed",
                "NVRTC cannot begin a program (error {status}); install it again"
            );
        }
        let status = (nvrtc.nvrtcCompileProgram)(program, pointers.len() as i32, pointers.as_ptr());
        let [cubin, log] = [
            (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
        ]
        .map(|(size, get)| {
            let mut len = 0;
            size(program, &mut len);
            let mut bytes = vec![0; len];
            if len > 0 && get(program, bytes.as_mut_ptr()) == 0 {
                bytes
            } else {
                Vec::new()
            }
        });
        (nvrtc.nvrtcDestroyProgram)(&mut program);
        (
            status,
            cubin,
            String::from_utf8_lossy(&log).replace('\0', ""),
        )
    };
    if status != 0 || cubin.is_empty() {
        bail!(
            "cuda-failed",
            "NVRTC {} cannot compile the kernels with {}; a newer one may. It says: {log:.2000}",
            version()?,
            options[0]
        );
    }
    Ok(Compiled { cubin, log })
}
