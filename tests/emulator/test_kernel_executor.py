"""The executor's own checks, on small kernels of which many are wrong on purpose."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from packaging.version import Version

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from .faults import LostVariable, OutOfBounds, Race, Unsupported  # noqa: E402
from .kernels import kernel as kernel_module  # noqa: E402
from .kernels import launching_at_once  # noqa: E402
from .kernels.carries import CheckingGenerator  # noqa: E402

pytestmark = pytest.mark.no_gpu


@pytest.fixture(autouse=True)
def executor():
    with launching_at_once():
        yield


@triton.jit(do_not_specialize=["read_shift", "write_shift", "write_stride"])
def copy(source, destination, read_shift, write_shift, write_stride):
    """Each program copies four elements. With shifts of 0 and a stride of 4, it is right."""
    lanes = tl.arange(0, 4)
    values = tl.load(source + 4 * tl.program_id(0) + lanes + read_shift)
    tl.store(destination + write_stride * tl.program_id(0) + lanes + write_shift, values)


def test_a_run_says_which_arguments_it_read_and_wrote():
    source, destination = torch.arange(8.0), torch.zeros(8)
    kernel = copy[(2,)](source, destination, 0, 0, 4).kernel
    assert torch.equal(destination, source)
    assert (kernel.loads, kernel.stores) == ({0}, {1})
    assert kernel.writable == [1]


@pytest.mark.parametrize(
    ("read_shift", "write_shift", "message"),
    [
        (1, 0, r"copy \(test_kernel_executor.py:\d+\) reads element 8 of `source`, which has 8"),
        (-1, 0, "reads element -1 of `source`"),
        (0, 1, "writes element 8 of `destination`"),
        (0, -8, "writes element -8 of `destination`"),
    ],
)
def test_an_access_outside_its_tensor_is_a_fault_even_within_the_storage(read_shift, write_shift, message):
    storage = torch.arange(32.0)
    with pytest.raises(OutOfBounds, match=message):
        copy[(2,)](storage[8:16], storage[16:24], read_shift, write_shift, 4)
    assert torch.equal(storage, torch.arange(32.0))


def test_a_pointer_chosen_lane_by_lane_keeps_its_own_bounds():
    @triton.jit
    def interleave(even, odd, out):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes, tl.load(tl.where(lanes % 2 == 0, even + lanes, odd + lanes)))

    out = torch.zeros(4)
    interleave[(1,)](torch.ones(3), torch.full((4,), 2.0), out)
    assert out.tolist() == [1, 2, 1, 2]
    with pytest.raises(OutOfBounds, match="element 3 of `odd`"):
        interleave[(1,)](torch.ones(4), torch.ones(3), out)


@pytest.mark.parametrize("lanes_at_once", [4, 1024], ids=["one at a time", "together"])
def test_programs_may_write_one_element_only_if_they_agree(lanes_at_once, monkeypatch):
    monkeypatch.setattr(kernel_module, "LANES_AT_ONCE", lanes_at_once)
    copy.device_caches.clear()
    copy[(2,)](torch.ones(8), torch.zeros(8), 0, 0, 3)
    with pytest.raises(Race, match="element 3 of `destination`"):
        copy[(2,)](torch.arange(8.0), torch.zeros(8), 0, 0, 3)
    copy.device_caches.clear()


def test_lanes_of_one_program_race_too():
    @triton.jit
    def collide(out):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes // 2, lanes)

    with pytest.raises(Race, match="different values to element 0 of `out`"):
        collide[(1,)](torch.zeros(2, dtype=torch.int32))


def test_reading_what_another_program_writes_is_a_race_through_any_argument():
    values = torch.arange(12.0)
    copy[(2,)](values, values, 0, 0, 4)
    with pytest.raises(
        Race, match=r"program \(0, 0, 0\) reads element 0 of `source`, where program \(1, 0, 0\) writes"
    ):
        copy[(2,)](values[4:], values, 0, 0, 4)


def test_a_shared_value_may_be_read_back_only_after_writing_it():
    @triton.jit
    def share(cell, out, READ_FIRST: tl.constexpr):
        if READ_FIRST:
            tl.store(out + tl.program_id(0), tl.load(cell))
        tl.store(cell, 5.0)
        if not READ_FIRST:
            tl.store(out + tl.program_id(0), tl.load(cell))

    out = torch.zeros(3)
    share[(3,)](torch.zeros(1), out, False)
    assert out.tolist() == [5, 5, 5]
    with pytest.raises(Race, match="reads element 0 of `cell`"):
        share[(3,)](torch.zeros(1), out, True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_a_masked_load_with_no_other_value_gives_poison(dtype):
    @triton.jit
    def forget_the_mask(source, out):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes, tl.load(source + lanes, mask=lanes < 3))

    out = torch.zeros(4, dtype=dtype)
    forget_the_mask[(1,)](torch.ones(3, dtype=dtype), out)
    assert out[:3].tolist() == [1, 1, 1]
    assert out[3].isnan() or out[3] < -(10**9)


@pytest.mark.skipif(Version(triton.__version__) >= Version("3.10"), reason="the compiler's fault is known up to 3.9")
def test_a_variable_that_the_compiler_does_not_carry_is_a_fault_and_a_wrong_result(monkeypatch):
    """Read as Python, as Triton's interpreter reads it, `last` ends at 2 either way."""

    @triton.jit
    def count_up(start, out, SAME_START: tl.constexpr):
        level = tl.load(start)
        last = level if SAME_START else level - 1
        while level < 3:
            last = level
            level += 1
        tl.store(out, last)

    out = torch.zeros(1, dtype=torch.int32)
    count_up[(1,)](torch.zeros_like(out), out, False)
    assert out.item() == 2
    with pytest.raises(LostVariable, match="count_up: Triton does not carry `last`"):
        count_up[(1,)](torch.zeros_like(out), out, True)

    monkeypatch.delattr(CheckingGenerator, "_find_carries")
    count_up[(1,)](torch.zeros_like(out), out, True)
    assert out.item() == 0


def test_an_unknown_operation_is_refused_by_name():
    @triton.jit
    def swap(cell):
        tl.atomic_cas(cell, 0, 1)

    with pytest.raises(Unsupported, match=r"swap .*: tt.atomic_cas is not emulated"):
        swap[(1,)](torch.zeros(1, dtype=torch.int32))


@triton.jit
def add_up(parts, counter, out, BARRIER: tl.constexpr, READER: tl.constexpr):
    """With a barrier and a READER of 3, the last of four programs adds up what they all stored."""
    tl.store(parts + tl.program_id(0), tl.program_id(0) + 1)
    if BARRIER:
        tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel") == READER:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 4))))


def test_a_program_may_read_what_was_stored_by_those_that_arrived_before_it():
    def run(barrier, reader):
        parts, counter, out = (torch.zeros(size, dtype=torch.int32) for size in (4, 1, 1))
        add_up[(4,)](parts, counter, out, barrier, reader)
        return counter.item(), out.item()

    assert run(True, 3) == (4, 10)
    for barrier, reader in ((False, 3), (True, 2)):
        with pytest.raises(Race, match="reads element . of `parts`"):
            run(barrier, reader)


@pytest.mark.parametrize(("waits_at", "message"), [(0, None), (1, "reads before"), (2, "writes before")])
def test_a_kernel_that_is_launched_early_must_wait_before_it_touches_memory(waits_at, message):
    @triton.jit
    def move(source, destination, WAITS_AT: tl.constexpr):
        if WAITS_AT == 0:
            tl.extra.cuda.gdc_wait()
        value = 1.0 if WAITS_AT == 2 else tl.load(source)
        if WAITS_AT == 1:
            tl.extra.cuda.gdc_wait()
        tl.store(destination, value)

    destination = torch.zeros(1)
    with pytest.raises(Race, match=message) if message else contextlib.nullcontext():
        move[(1,)](torch.ones(1), destination, waits_at, launch_pdl=True)
    assert destination.item() == (message is None)


def test_a_sum_of_floats_has_another_order_in_each_specialisation():
    @triton.jit
    def sum_rows(values, out, ROWS: tl.constexpr):
        rows = tl.arange(0, ROWS)
        tl.store(out + rows, tl.sum(tl.load(values + 64 * rows[:, None] + tl.arange(0, 64)[None, :]), 1))

    values, few, many = (
        torch.randn(64, 64, generator=torch.Generator().manual_seed(0)),
        torch.zeros(32),
        torch.zeros(64),
    )
    sum_rows[(1,)](values, few, 32)
    sum_rows[(1,)](values, many, 64)
    assert not torch.equal(few, many[:32])
    torch.testing.assert_close(few, many[:32])


def wander(start, limit):
    """What one program of the kernel below stores, in plain Python."""
    total = start
    for step in range(start, limit, 2):
        if step % 3 == 0:
            value = step
            while value > 1:
                value = value // 2
                total += value
        else:
            total = total ^ step
    return total


def test_programs_that_diverge_each_get_their_own_result():
    @triton.jit
    def kernel(starts, limits, out):
        at = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
        start = tl.load(starts + at)
        if start == 0:
            return
        total = start
        for step in range(start, tl.load(limits + at), 2):
            if step % 3 == 0:
                value = step
                while value > 1:
                    value = value // 2
                    total += value
            else:
                total = total ^ step
        tl.store(out + at, total)

    rng = random.Random(0)
    starts, limits = ([rng.randrange(most) for _ in range(60)] for most in (6, 30))
    expected = [wander(start, limit) if start else -1 for start, limit in zip(starts, limits)]
    out = torch.full((60,), -1, dtype=torch.int32)
    kernel[5, 4, 3](torch.tensor(starts).int(), torch.tensor(limits).int(), out)
    assert out.tolist() == expected


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


def test_a_scan_runs_its_region_in_order():
    @triton.jit
    def recurrence(shifts, out):
        at = 8 * tl.program_id(0) + tl.arange(0, 8)
        _, states = tl.associative_scan((tl.full((8,), 10, tl.int32), tl.load(shifts + at)), 0, compose)
        tl.store(out + at, states)

    digits = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8], [9, 0, 0, 1, 0, 0, 0, 2]], dtype=torch.int32)
    out = torch.zeros_like(digits)
    recurrence[(2,)](digits, out)
    assert out[:, [2, 7]].tolist() == [[123, 12345678], [900, 90010002]]


def test_integers_divide_towards_zero_and_wrap():
    @triton.jit
    def arithmetic(numbers, out):
        lanes = tl.arange(0, 2)
        values = tl.load(numbers + lanes)
        tl.store(out + lanes, values // 2)
        tl.store(out + 2 + lanes, values % 2)
        tl.store(out + 4 + lanes, values * (1 << 30))

    out = torch.zeros(6, dtype=torch.int64)
    arithmetic[(1,)](torch.tensor([-7, 7], dtype=torch.int32), out)
    assert out.tolist() == [-3, 3, -1, 1, 1 << 30, -(1 << 30)]


@pytest.mark.parametrize(("precision", "expected"), [("ieee", 1 + 2**-10 + 2**-11), ("tf32", 1 + 2**-10)])
def test_a_tf32_product_keeps_ten_bits_of_its_operands(precision, expected):
    @triton.jit
    def multiply(left, right, out, PRECISION: tl.constexpr):
        at = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
        tl.store(out + at, tl.dot(tl.load(left + at), tl.load(right + at), input_precision=PRECISION))

    out = torch.zeros(16, 16)
    multiply[(1,)](torch.full((16, 16), 1 + 2**-10 + 2**-11), torch.eye(16), out, precision)
    assert (out == expected).all()


def test_kernels_compile_ahead_on_other_threads_without_running():
    copy.device_caches.clear()
    source, destination = torch.arange(8.0), torch.zeros(8)
    with ThreadPoolExecutor(2) as threads, triton.AsyncCompileMode(threads):
        compiled = copy.run(source, destination, 0, 0, 4, grid=(2,), warmup=True)
    assert not destination.any()
    assert copy[(2,)](source, destination, 0, 0, 4) is compiled.result()
    assert torch.equal(destination, source)
