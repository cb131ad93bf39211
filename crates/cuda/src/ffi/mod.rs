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

/// A function with no return type gives a status.
macro_rules! functions {
    ($name:ident { $(fn $function:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        struct $name {
            $($function: unsafe extern "C" fn($($argument),*) -> functions!(@result $($result)?),)*
        }

        impl $name {
            fn bind(library: &'static libloading::Library, what: &str) -> ops::Result<Self> {
                let lacks = |function| ops::error!("old-library", "{what} is too old to have {function}; update it");
                // SAFETY: each type is that of the function in NVIDIA's header, and the library is
                // never unloaded.
                unsafe { Ok(Self { $($function: *library.get(stringify!($function)).map_err(|_| lacks(stringify!($function)))?,)* }) }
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
    let programs = ["/proc/self/exe".into()]
        .into_iter()
        .filter_map(|link: PathBuf| link.read_link().ok());
    let programs = programs.chain(std::env::args_os().next().map(PathBuf::from));
    let roots = ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(std::env::var_os);
    let roots = programs
        .filter_map(|program| Some(program.parent()?.parent()?.into()))
        .chain(roots.map(PathBuf::from));
    let roots = roots.chain(std::env::home_dir().map(|home| home.join(".local")));
    let mut folders = Vec::new();
    for root in roots
        .chain(["/usr/local", "/usr/local/cuda"].map(PathBuf::from))
        .filter(|root| root.is_absolute())
    {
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

/// The first of these versions that can be found. `packages` are on PyPI, for CUDA 13 and 12.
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
            // NVRTC loads its built-ins by name alone.
            let is_needed = |path: &PathBuf| {
                path.to_string_lossy()
                    .contains(&format!("/lib{name}-builtins.so."))
            };
            entries(&folder)
                .filter(is_needed)
                .for_each(|path| drop(load(&path)));
            load(&folder.join(file)).ok()
        };
        load(file.as_ref()).ok().or_else(elsewhere)
    };
    files.iter().find_map(open).ok_or_else(|| {
        let package = packages[usize::from(driver::version().is_ok_and(|version| version < 13000))];
        error!(
            "missing-library",
            "{} was not found; run `pip install {package}`, or add its folder to LD_LIBRARY_PATH",
            files.join(" or ")
        )
    })
}

/// The major versions of CUDA whose code the driver can run, the newest first.
fn toolkits() -> &'static [i32] {
    if driver::version().is_ok_and(|version| version < 13000) {
        &[12]
    } else {
        &[13, 12]
    }
}

/// # Safety
/// `text` must be null, or end in a zero.
unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() {
        "unknown".into()
    } else {
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
    }
}
