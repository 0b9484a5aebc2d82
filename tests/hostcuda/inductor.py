"""Has Inductor write its code for sm_90, and runs the FX graph in place of that code.

So all of Inductor's passes run, and `sources` shows the buffers and kernels that a GPU would get.
"""

import contextlib
import copy
from unittest import mock

import torch
import triton
from torch._inductor import compile_fx, config, graph
from triton.backends.compiler import GPUTarget

sources = []

_compile = compile_fx.compile_fx_inner


class _Written(BaseException):
    """Ends a compilation before it builds the kernels."""


def _write_only(lowering):
    sources.append(lowering.codegen()[0].value)
    raise _Written


def _compile_for_the_device(module, inputs, **options):
    # Inductor rewrites its graph.
    twin = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    with contextlib.suppress(_Written):
        _compile(module, inputs, **options)

    def run(arguments):
        # The interpreter drops each value at its last use, as generated code does.
        return torch.fx.Interpreter(twin).boxed_run(arguments)

    run._boxed_call = True
    return run


def install():
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target))
    config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    config.compile_threads = 1
    # Both would time kernels on the device.
    config.shape_padding = config.triton.autotune_pointwise = False
    graph.GraphLowering.compile_to_module = _write_only
    compile_fx.compile_fx_inner = _compile_for_the_device
    # `torch.compile` has the original as the default of an argument.
    defaults = compile_fx.compile_fx.__defaults__
    compile_fx.compile_fx.__defaults__ = (_compile_for_the_device, *defaults[1:])
