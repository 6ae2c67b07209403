"""`tune` times a function's options on the user's device."""

import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

from jaxtyping import PyTree

from sparselap.diagnostics.display import amount
from sparselap.diagnostics.memory import free_bytes
from sparselap.diagnostics.search import Search
from sparselap.diagnostics.subject import Subject
from sparselap.diagnostics.timing import Setting
from sparselap.diagnostics.tuning import Candidate, Tuning
from sparselap.frontend import arguments

_NOISY = 0.05  # A tie at more noise than this may hide a difference that is worth having.


def tune(
    f: Callable[..., PyTree],
    *args: PyTree,
    batch_size: int | None = None,
    memory_limit: float | None = None,
    **options: Any,
) -> Tuning:
    """Time `forward_laplacian(f)` at each threshold, chunk size and batch size worth trying.

    >>> f, walkers = jnp.prod, jnp.ones((3, 2))
    >>> tuned = tune(f, walkers[0], batch_size=len(walkers))
    >>> one = forward_laplacian(f, **tuned.best)
    >>> batched_vmap(one, tuned.max_batch_size)(walkers).laplacian.shape
    (3,)

    - It varies one option at a time: the batch size, `kernels` on a GPU with that extra, the
      threshold, `chunk_size`, and the batch size again. The thresholds are widths that occur in
      your program, seven at most. Progress goes to standard error.
    - A candidate whose results differ from the first one's beyond rounding is left out, with a
      warning.
    - Close candidates are timed in turns. The time is the median of seven, and the noise is half
      the interquartile range. One within 5% of the fastest, or within their summed noise, ties.
    - The defaults win a tie, since they adapt to other sizes and devices. After that, the least
      memory wins. If the noise in a tie is over 5%, the report says that there is no winner.

    Args:
        f: The function.
        *args: Its positional arguments, for one typical walker.
        batch_size: The number of walkers that you compute in one call. Each candidate then runs on
            that many copies of the differentiated arguments. By default, it times one walker.
        memory_limit: In bytes. A candidate that needs more for its temporaries and results is not
            run. By default, what the device has free, within the limits of the process and its
            cgroup. An accelerator that does not report that needs a value.
        **options: Those of `forward_laplacian`. They are not varied, and are part of `best`.
    """
    if batch_size is not None:
        arguments.check_count(batch_size, "batch_size")
        batch_size = int(batch_size)
    valid = isinstance(memory_limit, Real) and memory_limit > 0 and memory_limit is not True
    if memory_limit is not None and not valid:
        raise arguments.invalid("memory_limit", memory_limit, "a number of bytes, such as 8e9")
    subject = Subject("tune", f, args, options)
    subject.plain()  # Checks the arguments.
    device = min(subject.arrays()[0][0].devices(), key=lambda device: device.id)
    if (limit := memory_limit or free_bytes(device)) is None:
        raise arguments.error(
            ValueError,
            f"the device {device.device_kind} does not report its free memory, so `tune` cannot "
            "tell which candidates fit. Pass `memory_limit`, in bytes.",
        )
    given = subject.options
    start = Setting(given["sparsity_threshold"], given["chunk_size"], None, given["kernels"])
    search = Search(subject, batch_size, limit)
    search.run(start, fixed=options)
    if not search.timed:
        setting = search.best_so_far()
        raise arguments.error(
            ValueError,
            f"no candidate fits into {amount(limit, 'B')} of memory. The smallest needs "
            f"{amount(search.programs[setting].bytes, 'B')} ({setting}). Raise "
            "`memory_limit`, which is in bytes, or see what takes the memory with `explain`.",
        )
    for doubt in search.doubts():
        warnings.warn(doubt, stacklevel=2)
    title = f"{subject.name} on {device.device_kind}"
    title += f", {batch_size} walkers" if batch_size else ""
    return _summary(search, start, options, f"{title}, memory limit {amount(limit, 'B')}")


def _summary(search: Search, start: Setting, options: dict[str, Any], title: str) -> Tuning:
    """Choose the best setting of a finished search, and return it with a row for each candidate."""
    timed, tied = search.timed, search.tied()
    # The defaults adapt to other sizes and devices, so they win a tie. After that, memory decides.
    best = min(tied, key=lambda setting: (setting.options != start.options, timed[setting].bytes))
    untuned = [
        program.seconds for setting, program in timed.items() if setting.options == start.options
    ]
    if len(search.programs) == 1:
        verdict = "No option that was left to vary changes the program."
    elif len(tied) == len(timed) > 1:
        verdict = "All differences in time are noise."
    elif best.options == start.options:
        verdict = "No other options beat the defaults by more than noise."
    elif untuned:
        verdict = f"The best is {min(untuned) / timed[best].seconds:.2f}x as fast as the defaults."
    else:
        verdict = "The defaults do not fit into the memory limit."
    noise = max(timed[setting].noise for setting in tied) / min(x.seconds for x in timed.values())
    if len(tied) > 1 and noise > _NOISY:
        verdict += (
            f" Noise of {noise:.0%} leaves no winner among {len(tied)} candidates: tune again when "
            "the machine is idle."
        )

    def row(setting: Setting) -> Candidate:
        """Return the report's row for one setting, with its time, memory and rank."""
        program = search.programs[setting]
        seconds, noise = (program.seconds, program.noise) if setting in timed else (None, None)
        rank = "best" if setting == best else "within noise" * (setting in tied)
        costs, note = (program.bytes, program.compile_seconds), search.notes.get(setting, rank)
        return Candidate(*setting[:3], seconds, noise, *costs, note, setting.kernels)

    rows = sorted(map(row, search.programs), key=lambda r: (not r.seconds, r.seconds or r.bytes))
    chosen = options | {name: x for name, x in best.options.items() if x is not False}
    return Tuning(chosen, best.max_batch_size, tuple(rows), title, (verdict, *search.doubts()))
