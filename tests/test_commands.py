"""The command line, the example, and the code in the manual."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.table import each

from fused_act._cli import diagnostics
from fused_act._cli.cases import LAYOUTS, MODES, Case, measure
from fused_act._cli.patterns import PATTERNS, has_mode
from fused_act._core import timing

ROOT = Path(__file__).parents[1]


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def test_info(capsys):
    assert diagnostics.info() == 0
    assert re.search(r"back ends +cpp on cpu", capsys.readouterr().out)


def test_check_passes_and_can_fail(capsys, monkeypatch):
    monkeypatch.setattr(diagnostics, "usable_backends", lambda: [("cpp", "cpu")])
    assert diagnostics.check() == 0
    monkeypatch.setattr(diagnostics, "_CHECKED", {"wrong": lambda x, bias, other: x * x.detach()})
    assert diagnostics.check() == 1
    assert "FAILED" in capsys.readouterr().out


def test_bench(tmp_path):
    options = (
        "--activation relu --shape 64x128 --dtype bfloat16 --device cpu --backend cpp --seconds 0"
    )
    result = python("-m", "fused_act", "bench", *options.split(), "--json", tmp_path / "out.json")
    assert re.search(r"relu +64x128 +bfloat16 .*x .*% +1024 +16384", result.stdout), result.stderr
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["against_eager"] == pytest.approx(
        row["seconds"]["eager"] / row["seconds"]["ours"], 1e-4
    )
    refused = python("-m", "fused_act", "bench", "--activation", "gelu", "--interface", "autograd")
    assert refused.returncode == 2
    assert "gelu is timed through nn, functional only" in refused.stderr


def test_bench_keeps_its_threads_if_the_user_has_pinned_them(tmp_path, monkeypatch):
    threads = int(python("-c", "import torch; print(torch.get_num_threads())").stdout)
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    options = "--activation relu --shape 64x128 --device cpu --seconds 0"
    python("-m", "fused_act", "bench", *options.split(), "--json", tmp_path / "out.json")
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert row["threads"] == threads


def test_every_benchmark_case_checks_its_own_result(monkeypatch):
    monkeypatch.setattr("fused_act._core.timing._TURN_SECONDS", 0)
    cases = [
        Case(name, (40, 6, 5, 4), interface=interface)
        for name in PATTERNS
        for interface in PATTERNS[name].interfaces
    ]
    cases += [
        Case("silu", (40, 6, 5, 4), mode=mode, layout=layout)
        for mode in MODES
        for layout in LAYOUTS
    ]
    cases += [
        Case(name, (40, 6, 5, 4), mode=mode)
        for name in PATTERNS
        for mode in MODES[1:]
        if has_mode(name, mode)
    ]
    cases.append(Case("group_norm_silu", (40, 1024), "bfloat16", mode="double_backward"))
    cases.append(Case("softmax", (40, 200), layout="expanded_grad"))
    assert all(measure(case, 0)["gb_per_second"] > 0 for case in cases)
    monkeypatch.setitem(PATTERNS["relu"].interfaces, "nn", abs)
    with pytest.raises(AssertionError, match="differs from eager"):
        measure(Case("relu", (40, 200)), 0)


def test_a_change_of_pace_within_one_round_does_not_move_the_ratio():
    medians = timing._paired_medians({"a": [1, 1, 1, 3, 3], "b": [2, 2, 6, 6, 6]})
    assert medians["b"] / medians["a"] == pytest.approx(2)


def test_the_benchmarks_converted_patterns_are_fused():
    converted = [name for name in PATTERNS if "convert" in PATTERNS[name].interfaces]
    assert len(converted) >= 6
    for name in converted:
        arguments, _ = Case(name, (512, 512)).tensors()
        node = PATTERNS[name].interfaces["convert"](*arguments).grad_fn
        assert node.name().startswith("Fused")
        earlier = {before.name() for before, _ in node.next_functions if before}
        assert earlier <= {"torch::autograd::AccumulateGrad", "CloneBackward0"}


@pytest.mark.slow
def test_the_digits_example(tmp_path):
    pytest.importorskip("sklearn")
    result = python(ROOT / "examples" / "diagnose_digits.py", tmp_path)
    assert result.returncode == 0, result.stderr
    _, *sections = re.split(r": ([\d.]+)% of held-out digits are right", result.stdout)
    sigmoid, relu, leaky = zip(map(float, sections[::2]), sections[1::2], strict=True)
    assert sigmoid[0] < 20 and "vanishing:" in sigmoid[1]
    assert relu[0] < 50 and "dying:" in relu[1]
    assert leaky[0] >= 95 and "No problems found" in leaky[1]
    assert len(list(tmp_path.glob("*.png"))) == 3


@each("page", ["README.md", "docs/api.md", "docs/convert.md", "docs/monitor.md"])
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks:
        exec(block, namespace)
