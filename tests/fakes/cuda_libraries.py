"""Builds a fake CUDA driver, and libraries that are nothing but a name. cuda.c lists what can be set."""

import subprocess
from pathlib import Path


def build_library(folder, name, source=None):
    folder.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", folder / name, "-xc", source or "-"]
    subprocess.run(command, input=b"", check=True)
    return folder / name


def build_driver(folder):
    return build_library(folder, "libcuda.so.1", Path(__file__).with_name("cuda.c"))
