"""Shapes and strides, of every operand and of the upstream gradient."""

import ctypes
import mmap
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.table import (
    CASES,
    assert_identical,
    assert_matches,
    each,
    each_kind,
    formula,
    grid,
    keep_of,
)

from fused_act import functional as ours

LAYOUTS = {
    "empty": lambda: grid(3, 0, 2),
    "0-d": grid,
    "odd": lambda: grid(2051),
    "offset": lambda: grid(103)[3:],
    "transposed": lambda: grid(9, 20).T,
    "channels_last": lambda: grid(2, 7, 7, 3).permute(0, 3, 1, 2),
    "sliced": lambda: grid(6, 40)[:, ::2],
    "chunked": lambda: grid(9, 128).chunk(2, 1)[1],
    "chunked_odd": lambda: grid(50, 3 * 19).chunk(3, 1)[1],
    "chunked_wide": lambda: grid(3, 2 * 2100).chunk(2, 1)[0],
    "cropped": lambda: grid(3, 20, 24)[:, 2:, 4:],
    "stepped_image": lambda: grid(2, 3, 10, 70)[:, 1:, ::2, ::2],
    "expanded_planes": lambda: grid(3, 4, 1, 1).expand(3, 4, 6, 7),
    "expanded_rows": lambda: grid(24).expand(5, 24),
    "expanded_scalar": lambda: grid().expand(7, 301),
    "overlapping": lambda: grid(60).unfold(0, 20, 3),
}


@each_kind
@each("layout", list(LAYOUTS))
def test_input_layouts(target, name, layout):
    x = LAYOUTS[layout]()
    y, _ = assert_matches(CASES[name].ours, CASES[name].theirs, [x], rounded_slope=name == "tanh")
    assert y.stride() == torch.empty_like(x).stride()


@each("layout", list(LAYOUTS))
def test_gradient_and_operand_layouts(target, layout):
    other = LAYOUTS[layout]()
    x = grid(*other.shape)
    assert_matches(ours.relu, torch.relu, [x], other)
    y, *_ = assert_matches(
        lambda x, other: ours.silu(x, residual=other, gate=other),
        lambda x, other: formula("silu", x, residual=other, gate=other),
        [x, other],
        other,
    )
    assert y.stride() == x.stride()


@each("layout", [name for name in LAYOUTS if not name.startswith(("expanded", "overlapping"))])
def test_in_place_writes_the_view_and_nothing_else(target, layout):
    x = LAYOUTS[layout]()
    storage = x.as_strided((x.untyped_storage().nbytes() // 4,), (1,), 0)
    expected = storage.clone()
    expected.as_strided(x.shape, x.stride(), x.storage_offset()).relu_().mul_(2)
    assert ours.relu(x, inplace=True, gain=2) is x
    assert_identical(storage, expected)


@each("width", [288, 300, 2100])
@each("bias_dim", [0, 1])
@pytest.mark.thinned(2)
def test_long_strided_rows_with_every_operand(target, width, bias_dim):
    x, gate = grid(9, 2 * width).chunk(2, 1)
    bias = grid(x.size(bias_dim))
    keep = keep_of(x, 0.25)
    assert_matches(
        lambda x, gate, bias: ours.silu(x, bias=bias, bias_dim=bias_dim, gate=gate, dropout=0.25),
        lambda x, gate, bias: formula("silu", x, bias, bias_dim, gate=gate, keep=keep),
        [x, gate, bias],
        grad=keep.float(),
    )


@each("width", [1, 3, 7, 16, 27, 64, 100, 1100])
@each("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_strided_rows_of_any_length(target, width, dtype):
    rows = (3000 if target.is_emulated or target.name == "triton" else 50_000) // width + 1
    x, other = grid(rows, 2 * width, dtype=dtype).chunk(2, 1)
    assert_matches(ours.relu, torch.relu, [x], other)
    assert_matches(
        lambda x, other: ours.relu(x, residual=other),
        lambda x, other: formula("relu", x, residual=other),
        [x, other],
    )
    with torch.no_grad():
        assert_identical(ours.relu(other), other.relu())


@each("width", [33, 100, 220, 2047, 5001])
@each("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.thinned(3)
def test_an_odd_row_takes_each_element_once(target, width, dtype):
    packed = grid(3 if target.is_emulated else 40_000 // width, 2 * width, dtype=dtype)
    assert_matches(
        lambda x: ours.glu(x, 1, "silu"),
        lambda x: formula("silu", x[:, width:], gate=x[:, :width]),
        [packed],
    )
    expected = torch.cat([packed[:, :width].relu() * 2, packed[:, width:]], 1)
    assert_identical(ours.relu(packed[:, :width], gain=2), expected[:, :width])
    ours.relu(packed[:, :width], inplace=True, gain=2)
    assert_identical(packed, expected)


@pytest.mark.only_on("portable", "avx2", "avx512")
@each("width", [64, 220])
def test_short_strided_rows_of_a_tensor_large_enough_to_prefetch(target, width):
    x, other = grid((1 << 20) // width + 1, 2 * width).chunk(2, 1)
    assert_matches(lambda x, gate: ours.relu(x, gate=gate), lambda x, g: x.relu() * g, [x, other])


@pytest.mark.only_on("portable", "avx2", "avx512")
@each("width", [150, 600, 1001, 11008, 20001])
@each("size", [1 << 17, 1 << 20])
@each("beyond", [0, 5])
def test_rows_of_many_channels(target, width, size, beyond):
    x, residual = grid(2, size // width + 1, width + beyond)[..., :width]
    assert_matches(
        lambda x, b, r: ours.leaky_relu(x, bias=b, residual=r),
        lambda x, b, r: formula("leaky_relu", x, b, residual=r),
        [x, grid(width), residual],
    )
    assert_matches(
        lambda x, w, b: ours.batch_norm_act(x, None, None, w, b, True, activation="silu"),
        lambda x, w, b: F.silu(F.batch_norm(x, None, None, w, b, True)),
        [x, grid(width), grid(width)],
        slack=4,
    )


@pytest.mark.only_on("portable", "avx2", "avx512")
@each("shape", [(3, 20001), (31, 4099), (100, 2053), (5, 7, 301)])
@each("dtype", [torch.float32, torch.float64])
def test_rows_that_start_inside_a_mask_byte(target, shape, dtype):
    x, bias = grid(*shape, dtype=dtype), grid(shape[1], dtype=dtype)
    options = {"bias_dim": 1, "clamp": 1.3}
    assert_matches(
        lambda x, b: ours.leaky_relu(x, bias=b, **options),
        lambda x, b: formula("leaky_relu", x, b, **options),
        [x, bias],
    )


def between_unreadable_pages(count):
    """At least `count` floats."""
    pages = -(-4 * count // mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), dtype=torch.float32)
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    guards = [memory.data_ptr() + page * mmap.PAGESIZE for page in (0, pages + 1)]
    assert [protect(guard, mmap.PAGESIZE, 0) for guard in guards] == [0, 0]
    return memory[mmap.PAGESIZE // 4 : -mmap.PAGESIZE // 4].normal_()


@pytest.mark.kernels
@each("width", [2, 7, 17, 100, 200])
@each("stride_beyond_width", [1, 40, -1])
def test_no_read_passes_either_end_of_a_strided_tensor(target, width, stride_beyond_width):
    if torch.empty(0).is_cuda:
        pytest.skip("compute-sanitizer checks this on a GPU")
    memory = between_unreadable_pages(128 * 240)
    stride = width + stride_beyond_width
    for rows in (32, 127):
        last_offset = len(memory) - (rows - 1) * stride - width
        for offset in (0, last_offset):
            x = memory[offset:].as_strided((rows, width), (stride, 1))
            assert_identical(ours.relu(x), x.relu())
            assert_identical(ours.relu(x, residual=x), (x + x).relu())
            assert_identical(ours.relu(x, gate=x), x.relu() * x)


def test_an_empty_input_gives_a_zero_bias_gradient(target):
    function = partial(ours.gelu, dropout=0.5)
    assert_matches(
        lambda x, b: function(x, bias=b), partial(formula, "gelu"), [grid(0, 4), grid(4)]
    )


@each_kind
def test_lazy_tensors(target, name):
    case, x = CASES[name], grid(40)
    negated, zeros = torch._neg_view(x), torch._efficientzerotensor(40, device=x.device)
    assert_matches(case.ours, case.theirs, [negated])
    assert_matches(case.ours, case.theirs, [x], negated)
    assert_matches(case.ours, case.theirs, [x], zeros)
    torch.testing.assert_close(case.ours(zeros, bias=negated), case.theirs(-x))
    torch.testing.assert_close(case.ours(x, gate=negated, residual=zeros), case.theirs(x) * -x)
    expected = case.theirs(-x)
    torch.testing.assert_close(case.ours(negated, inplace=True), expected)


@st.composite
def strided(draw, shape):
    """Any dimension order, with padding, steps and an offset."""
    order = draw(st.permutations(range(len(shape))))
    strides, extent = [0] * len(shape), 1
    for dim in order:
        strides[dim] = extent * draw(st.sampled_from([1, 1, 1, 1, 2]))
        extent = strides[dim] * shape[dim] + draw(st.sampled_from([0, 0, 0, 0, 3, 8]))
    return strides, draw(st.sampled_from([0, 0, 1, 8])), extent


@pytest.mark.kernels
def test_random_shapes_and_strides(target):
    sizes = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 33, 49, 64, 260])
    limit, examples = (
        (4000, 15) if target.is_emulated else (200_000, 30 if target.name == "triton" else 150)
    )
    shapes = st.lists(sizes, min_size=1, max_size=4).filter(lambda s: torch.Size(s).numel() < limit)

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data(), shapes, st.sampled_from(["leaky_relu", "silu"]))
    def check(data, shape, name):
        dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
        bias_dim = data.draw(st.integers(0, len(shape) - 1))
        shared = data.draw(strided(shape))

        def tensor():
            strides, offset, extent = data.draw(st.one_of(st.just(shared), strided(shape)))
            return grid(offset + extent, dtype=dtype).as_strided(shape, strides, offset)

        x = tensor()
        y, *_ = assert_matches(
            lambda x, b, r: CASES[name].ours(x, bias=b, bias_dim=bias_dim, residual=r),
            lambda x, b, r: formula(name, x, b, bias_dim, r),
            [x, grid(shape[bias_dim], dtype=dtype), tensor()],
            tensor(),
            slack=4,
        )
        assert y.stride() == torch.empty_like(x).stride()

    check()
