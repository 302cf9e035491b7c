"""Compiles the C core and its cffi binding into one extension module."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cffi
import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

MODULE = "pyc10d._native._core"
CORE = Path("csrc")
BINDING = Path("pyc10d/_native")
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# A free-threaded Python has no stable ABI, so there the extension serves that one version.
ABI_MACRO = ("_CFFI_NO_LIMITED_API", "1") if IS_FREE_THREADED else ("Py_LIMITED_API", "0x030B0000")


def core_sources() -> list[Path]:
    lines = (CORE / "sources.txt").read_text().splitlines()
    return [CORE / line for line in lines if line and not line.startswith("#")]


def write_binding(path: Path) -> None:
    builder = cffi.FFI()
    headers = [*sorted(CORE.glob("include/*.h")), *sorted(BINDING.glob("*.h"))]
    headers = [header for header in headers if "/* cdef: begin */" in header.read_text()]
    for header in headers:
        text = header.read_text()
        builder.cdef(text.partition("/* cdef: begin */")[2].partition("/* cdef: end */")[0])
    source = "".join(f'#include "{header}"\n' for header in headers)
    if IS_FREE_THREADED:
        source += "#define PyInit__core pyc_python_init_cffi\n"  # for pyc10d/_native/gil.c
    builder.set_source(MODULE, source)
    path.parent.mkdir(parents=True, exist_ok=True)
    builder.emit_c_code(str(path))


class BuildCore(build_ext):
    def build_extension(self, extension: Extension) -> None:
        binding = Path(self.build_temp) / "binding.c"
        write_binding(binding)
        compile_serially = self.compiler.compile

        def compile_in_parallel(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                every_source = [*sources, str(binding)]
                objects = pool.map(lambda one: compile_serially([one], **options), every_source)
                return [path for paths in objects for path in paths]

        self.compiler.compile = compile_in_parallel
        super().build_extension(extension)


core = Extension(
    MODULE,
    sources=[str(path) for path in core_sources() + sorted(BINDING.glob("*.c"))],
    depends=[str(path) for path in sorted([*CORE.rglob("*.h"), *BINDING.glob("*.h")])],
    include_dirs=[".", str(CORE), numpy.get_include()],
    define_macros=[("_GNU_SOURCE", "1"), ABI_MACRO],
    # Contraction would let the bits of a result depend on the instruction set.
    extra_compile_args=[
        *("-std=c11", "-O3", "-g1", "-ffp-contract=off", "-Wall", "-Wextra", "-pthread"),
        *("-fvisibility=hidden", "-fno-semantic-interposition"),
    ],
    extra_link_args=["-pthread"],
    libraries=["m"],
    py_limited_api=not IS_FREE_THREADED,
)

setup(
    ext_modules=[core],
    cmdclass={"build_ext": BuildCore},
    options={} if IS_FREE_THREADED else {"bdist_wheel": {"py_limited_api": "cp311"}},
)
