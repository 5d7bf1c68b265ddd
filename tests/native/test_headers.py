"""Each line of cyext/*_abi.pxd, as a compile-time check against the vendor's own header."""

import re
import runpy
import subprocess
import sys

import pytest

from tests.native.support import CYEXT, FLAVOURS, compile_c, vendor
from tests.support import ROOT

FUNCTION = re.compile(r"    (.+?)\(\*(\w+)\)\((.*)\) noexcept nogil")
# A handle is an integer in one header and a pointer in the other. Both travel in the same register.
PRELUDE = """
#include <stddef.h>
#include <limits.h>
#define SAME(a, b) __builtin_types_compatible_p(a, b)
#define IS_WORD(type) (__builtin_classify_type((type)0) <= 5)
#define CHECK(condition) _Static_assert(condition, #condition);
"""


def checks(declarations, skip=()):
    """Raises on a line that it cannot turn into a check."""
    struct = None
    for line in declarations.splitlines():
        line = re.sub(r"\s*# .*", "", line).rstrip()
        if not line or set(re.findall(r"\w+", line)) & set(skip):
            continue
        if found := re.fullmatch(r"ctypedef struct (\w+):", line):
            struct, fields = found[1], []
        elif found := re.fullmatch(r"ctypedef (.+?)(\w+)", line):
            yield f"CHECK(sizeof({found[2]}) == sizeof({found[1]}) && IS_WORD({found[2]}))"
        elif found := FUNCTION.fullmatch(line):
            result, name, parameters = found.groups()
            yield f"#ifdef {name}\n#error {name} is a macro, and dlsym would find another function\n#endif"
            yield f"CHECK(SAME(__typeof__(&{name}), {result} (*)({parameters or 'void'})))"
        elif found := re.fullmatch(r"    (?:(\w+) =|#define (\w+)) (\S+)", line):
            yield f"CHECK({found[1] or found[2]} == {found[3]})"
        elif line.startswith("cdef "):
            struct = None
        elif line in ('    """', "    const unsigned int NCCL_API_MAGIC"):
            pass
        elif struct and (found := re.fullmatch(r"    [\w ]+ (\w+)(\[\d+\])?", line)):
            fields.append(f"{line};")
            ours, field = f"struct ours_{struct}_{len(fields)}", found[1]
            yield f"{ours} {{ {' '.join(fields)} }};"
            yield f"CHECK(offsetof({ours}, {field}) == offsetof({struct}, {field}))"
            yield f"CHECK(SAME(__typeof__((({ours} *)0)->{field}), __typeof__((({struct} *)0)->{field})))"
            if found[2]:  # These structs are passed by value, so nothing may follow.
                yield f"CHECK(sizeof({ours}) == sizeof({struct}))"
        else:
            raise ValueError(f"no check for: {line}")


def errors_against(header, declarations, skip=()):
    cuda = vendor("pypi/nvidia/cu13/include")
    hip = ["-D__HIP_PLATFORM_AMD__", "-isystem", vendor("pypi/triton/backends/amd/include")]
    preamble, flags = {
        "cuda": ("#include <cuda.h>", ["-isystem", cuda]),
        "hip": ("#include <hip/hip_runtime_api.h>", hip),
        # The headers that it includes need NVIDIA's compiler, and give us two types.
        "nccl": ("typedef struct CUstream_st *cudaStream_t; typedef struct CUevent_st *cudaEvent_t;", []),
        "rccl": ("#include <hip/hip_runtime_api.h>", hip),
    }[header]
    if header.endswith("ccl"):
        path = vendor(
            "pypi/nvidia/nccl/include/nccl.h" if header == "nccl" else "debian/usr/include/**/rccl.h"
        )
        preamble += "\n" + re.sub(r"#include [<\"](cuda|hip/).*", "", path.read_text())
    source = "\n".join([PRELUDE, preamble, *checks(declarations, skip)])
    result = compile_c("-fsyntax-only", "-w", *flags, "-x", "c", "-", source=source)
    return result.stderr if result.returncode else ""


def abi(name):
    return (CYEXT / f"{name}_abi.pxd").read_text()


@pytest.mark.parametrize(
    ("header", "name"),
    [("cuda", "cuda_driver"), ("hip", "hip_driver"), ("nccl", "cuda_collectives")],
)
def test_our_declarations_are_the_vendors(header, name):
    assert errors_against(header, abi(name)) == ""


def test_our_declarations_are_those_of_debians_rccl_as_far_as_it_goes():
    newer = ["ncclConfig_t", "size", "magic", "version", "blocking", "cgaClusterSize", "ncclInProgress"]
    newer += ["NCCL_CONFIG_UNDEF_INT", "NCCL_SHRINK_ABORT", "NCCL_API_MAGIC"]
    assert errors_against("rccl", abi("hip_collectives"), newer) == ""


def test_what_that_rccl_lacks_is_in_amds_current_bindings():
    """AMD ships these as Cython, so they are compared as text. They give no value for a macro."""
    theirs = vendor("pypi/rocm/bindings/cyrccl.pxd").read_text()
    theirs = re.sub(r"#.*", "", re.sub(r"ncclConfig_v\d+", "ncclConfig_t", theirs))
    ours = abi("hip_collectives")
    for _, name, parameters in FUNCTION.findall(ours):
        declared = re.search(rf"\b{name}\((.*?)\)", theirs)[1]
        types = [re.sub(r"\w+$", "", each).strip() for each in declared.split(",")]
        assert ", ".join(types) == parameters, name

    def words_after(text, heading):
        return text.partition(heading)[2].split()

    fields = ours.partition("struct ncclConfig_t:")[2].partition("\n\n")[0].split()
    assert fields and words_after(theirs, "struct ncclConfig_t:")[: len(fields)] == fields
    assert f"ncclInProgress = {words_after(theirs, 'enum ncclResult_t:').index('ncclInProgress')}\n" in ours


@pytest.mark.parametrize(
    ("header", "right", "wrong"),
    [
        ("hip", "hipEventCreateWithFlags", "hipEventCreate"),
        ("hip", "hipDrvGetErrorName", "hipGetErrorName"),
        ("cuda", "cuMemAlloc_v2", "cuMemAlloc"),
        ("cuda", "NOT_READY = 600", "NOT_READY = 601"),
        ("cuda", "reserved[64]", "reserved[32]"),
        ("cuda", "unsigned long long CUdeviceptr", "unsigned int CUdeviceptr"),
    ],
)
def test_a_wrong_declaration_is_caught(header, right, wrong):
    errors = errors_against(header, abi(f"{header}_driver").replace(right, wrong))
    assert re.search("static.assert|is a macro", errors)


@pytest.mark.parametrize(
    "name", [f"{each}_{part}" for each in FLAVOURS for part in ("driver", "collectives")]
)
def test_each_function_is_bound_to_its_own_name(name):
    bound = re.findall(
        r'^ +bind\w*\(library, &api\.(\w+), b"(\w+)"\)', (CYEXT / f"{name}.pyx").read_text(), re.M
    )
    declared = [
        found[2] for line in abi(name).splitlines() if "#" not in line and (found := FUNCTION.match(line))
    ]
    assert bound and bound == [(each, each) for each in declared]


def test_the_hip_flavour_is_not_stale():
    generated = runpy.run_path(str(CYEXT / "generate_hip.py"))["generated"]()
    present = {path: path.read_text() for path in CYEXT.glob("hip_*")}
    assert present == generated, "Run python cyext/generate_hip.py"
    assert not re.findall(r"\b(?:cu[A-Z]|CU|cuda[A-Z])\w*", "".join(present.values()))


def test_the_stubs_match_the_modules(tmp_path):
    modules = [
        f"otptorch.native.gpu.{each}_{part}" for each in FLAVOURS for part in ("driver", "collectives")
    ]
    # Without this, mypy would read all that otptorch/__init__.py imports.
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nmypy_path = {tmp_path}\n")
    stubs = tmp_path / "otptorch/native/gpu"
    stubs.mkdir(parents=True)
    for folder in (stubs, stubs.parent, stubs.parent.parent):
        (folder / "__init__.pyi").touch()
    for stub in (ROOT / "otptorch/native/gpu").glob("*.pyi"):
        (stubs / stub.name).write_text(stub.read_text())
    command = [sys.executable, "-P", "-m", "mypy.stubtest", "--mypy-config-file", "mypy.ini", *modules]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
