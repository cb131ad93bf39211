//! NVIDIA's libraries, loaded at run time. Handles are kept as integers, so that they can be hashed
//! and sent.
//!
//! The tests run these declarations against stand-ins that are compiled with NVIDIA's own headers.

#![allow(unsafe_code, reason = "foreign calls")]
#![allow(non_snake_case, reason = "foreign names")]

pub mod blas;
pub mod driver;
pub mod nccl;
pub mod nvrtc;

use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};

use libloading::Library;
use ops::{Result, error};

type Handle = usize;

/// Declares a table of a library's functions. One with no return type returns a status code.
macro_rules! functions {
    ($name:ident { $(fn $function:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        struct $name {
            $($function: unsafe extern "C" fn($($argument),*) -> functions!(@result $($result)?),)*
        }

        impl $name {
            fn bind(library: &'static libloading::Library, what: &str) -> ops::Result<Self> {
                let missing = |function| {
                    ops::error!("old-library", "{what} is too old to have {function}; update it")
                };
                // SAFETY: each type is that of the function in NVIDIA's header, and the library is
                // never unloaded.
                unsafe {
                    Ok(Self {$(
                        $function: *library
                            .get(stringify!($function))
                            .map_err(|_| missing(stringify!($function)))?,
                    )*})
                }
            }
        }
    };
    (@result) => { i32 };
    (@result $result:ty) => { $result };
}
use functions;

fn load(path: &Path) -> std::result::Result<&'static Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries have no demands on who loads them.
    unsafe { Library::new(path) }.map(|library| &*Box::leak(Box::new(library)))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}

/// Where pip, conda and NVIDIA's toolkit put libraries that the system's loader does not know of.
fn folders() -> Vec<PathBuf> {
    let executables = [
        std::fs::read_link("/proc/self/exe").ok(),
        std::env::args_os().next().map(PathBuf::from),
    ];
    let mut roots = Vec::<PathBuf>::new();
    for executable in executables.iter().flatten() {
        if let Some(prefix) = executable.parent().and_then(Path::parent) {
            roots.push(prefix.into());
        }
    }
    for variable in ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"] {
        if let Some(root) = std::env::var_os(variable) {
            roots.push(root.into());
        }
    }
    if let Some(home) = std::env::home_dir() {
        roots.push(home.join(".local"));
    }
    roots.extend(["/usr/local", "/usr/local/cuda"].map(PathBuf::from));
    let mut folders = Vec::new();
    for root in roots.iter().filter(|root| root.is_absolute()) {
        let pythons = entries(&root.join("lib"));
        let pythons = pythons.filter(|path| {
            path.file_name()
                .is_some_and(|name| name.to_string_lossy().starts_with("python3"))
        });
        for packages in pythons
            .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
        {
            folders.extend(entries(&packages.join("nvidia")).map(|package| package.join("lib")));
        }
        folders.extend([root.join("lib64"), root.join("lib")]);
    }
    folders
}

/// Loads the first of `versions` that is found. `packages` are the PyPI names for CUDA 13 and 12.
fn find(name: &str, versions: &[i32], packages: [&str; 2]) -> Result<&'static Library> {
    let files: Vec<_> = versions
        .iter()
        .map(|version| format!("lib{name}.so.{version}"))
        .collect();
    let open = |file: &String| {
        let elsewhere = || {
            let folder = folders()
                .into_iter()
                .find(|folder| folder.join(file).exists())?;
            // NVRTC opens its builtins library by name, so that must be loaded first.
            let is_needed = |path: &PathBuf| {
                path.to_string_lossy()
                    .contains(&format!("/lib{name}-builtins.so."))
            };
            for path in entries(&folder).filter(is_needed) {
                load(&path).ok();
            }
            load(&folder.join(file)).ok()
        };
        load(file.as_ref()).ok().or_else(elsewhere)
    };
    files.iter().find_map(open).ok_or_else(|| {
        let [for_cuda_13, for_cuda_12] = packages;
        let package = if is_cuda_12_driver() {
            for_cuda_12
        } else {
            for_cuda_13
        };
        error!(
            "missing-library",
            "{} was not found; run `pip install {package}`, or add its folder to LD_LIBRARY_PATH",
            files.join(" or ")
        )
    })
}

fn is_cuda_12_driver() -> bool {
    driver::version().is_ok_and(|version| version < 13000)
}

/// The major versions of CUDA whose code the driver can run, the newest first.
fn toolkits() -> &'static [i32] {
    if is_cuda_12_driver() {
        &[12]
    } else {
        &[13, 12]
    }
}

/// # Safety
/// `text` must be null, or end in a zero.
unsafe fn string(text: *const c_char) -> String {
    if text.is_null() {
        "unknown".into()
    } else {
        // SAFETY: the caller guarantees the terminator.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
    }
}
