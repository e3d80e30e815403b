"""Builds the C++ kernels once for each instruction set, with ninja."""

from __future__ import annotations

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from ninja import ninja_syntax
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {
    name: features
    for name, features in runpy.run_path("sdc_kernels/cpu/instruction_sets.py")["FEATURES"].items()
    if not features or sysconfig.get_platform().endswith("x86_64")
}
ALL_FEATURES = sorted(set().union(*INSTRUCTION_SETS.values()))
# A quicker build for development, such as SDC_KERNELS_BUILD="avx2 generic".
BUILT = os.environ.get("SDC_KERNELS_BUILD", "").split() or list(INSTRUCTION_SETS)

HEADERS = sorted(path.as_posix() for path in Path("csrc").rglob("*.h"))
HOST_SOURCES = ["csrc/bindings/host.cpp", "csrc/runtime/pool.cpp"]
KERNEL_SOURCES = sorted({path.as_posix() for path in Path("csrc").rglob("*.cpp")} - {*HOST_SOURCES})

FLAGS = [
    *("-std=c++20", "-O2", "-fPIC", "-fopenmp", "-fvisibility=hidden"),
    *("-ffp-contract=fast", "-fno-math-errno", "-ftree-vectorize", "-Wall", "-Wextra"),
    f"-I{Path('csrc').resolve()}",
]
# Each module must call its own copies of the standard library's templates, never those that were
# compiled for another instruction set.
LINK_FLAGS = ["-shared", "-fopenmp", "-Wl,-Bsymbolic"]


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        folder = Path(self.build_temp).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        compiler = os.environ.get("CXX", "c++")
        extra = os.environ.get("CXXFLAGS", "")
        includes = [pybind11.get_include(), sysconfig.get_path("include")]
        flags = shlex.join([*FLAGS, *(f"-isystem{path}" for path in includes)])
        with (folder / "build.ninja").open("w") as file:
            writer = ninja_syntax.Writer(file)  # type: ignore[arg-type]
            command = f"{compiler} {flags} $target {extra} -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", command, "compiling $out", depfile="$out.d", deps="gcc")
            command = f"{compiler} $in {shlex.join(LINK_FLAGS)} {extra} -o $out"
            writer.rule("link", command, "linking $out")
            for extension in self.extensions:
                name = extension.name.rpartition(".")[2]
                target = shlex.join(extension.extra_compile_args)
                objects = [f"{name}/{source}.o" for source in extension.sources]
                for source, built in zip(extension.sources, objects, strict=True):
                    path = str(Path(source).resolve())
                    writer.build([built], "compile", [path], variables={"target": target})
                writer.build([f"{name}.so"], "link", objects)
        if subprocess.run([sys.executable, "-m", "ninja", "-C", folder], check=False).returncode:
            raise CompileError(
                "the C++ kernels did not build; the compiler's messages are above. They need "
                f"GCC 12 or Clang 14, or later, with OpenMP. CXX is {compiler!r}."
            )
        for extension in self.extensions:
            destination = Path(self.get_ext_fullpath(extension.name))
            destination.parent.mkdir(parents=True, exist_ok=True)
            # A process that has the old file loaded must not see it change.
            destination.unlink(missing_ok=True)
            shutil.copy(folder / f"{extension.name.rpartition('.')[2]}.so", destination)


def module(name: str, sources: list[str], flags: list[str]) -> Extension:
    return Extension(f"sdc_kernels.cpu._{name}", sources, depends=HEADERS, extra_compile_args=flags)


def host_module() -> Extension:
    features = "".join(f'SDC_FEATURE("{feature}")' for feature in ALL_FEATURES)
    return module("host", HOST_SOURCES, [f"-DSDC_FEATURES={features}"])


def kernel_module(name: str) -> Extension:
    features = [f"-m{feature}" for feature in INSTRUCTION_SETS[name]]
    return module(name, KERNEL_SOURCES, [f"-DSDC_MODULE=_{name}", *features])


setup(
    packages=[
        *find_packages(include=["sdc_kernels*"]),
        "sdc_models",
        *(f"sdc_models.{name}" for name in find_packages("models")),
    ],
    package_dir={"sdc_kernels": "sdc_kernels", "sdc_models": "models"},
    ext_modules=[
        host_module(),
        *(kernel_module(name) for name in INSTRUCTION_SETS if name in BUILT),
    ],
    cmdclass={"build_ext": NinjaBuild},
)
