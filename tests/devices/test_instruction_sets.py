"""Every instruction set equals the scalar path, also those that this machine lacks."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from firstword import OptionError
from firstword.devices.cpu import isa
from support.commands import require

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RUNTIME = [ROOT / f"csrc/runtime/{name}.cpp" for name in ("cpu", "sampler", "self_check")]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
HOST = platform.machine()
BUILDS = {
    "avx512 on SIMDe": ("x86_64", "emulated.h", [*AVX2, "-DFW_512", "-DFW_VNNI"]),
    "avx512bw on SIMDe": ("x86_64", "emulated.h", [*AVX2, "-DFW_512"]),
    "avxvnni on SIMDe": ("x86_64", "emulated.h", [*AVX2, "-DFW_VNNI"]),
    "avx2": ("x86_64", "simd/avx2.h", AVX2),
    "neon": ("aarch64", "simd/neon.h", ["-march=armv8.2-a+dotprod"]),
    "scalar": (HOST, "simd/scalar.h", ["-DFW_SCALAR"]),
}
# Those that run here are compared natively, by the start-up check and by the other tests.
if not os.environ.get("EMULATE_ALL"):
    NATIVE = isa.runnable_isas().keys() - {"scalar"}
    BUILDS = {name: build for name, build in BUILDS.items() if name.split()[0] not in NATIVE}


def digest(folder, architecture, header, flags):
    program = folder / "digest"
    compile_it = [f"{architecture}-linux-gnu-g++", "-std=c++20", "-Og", "-ffp-contract=off"]
    compile_it += ["-static", "-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-o", program, *flags]
    compile_it += [f"-I{ROOT}/csrc", f"-I{ROOT}/tests/native", "-idirafter", "/usr/include"]
    compile_it += ["-DFW_QUICK_BUILD"]
    compile_it += ["-DFW_ISA=tested", '-DFW_ISA_NAME=""', f'-DFW_ISA_HEADER="{header}"']
    # The linker drops CPU detection, which names the instruction sets that are left out here.
    compile_it += ["-ffunction-sections", "-Wl,--gc-sections", *RUNTIME]
    compile_it += [ROOT / "csrc/kernels/table.cpp", ROOT / "tests/native/digest.cpp"]
    subprocess.run(compile_it, check=True)
    emulator = [] if architecture == HOST else [f"qemu-{architecture}", "-cpu", "max"]
    return subprocess.check_output([*emulator, program], text=True)


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    other = "aarch64" if HOST == "x86_64" else "x86_64"
    tools = shutil.which(f"{other}-linux-gnu-g++"), shutil.which(f"qemu-{other}")
    present = sys.platform == "linux" and all(tools) and Path("/usr/include/simde").exists()
    require(present, "a cross compiler, qemu-user and SIMDe, as .ci/run installs them")
    with ThreadPoolExecutor(2) as pool:
        return {
            name: pool.submit(digest, tmp_path_factory.mktemp("build"), *build)
            for name, build in BUILDS.items()
        }


@pytest.mark.parametrize("name", [name for name in BUILDS if name != "scalar"])
def test_it_equals_scalar(digests, name):
    assert digests[name].result() == digests["scalar"].result() != "0" * 16 + "\n"


def test_the_start_up_check_passes_here():
    assert len({each.digest() for each in isa.runnable_isas().values()}) == 1


def test_a_path_that_fails_the_check_is_passed_over(monkeypatch, caplog):
    fastest, second, *_ = isa.runnable_isas()
    monkeypatch.setattr(isa, "_digest", lambda name: name == fastest)
    assert isa.choose_isa().name == second
    assert f"The {fastest} kernels give wrong results" in caplog.text


def test_an_unknown_override_is_refused(monkeypatch):
    monkeypatch.setenv("FIRSTWORD_ISA", "mmx")
    with pytest.raises(OptionError, match="scalar"):
        isa.choose_isa()
