"""The native code under AddressSanitizer, UBSan and ThreadSanitizer."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import require

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# Puts the sanitized module in the place of the installed one.
RUNNER = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("firstword.devices.cpu._native", sys.argv[1])
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
import firstword.devices.cpu
firstword.devices.cpu._native = module
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def _tools():
    require(sys.platform == "linux" and shutil.which("g++") and shutil.which("cmake"), "g++, cmake")


def run(*command, **environment):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout.strip()


def test_kernels_and_runner_under_asan_and_ubsan(tmp_path):
    nanobind = run(sys.executable, "-m", "nanobind", "--cmake_dir")
    flags = "-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    settings = f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind}"
    # Kernels are written once, so one vector width stands for the others.
    settings += "-Dcompiler_has_avx512=OFF", "-Dcompiler_has_avxvnni=OFF"
    run("cmake", "-B", tmp_path, f"-DCMAKE_CXX_FLAGS={flags}", *settings)
    run("cmake", "--build", tmp_path, "--parallel", "2")
    [module] = tmp_path.glob("_native*.so")
    libraries = " ".join(
        run("g++", f"-print-file-name={n}") for n in ("libasan.so", "libstdc++.so")
    )
    names = "kernels", "bindings", "native_program", "runner"
    files = [f"tests/devices/test_{name}.py" for name in names]
    tests = *files, "-k", "not scalar"
    printed = run(
        *(
            sys.executable,
            "-c",
            RUNNER,
            module,
            "-qx",
            "--capture=sys",
            "-p",
            "no:cacheprovider",
            *tests,
        ),
        LD_PRELOAD=libraries,
        PYTEST_ADDOPTS="",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        ASAN_OPTIONS="detect_leaks=0",
    )
    assert " passed" in printed


def test_the_thread_pool_under_tsan(tmp_path):
    sources = "tests/native/pool_stress.cpp", "csrc/runtime/pool.cpp", "csrc/runtime/cpu.cpp"
    flags = "-std=c++20", "-O1", "-g1", "-fsanitize=thread", "-Icsrc", "-Wall", "-Wextra", "-Werror"
    run(
        "g++", *flags, "-ffunction-sections", "-Wl,--gc-sections", *sources, "-o", tmp_path / "pool"
    )
    # Older runtimes cannot cope with how widely newer kernels randomize addresses.
    assert run("setarch", platform.machine(), "-R", tmp_path / "pool") == ""
