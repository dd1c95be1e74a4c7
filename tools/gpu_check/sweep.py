"""Times each tiling of the matmul on Llama 3.1 8B's matrices, beside the one that is chosen.

`best_tiling` in truetoken/kernels/cuda/matmul.py is tuned from this. It exits with 1 if two
tilings differ in a bit.
"""

import itertools
import sys

import numpy as np
from llama_8b import SMALL, Sizes, best_seconds, random_rows

from truetoken.kernels.cuda.device import open_gpu
from truetoken.kernels.cuda.matmul import Matmuls, best_tiling, tilings_for
from truetoken.kernels.cuda.matrices import MatrixPacker
from truetoken.kernels.cuda.workspace import Workspace
from truetoken.kernels.weights import Weight, flat_floats
from truetoken.machine import usable_cores

CASES = [("BF16", "float32"), ("Q4_K", "float32"), ("Q4_K", "int8"), ("BF16", "int8")]
STREAMED_BYTES = 150 << 20  # more than any GPU's cache holds


def candidates(kind, rows):
    tilings = [t for t in tilings_for(kind) if rows <= 32 * t.rows and t.rows <= 32 * rows]
    return tilings + [t._replace(stages=n) for t in tilings if t.rows in (1, 32) for n in (3, 8)]


def name_of(tiling):
    return f"{tiling.family}{tiling.rows}" + f"/{tiling.stages}" * (tiling.family != "many")


def measure(workspace, copies, rows, tiling):
    """Microseconds for one matmul, and its result."""
    gpu, matmuls, matrix = workspace.gpu, Matmuls(workspace, lambda *_: tiling), copies[0]
    x, out = workspace.rows("x", rows, matrix.inputs), workspace.rows("out", rows, matrix.outputs)
    taken = copies * 4 if rows <= 64 else copies[:2]
    graph = gpu.graph(
        workspace.settled(
            lambda: [one for m in taken for one in matmuls.launches(out, x, rows, (m,))]
        )
    )
    seconds = best_seconds(lambda: (graph(), gpu.download(np.empty(1, np.float32), out.address)))
    gpu.download(result := np.empty((min(rows, 130), out.stride), np.float32), out.address)
    return 1e6 * seconds / len(taken), result[:, : matrix.outputs].tobytes()


def main(small):
    gpu, failures = open_gpu(0), 0
    packer, all_rows = (
        MatrixPacker(gpu, usable_cores()),
        (1, 4) if small else (1, 4, 16, 32, 64, 128, 256, 2048),
    )
    shapes = {"small": (40, SMALL.width)} if small else Sizes().matmuls
    print("Microseconds, with * for the tiling that is chosen, and the best one's rates.")
    for (encoding, arithmetic), (name, shape) in itertools.product(CASES, shapes.items()):
        weight, workspace = Weight(encoding, random_rows(encoding, *shape)), Workspace(gpu)
        count = 1 if small else 1 + STREAMED_BYTES // weight.data.nbytes
        copies = [packer.pack([weight], arithmetic, flat_floats(None), False) for _ in range(count)]
        (run,), x = copies[0].runs, workspace.rows("x", all_rows[-1], shape[1])
        gpu.upload(x.address, np.random.default_rng(0).random((all_rows[-1], x.stride), np.float32))
        gpu.load(t.kernel(run.codec, run.kind) for n in all_rows for t in candidates(run.kind, n))
        print(f"{encoding} in {arithmetic}, {name}: {shape[0]} outputs, {shape[1]} inputs")
        for rows in all_rows:
            chosen = best_tiling(run.kind, rows, shape[0], gpu.num_multiprocessors)
            tried = dict.fromkeys([*candidates(run.kind, rows), chosen])
            found = {tiling: measure(workspace, copies, rows, tiling) for tiling in tried}
            best = min(micros for micros, _ in found.values())
            rates = f"{copies[0].num_bytes / best / 1e3:5.0f} GB/s"
            rates += f" {2 * rows * shape[0] * shape[1] / best / 1e6:6.1f} Top/s"
            times = (f"{'*' * (t == chosen)}{name_of(t)} {m:.0f}" for t, (m, _) in found.items())
            differ = len({bits for _, bits in found.values()}) > 1
            print(f"  {rows:4} rows {rates} ", *times, *["FAILED: bits differ"] * differ, sep="  ")
            failures += differ
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main("--small" in sys.argv))
