"""An MLX rank that runs the cases in a folder: `record FOLDER` or `check FOLDER`.

A ring of nothing but MLX records each collective's result. Any later ring must get the same bits.
"""

import sys
from pathlib import Path

import mlx.core as mx
import numpy as np

DTYPES = {
    "bool": mx.bool_,
    "u8": mx.uint8,
    "i8": mx.int8,
    "u16": mx.uint16,
    "i16": mx.int16,
    "u32": mx.uint32,
    "i32": mx.int32,
    "u64": mx.uint64,
    "i64": mx.int64,
    "f16": mx.float16,
    "bf16": mx.bfloat16,
    "f32": mx.float32,
    "f64": mx.float64,
    "complex-f32": mx.complex64,
}
COLLECTIVES = {
    "sum": mx.distributed.all_sum,
    "max": mx.distributed.all_max,
    "min": mx.distributed.all_min,
    "gather": mx.distributed.all_gather,
}
# A prime, so that no wrong offset lines up with the pattern.
PATTERN = 4099

mode, folder = sys.argv[1], Path(sys.argv[2])
mx.set_default_device(mx.cpu)
world = mx.distributed.init(strict=True, backend="ring")
rank, size = world.rank(), world.size()


def to_bytes(array):
    return np.array(array.view(mx.uint8)).tobytes() if array.size else b""


def draw(kind, dtype, random):
    """Values whose sums round. Only those that are not summed hold NaNs, whose payload a sum leaves open."""
    if dtype == mx.bool_:
        return (random.random(PATTERN) < 0.5).tobytes()
    if mx.issubdtype(dtype, mx.integer):
        return random.bytes(PATTERN * dtype.size)
    count = PATTERN * (2 if dtype == mx.complex64 else 1)
    odd = [0.0, -0.0, 1.0, 1e-7, 1e-40, np.inf] + ([] if kind == "sum" else [-np.inf, np.nan])
    values = np.where(random.random(count) < 0.3, random.choice(odd, count), random.normal(0, 50, count))
    return to_bytes(mx.array(values, mx.float64).astype(mx.float32 if dtype == mx.complex64 else dtype))


def input_of(rank, call, name, count):
    pattern = (folder / f"input-{'sum' if call == 'sum' else 'other'}-{name}-{rank}").read_bytes()
    return (pattern * (count // PATTERN + 1))[: count * DTYPES[name].size]


if mode == "record":
    random = np.random.default_rng(rank)
    for kind in ["sum", "other"]:
        for name, dtype in DTYPES.items():
            (folder / f"input-{kind}-{name}-{rank}").write_bytes(draw(kind, dtype, random))

cases = (folder / "cases").read_text().splitlines()
for index, case in enumerate(cases):
    call, name, count = case.split()
    count, dtype, result = int(count), DTYPES[name], folder / f"result-{index}"
    own = np.frombuffer(input_of(rank, call, name, count), np.uint8)
    own = mx.array(own).view(dtype) if count else mx.zeros((0,), dtype)
    if call in COLLECTIVES:
        got = COLLECTIVES[call](own)
        mx.eval(got)
        if mode == "check":
            assert to_bytes(got) == result.read_bytes(), f"{case}: differs from MLX's own ring"
        elif rank == 0:
            result.write_bytes(to_bytes(got))
    elif mode == "check":
        step = 1 if call == "right" else -1
        to, source = (rank + step) % size, (rank - step) % size
        # MLX's sends block, so neighbours must not all begin with one.
        if rank % 2 == 0:
            mx.eval(mx.distributed.send(own, to))
        got = mx.distributed.recv_like(own, source)
        mx.eval(got)
        if rank % 2 == 1:
            mx.eval(mx.distributed.send(own, to))
        assert to_bytes(got) == input_of(source, call, name, count), f"{case}: damaged"
print(f"rank {rank} matched {len(cases)} cases", flush=True)
