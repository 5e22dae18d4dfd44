"""Which calls reach the kernels, what the others get, and what bad calls are told."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support.table import CASES, each, each_kind
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fused_act
from fused_act import functional as ours
from fused_act._core.extension import native


class Subclass(torch.Tensor):
    pass


UNUSUAL = {
    "integer": lambda: torch.arange(-3, 3),
    "bool": lambda: torch.tensor([True, False]),
    "complex": lambda: torch.randn(4, dtype=torch.complex64),
    "sparse": lambda: torch.randn(3, 3).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor(
        [torch.randn(2, 3), torch.randn(4, 3)], layout=torch.jagged
    ),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(5), 0.1, 3, torch.quint8),
    "meta": lambda: torch.empty(3, 4, device="meta"),
    "float8": lambda: torch.randn(4).to(torch.float8_e4m3fn),
    "subclass": lambda: torch.randn(4).as_subclass(Subclass),
}


def run_python(code, cwd=None, **environment):
    command = [sys.executable, "-c", code]
    result = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


def used_kernels(function):
    return function(torch.randn(4, requires_grad=True)).grad_fn.name() == "FusedActBackward"


@pytest.mark.filterwarnings("ignore::UserWarning")
@each("name", ["relu", "leaky_relu", "sigmoid", "tanh", "gelu", "threshold"])
@each("kind", list(UNUSUAL))
def test_unusual_inputs_get_torchs_result_or_error(name, kind):
    x = UNUSUAL[kind]()
    try:
        expected = CASES[name].theirs(x)
    except (RuntimeError, NotImplementedError) as error:
        with pytest.raises(type(error)):
            CASES[name].ours(x)
    else:
        actual = CASES[name].ours(x)
        assert type(actual) is type(expected)
        if kind == "nested":
            actual, expected = actual.values(), expected.values()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    with fused_act.backend("cpp"), pytest.raises(RuntimeError, match="'cpp' back end cannot serve"):
        CASES[name].ours(x)


def test_an_integer_input_keeps_torchs_promotion_with_keywords():
    x = torch.arange(-2, 2)
    torch.testing.assert_close(ours.relu(x, bias=x), 2 * x.relu())
    torch.testing.assert_close(ours.relu(x, residual=torch.full((4,), 0.5)), (x + 0.5).relu())


@each(
    "keywords, error, message",
    [
        ({"bias": torch.ones(4)}, ValueError, "bias has 4 elements, but the input has 3"),
        ({"bias": torch.ones(1, 3)}, ValueError, r"bias must have 1 dimension, got shape \(1, 3\)"),
        ({"bias": torch.ones(3), "bias_dim": 2}, IndexError, "bias_dim 2 .* 2 dimensions"),
        (
            {"bias": torch.ones(3, device="meta")},
            ValueError,
            "bias is on meta, but input is on cpu",
        ),
        ({"bias": 1.0}, TypeError, "bias must be a tensor, got float"),
        ({"residual": torch.ones(2)}, ValueError, r"residual of shape \(2,\) .* \(2, 3\)"),
        ({"gate": torch.ones(5, 2, 3)}, ValueError, r"gate of shape \(5, 2, 3\) .* \(2, 3\)"),
        ({"gain": torch.ones(())}, TypeError, "gain must be a number, got Tensor"),
        ({"gain": "2"}, TypeError, "gain must be a number, got str"),
        ({"clamp": -1}, ValueError, "clamp must be at least 0, got -1"),
        ({"gian": 2}, TypeError, "gian"),
    ],
)
@each("backend", ["auto", "cpp", "torch"])
def test_a_bad_argument_is_named_and_nothing_is_written(backend, keywords, error, message):
    x = -torch.ones(2, 3)
    with fused_act.backend(backend), pytest.raises(error, match=message):
        ours.relu(x, inplace=True, **keywords)
    assert x.eq(-1).all()
    assert x._version == 0


def test_other_bad_calls():
    x = torch.ones(2, 3)
    for call, error, message in [
        (lambda: ours.relu([1.0]), TypeError, "input must be a tensor, got list"),
        (lambda: ours.relu(None), TypeError, "input must be a tensor, got NoneType"),
        (lambda: ours.relu(torch.ones(()), bias=torch.ones(1)), IndexError, "bias_dim -1"),
        (lambda: ours.leaky_relu(x, "steep"), TypeError, "negative_slope"),
        (lambda: ours.gelu(x, "erf"), RuntimeError, "approximate .* 'erf'"),
        (lambda: ours.glu(x), RuntimeError, "must be even, got 3"),
        (lambda: ours.glu(x, 0, "swish"), ValueError, "activation must be .* got 'swish'"),
        (lambda: ours.glu(x, 5), IndexError, "out of range"),
        (lambda: ours.gated_tanh(x, None), TypeError, "gate must be a tensor"),
        (lambda: ours.softmax(None, 0), (TypeError, AttributeError), "NoneType"),
        (lambda: fused_act.backend("cuda"), ValueError, "backend must be one of .* 'cuda'"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_numpy_scalars_reach_the_kernels():
    assert used_kernels(lambda x: ours.leaky_relu(x, np.float32(0.5), gain=np.int64(2)))


def test_a_default_device_keeps_the_kernels():
    with torch.device("cpu"):
        assert used_kernels(ours.relu)


@each(
    "base, method",
    [(TorchFunctionMode, "__torch_function__"), (TorchDispatchMode, "__torch_dispatch__")],
)
def test_modes_see_plain_ops(base, method):
    seen = []

    def intercept(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **(kwargs or {}))

    x = torch.randn(3)
    with type("Mode", (base,), {method: intercept})():
        ours.tanh(x)
    assert any("tanh" in name for name in seen)


def test_a_choice_of_back_end_can_be_entered_again():
    plain = fused_act.backend("torch")
    for _ in range(2):
        with plain, plain:
            assert not used_kernels(ours.relu)
        assert used_kernels(ours.relu)


def test_the_choice_of_back_end_nests_and_stays_in_its_thread():
    elsewhere = []
    with fused_act.backend("torch"):
        with fused_act.backend("cpp"):
            assert used_kernels(ours.relu)
        assert not used_kernels(ours.relu)
        thread = threading.Thread(target=lambda: elsewhere.append(used_kernels(ours.relu)))
        thread.start()
        thread.join()
    assert elsewhere == [True]
    assert used_kernels(ours.relu)


@each_kind
def test_calls_from_several_threads_stay_right(name):
    x, bias = torch.randn(64, 1000, requires_grad=True), torch.randn(1000, requires_grad=True)

    def gradients():
        return torch.autograd.grad(CASES[name].ours(x, bias=bias).square().sum(), (x, bias))

    results = []
    threads = [
        threading.Thread(target=lambda: results.extend(gradients() for _ in range(10)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [gradients()] * 40, rtol=0, atol=0)


def test_import_is_light_and_follows_torchs_instruction_set():
    code = """
import sys, torch, fused_act
print(fused_act._core.extension.native.instruction_set(), torch.cuda.is_initialized())
heavy = {"triton", "matplotlib", "torch._dynamo", "torch.utils.cpp_extension"}
print(sorted(heavy & set(sys.modules)))
"""
    assert run_python(code, ATEN_CPU_CAPABILITY="default").stdout == "portable False\n[]\n"
    capability = torch.backends.cpu.get_cpu_capability()
    assert native.instruction_set() == {"AVX2": "avx2", "AVX512": "avx512"}.get(
        capability, "portable"
    )


@each(
    "stamp, cause",
    [
        (None, "has not been built"),
        ("1.0", "built for torch 1.0"),
        (torch.__version__, "failed to load"),
    ],
)
def test_without_the_extension_calls_are_right_and_warn_once(tmp_path, stamp, cause):
    package = tmp_path / "fused_act"
    shutil.copytree(Path(fused_act.__file__).parent, package, ignore=shutil.ignore_patterns("_C*"))
    (package / "_C.so").write_text("not a library")
    if stamp:
        (package / "_C.torch_version").write_text(stamp)
    code = """
import pytest, torch, warnings, fused_act
warnings.simplefilter("always")
x = torch.randn(2, 5, requires_grad=True)
assert torch.equal(fused_act.nn.ReLU()(x), x.relu())
assert torch.equal(fused_act.autograd.TanhFunction.apply(x), x.tanh())
model = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.ReLU())
assert torch.equal(model(x), fused_act.convert(model, x)(x))
with fused_act.backend("cpp"), pytest.raises(RuntimeError, match="extension is unavailable"):
    fused_act.functional.relu(x)
"""
    warnings = run_python(code, cwd=tmp_path).stderr
    assert warnings.count("fused_act's extension is unavailable") == 1
    assert cause in warnings
    assert "--no-cache-dir" in warnings


def test_a_hundred_thousand_calls_leak_nothing():
    code = """
import resource, torch
from fused_act import autograd, functional as ours

x, bias = torch.randn(4, 16, requires_grad=True), torch.randn(16, requires_grad=True)

def peak_after(calls):
    for step in range(calls // 25):
        y = x
        for _ in range(5):
            y = ours.softmax(ours.leaky_relu(y, bias=bias, dropout=0.1), 1)
            y = ours.batch_norm_act(y, None, None, bias, bias, True, residual=x)
            y = ours.silu(autograd.TanhFunction.apply(y), gate=x[0])
        torch.autograd.grad(y.sum(), (x, bias), create_graph=step % 20 == 0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

print(peak_after(5_000), peak_after(100_000))
"""
    warm, later = map(int, run_python(code).stdout.split())
    assert later - warm < 1024  # KiB, or 10 bytes a call.
