"""One workload in one environment. It answers each line of input with a line of JSON.

Only JAX, NumPy and sparselap's public names may be used here: any release or commit may run it.
"""

import json
import math
import os
import platform
import re
import runpy
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sparselap
from benchmarks.workloads import ALL_CASES

_SHORTEST_SAMPLE = 0.02  # Seconds. A faster program is repeated, to outlast the timer's jitter.
_WALKERS, _NUDGES, _MARGIN = 8, 3, 20
_HLO_OP = re.compile(r"^\s*(?:ROOT )?\S+ = .*? ([a-z][\w-]*)\((.*)", re.MULTILINE)
_HLO_KIND = re.compile(r'\bkind=k(\w+)|custom_call_target="([^"]+)"')


def answers(name: str, small: bool, memory_limit: float) -> Iterator[dict[str, Any]]:
    yield environment()
    fn, params, walkers = load(name, small)
    params, walkers = jax.block_until_ready(jax.device_put((params, walkers)))
    laplacian = jax.jit(jax.vmap(sparselap.value_grad_and_laplacian(fn, argnums=1), (None, 0)))
    jax.clear_caches()
    start = time.perf_counter()
    traced = laplacian.trace(params, walkers)
    tracing, lowered = time.perf_counter() - start, traced.lower()
    start = time.perf_counter()
    program: Any = lowered.compile()
    compiling = time.perf_counter() - start
    size = program.memory_analysis().temp_size_in_bytes
    if size > memory_limit:
        raise MemoryError(f"it needs {size / 1e9:.3g} GB, which is over --memory-limit")
    timers = {
        "laplacian": _timer(program, params, walkers),
        "plain": _timer(jax.jit(jax.vmap(fn, (None, 0))), params, walkers),
    }
    yield {"tracing": tracing, "compiling": compiling}
    for request in sys.stdin:
        if request.strip() == "describe":
            yield {
                "temporary_bytes": size,
                "flops": program.cost_analysis().get("flops", 0),
                "hlo_ops": hlo_ops(program.as_text()),
                "fingerprints": fingerprints(program, params, walkers, epsilon(program.as_text())),
            }
        else:
            yield {name: timer() for name, timer in timers.items()}


def environment() -> dict[str, dict[str, str]]:
    device = jax.devices()[0]
    flags = {name: value for name, value in os.environ.items() if name.startswith(("XLA_", "JAX_"))}
    versions = {found.name: found.version for found in distributions() if found.name != "sparselap"}
    return {
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
        "hardware": {"device": device.device_kind},
        "flags": flags,
    }


def load(name: str, small: bool) -> tuple[Callable[..., Any], Any, Any]:
    """Return `(fn, params, walkers)` of a named workload, or of the user's `file.py:function`."""
    if name in ALL_CASES:
        return ALL_CASES[name].small() if small else ALL_CASES[name].full()
    file, _, function = name.rpartition(":")
    sys.path.insert(0, str(Path(file).resolve().parent))  # As if the file were run as a script.
    scope = runpy.run_path(file, run_name=Path(file).stem)
    if function not in scope:
        raise NameError(f"{file} defines no `{function}`")
    made = scope[function]()
    if not (isinstance(made, tuple | list) and len(made) == 3 and callable(made[0])):
        raise TypeError(
            f"`{function}()` must return (fn, params, walkers), where `fn(params, walker)` is a "
            "scalar and `walkers` has a leading batch axis"
        )
    return made[0], made[1], made[2]


def _timer(program: Callable[..., Any], *args: Any) -> Callable[[], float]:
    def seconds(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            jax.block_until_ready(program(*args))
        return (time.perf_counter() - start) / repeats

    seconds(1)
    repeats = math.ceil(_SHORTEST_SAMPLE / seconds(1))
    return lambda: seconds(repeats)


def hlo_ops(text: str) -> dict[str, int]:
    """How often each opcode occurs. Fusions and custom calls are told apart by their kind."""
    counts: Counter[str] = Counter()
    for opcode, rest in _HLO_OP.findall(text):
        kind = _HLO_KIND.search(rest)
        counts[f"{opcode}:{kind[1] or kind[2]}" if kind else opcode] += 1
    return dict(sorted(counts.items()))


def epsilon(text: str) -> float:
    """That of the narrowest type in a compiled program."""
    # Other platforms round float32 products to TF32 by default.
    single = 23 if jax.default_backend() == "cpu" else 10
    digits = {"bf16": 7, "f16": 10, "f32": single, "c64": single}
    return 2.0 ** -min((n for name, n in digits.items() if f" {name}[" in text), default=52)


def fingerprints(
    program: Callable[..., Any], params: Any, walkers: Any, eps: float
) -> dict[str, Any]:
    """A weighted sum of each result for the first few walkers, and one of all inputs.

    Near a singular determinant, two correct programs differ by percents. So the tolerance includes
    the rounding error of each number: the second difference over a small nudge of the walkers.
    """
    random = np.random.default_rng(0)

    def nudge(x: jax.Array) -> jax.Array:
        size = float(abs(x).max(initial=0)) or 1
        return jnp.asarray(eps**0.6 * size * random.uniform(-1, 1, x.shape), x.dtype)

    def both_ways() -> np.ndarray:
        step = jax.tree.map(nudge, walkers)
        up, down = (summary(jax.tree.map(op, walkers, step)) for op in (jnp.add, jnp.subtract))
        return up + down

    def summary(xs: Any) -> np.ndarray:
        results = program(params, xs)
        return np.array([_sums(jax.tree.map(lambda y: y[:_WALKERS], ys)) for ys in results])

    def entry(numbers: np.ndarray, tolerances: np.ndarray) -> dict[str, Any]:
        return {
            "numbers": [x if math.isfinite(x) else None for x in numbers.tolist()],
            "tolerances": np.nan_to_num(tolerances).tolist(),
        }

    with np.errstate(invalid="ignore"):
        centre = summary(walkers)
        rounding = np.max([abs(both_ways() - 2 * centre)[:, 0] for _ in range(_NUDGES)], 0)
        tolerances = eps**0.5 * centre[:, 1] + _MARGIN * rounding
    found = zip(("value", "gradient", "Laplacian"), centre[:, 0], tolerances, strict=True)
    arrays = [x[None] for x in jax.tree.leaves((params, walkers)) if _is_number(x)]
    total, size = _sums(arrays)
    return {"inputs": entry(total, 8 * eps * size)} | {name: entry(*rest) for name, *rest in found}


def _is_number(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.number)


def _sums(tree: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each position on the first axis: a weighted sum, and the norm of its terms."""
    leaves = [np.asarray(x, complex).reshape(len(x), -1) for x in jax.tree.leaves(tree)]
    terms = np.ascontiguousarray(np.concatenate(leaves, 1)).view(float)
    return terms @ np.cos(np.arange(terms.shape[1])), np.linalg.norm(terms, axis=1)


def main() -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the workload prints must not pass for an answer.
    name, small, memory_limit = json.loads(sys.argv[1])
    try:
        for answer in answers(name, small, memory_limit):
            print(json.dumps(answer), file=channel, flush=True)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f"{f.filename}:{f.lineno}: " for f in frames if f.filename == name.rpartition(":")[0]
        ]
        first = str(error).strip().partition("\n")[0]
        reason = f"{own[-1] if own else ''}{type(error).__name__}: {first}"
        print(json.dumps({"error": reason}), file=channel, flush=True)


if __name__ == "__main__":
    main()
