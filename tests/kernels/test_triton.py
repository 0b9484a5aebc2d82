"""What can be known of the Triton kernels without a GPU."""

import importlib
import re

import pytest
from triton.language import bfloat16, float16, float32

from tests.launching import python
from zerograph.sharding.backend_traits import GRADIENT_FORMAT, WEIGHT_FORMAT


@pytest.mark.processes
def test_each_kernel_equals_its_torch_version_in_the_interpreter():
    environment = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    assert "passed" in python("-m", "tests.kernels.checks", "cpu", **environment)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("name", "pointers", "constants"),
    [
        ("accumulate", ["i64"], {"BUCKET": float32, "TERM": bfloat16, "OVERWRITE": False}),
        ("accumulate", ["i64"], {"BUCKET": float16, "TERM": float32, "OVERWRITE": True}),
        ("norm", ["i64", "fp64"], {"VALUES": bfloat16, "stride": 1024}),
        ("adamw", ["i64", *["fp32"] * 3], {"GRADIENT": bfloat16, "COPY": bfloat16}),
        ("adamw", ["i64", *["fp32"] * 3], {"GRADIENT": float32, "COPY": None}),
    ],
)
def test_each_kernel_compiles_to_wide_loads_with_64_bit_indices(
    tmp_path, monkeypatch, architecture, name, pointers, constants
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = importlib.import_module(f"zerograph.kernels.{name}_triton")
    constants = {**constants, "ALIGNED": True, "BLOCK": module.BLOCK}
    code = compile_for(architecture, module, module.kernel, pointers, "fp32", constants)
    # The tensors' elements are read under a mask, and the table and the scalars without one.
    accesses = re.findall(r"@%p\d+ ((?:ld|st)\.global\S*)", code["ptx"])
    narrow = [each for each in accesses if ".v4." not in each and ".v2.b64" not in each]
    assert accesses and narrow == ["st.global.b64"] * (name == "norm")
    offsets = re.findall(r"tt\.addptr .*, tensor<\d+x(i\d+)>", code["ttir"])
    assert set(offsets) == {"i64"}


@pytest.mark.parametrize(("architecture", "code"), [(80, WEIGHT_FORMAT), (90, GRADIENT_FORMAT)])
@pytest.mark.parametrize("name", ["encode", "decode"])
def test_the_quantizing_kernels_compile_with_64_bit_indices(
    tmp_path, monkeypatch, architecture, code, name
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = importlib.import_module("zerograph.kernels.quantize_triton")
    constants = {"BITS": code.bits, "BLOCK": code.block, "GROUP": module.ELEMENTS // code.block}
    constants |= {"SMALLEST": module.SMALLEST} if name == "encode" else {"TERMS": 2}
    pointers = ["bf16", "u8", "fp32"]
    built = compile_for(architecture, module, getattr(module, name), pointers, "i32", constants)
    # What is added in 32 bits is a place within one block.
    programs = re.findall(r"(%\w+) = tt\.get_program_id", built["ttir"])
    assert len(programs) == 2
    for executor in programs:
        (use,) = re.findall(rf"= (\S+) {executor}\b", built["ttir"])
        assert use == "arith.extsi"


@pytest.mark.parametrize(("architecture", "capped"), [(80, False), (90, True)])
def test_the_loss_compiles(tmp_path, monkeypatch, architecture, capped):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = importlib.import_module("zerograph.kernels.cross_entropy_triton")
    constants = {"classes": 128256, "CAPPED": capped, "BLOCK": module.BLOCK}
    pointers = ["bf16", "bf16", "i64", "fp32"]
    code = compile_for(architecture, module, module.kernel, pointers, "fp32", constants)
    assert "st.global.v4" in code["ptx"]


def compile_for(architecture, module, kernel, pointers, scalars, constants):
    """Check that the kernel builds, and return its code."""
    import triton
    from triton.backends.compiler import GPUTarget

    signature = dict.fromkeys(kernel.arg_names, scalars) | dict.fromkeys(constants, "constexpr")
    signature |= {arg: f"*{kind}" for arg, kind in zip(kernel.arg_names, pointers, strict=False)}
    aligned = range(len(pointers))
    source = triton.compiler.ASTSource(
        kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned}
    )
    code = triton.compile(source, GPUTarget("cuda", architecture, 32), module.OPTIONS).asm
    assert code["cubin"] and f".target sm_{architecture}" in code["ptx"]
    return code
