"""Stand-ins for the CUDA libraries, which emulate GPUs on the CPU. As a program, this runs a command on three."""

import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "tests/cuda"
NVIDIA = Path(sysconfig.get_path("purelib")) / "nvidia"
LIBRARIES = {"cuda.so.1": "driver", "nvrtc.so.13": "nvrtc", "cublasLt.so.13": "blas", "nccl.so.2": "nccl"}
COMPILE = ["g++", "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-march=native", "-w"]


@functools.cache
def built():
    """Builds each library in a subfolder of its own, so that a test can leave one out, and returns their parent."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*/*.[ch]*")) if "pycache" not in str(path))
    folder = ROOT / "target/stand-in" / hashlib.sha256(sources).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    driver = folder / "driver/libcuda.so.1"
    includes = [f"-I{NVIDIA / part}" for part in ["cu13/include", "cu13/include/cccl", "nccl/include"]]
    with open(folder / "lock", "w") as lock:
        # Test workers share the folder.
        fcntl.flock(lock, fcntl.LOCK_EX)
        for library, name in LIBRARIES.items():
            path = folder / name / f"lib{library}"
            if path.exists():
                continue
            path.parent.mkdir(exist_ok=True)
            inputs = [SOURCES / f"stand_in/{name}.cpp", SOURCES / "twin/fibers.cpp" if name == "driver" else driver]
            subprocess.run([*COMPILE, "-O2", *includes, *inputs, f"-Wl,-soname,{path.name}", "-o", path], check=True)
    return folder


def environment(gpus=3, without=(), sanitized=False, **settings):
    """The variables that put a process on stand-in GPUs. `settings` are those of stand_in/shared.h, unprefixed."""
    folders = [str(built() / name) for name in LIBRARIES.values() if name not in without]
    flags = ["-O1", "-g", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"] if sanitized else ["-O1"]
    command = shlex.join([*COMPILE, *flags, "-fno-gnu-unique", f"-I{SOURCES / 'twin'}"])
    # The driver's library must be found again by the twins, which it loads.
    command += f" -Wl,--no-as-needed {shlex.quote(str(built() / 'driver/libcuda.so.1'))}"
    env = {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()}
    env |= {"LD_LIBRARY_PATH": ":".join(folders), "STAND_IN_FOLDER": str(built()), "STAND_IN_COMPILE": command}
    if sanitized:
        env["LD_PRELOAD"] = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
        env["ASAN_OPTIONS"] = "detect_leaks=0:detect_stack_use_after_return=0"
    return env | {"VIRTUAL_ENV": "", "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
