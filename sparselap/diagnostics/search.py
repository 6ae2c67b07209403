"""`tune` searches one option at a time, since each candidate costs a compilation.

For 16 walkers, it first tries batches of 1, 4 and 16 on the default options. If 4 wins, it tries
`kernels` and each threshold at that size, then each `chunk_size` with the winner, and then the
batch sizes again. Last, it times the close candidates anew, in turns.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from sparselap.batching import batched_vmap, even_chunk_size
from sparselap.diagnostics import agreement, candidates
from sparselap.diagnostics.agreement import Difference, Results
from sparselap.diagnostics.display import amount
from sparselap.diagnostics.subject import Subject
from sparselap.diagnostics.timing import Setting, TimedProgram, interleave

_ROUNDS = 7
_HOPELESS = 2  # A candidate this many times slower than the fastest keeps its first samples.


class Search:
    """A `Search` compiles, checks and times settings.

    `programs` holds all that were compiled. Each is also in `timed`, in `skipped` for lack of
    memory, or in `disagree`. `report` is told each step, and `done` the outcome of each setting.
    """

    def __init__(
        self,
        subject: Subject,
        batch_size: int | None,
        memory_limit: float,
        report: Callable[[str], None],
        done: Callable[[Setting, str], None],
    ) -> None:
        self._subject, self._batch_size, self._memory_limit = subject, batch_size, memory_limit
        self._report, self._done = report, done
        inputs, constants = subject.arrays()
        if batch_size:
            inputs = [jnp.broadcast_to(x, (batch_size, *x.shape)) for x in inputs]
        self._args = inputs, constants
        self._digests: dict[Setting, bytes] = {}
        self._first: tuple[TimedProgram, Results] | None = None
        self._epsilon = agreement.epsilon(subject, subject.plain())
        if jax.default_backend() != "cpu" and self._epsilon > 2.0**-52:
            # There, float32 products are rounded further by default.
            self._epsilon = max(self._epsilon, agreement.EPSILON["tensorfloat32"])
        self.programs: dict[Setting, TimedProgram] = {}
        self.timed: dict[Setting, TimedProgram] = {}
        self.skipped: dict[Setting, str] = {}
        self.disagree: dict[Setting, Difference] = {}

    def run(self, start: Setting, fixed: Iterable[str]) -> None:
        """Vary the fields of `start` that are not `fixed`, then time the close ones in turns."""
        self._report("tracing")
        count, thresholds = candidates.thresholds(self._subject)
        self._vary_batch(start)
        choices: dict[str, Sequence[Any]] = {
            "kernels": candidates.kernels(),
            "sparsity_threshold": thresholds[::-1],
            "chunk_size": candidates.chunk_sizes(count),
        }
        for name, values in choices.items():
            best = self._best_so_far()
            for value in () if name in fixed else values:
                self._try(best._replace(**{name: value}))
        self._vary_batch(self._best_so_far())  # `chunk_size` changes how many walkers fit.
        if self.timed:
            bound = _HOPELESS * self.timed[self._best_so_far()].seconds
            close = [
                t for s, t in self.timed.items() if t.seconds < bound or s.options == start.options
            ]
            interleave([t for t in close if t.seconds < 2 * bound], _ROUNDS, self._report)

    @property
    def finite(self) -> bool:
        """Say whether the results that all candidates are compared with are finite."""
        return not self._first or all(jnp.isfinite(x).all() for x in self._first[1].values())

    def _best_so_far(self) -> Setting:
        """Return the first setting that ties with the fastest, or the smallest if none fits."""
        if not self.timed:
            return min(self.programs, key=lambda setting: self.programs[setting].bytes)
        fastest = min(self.timed.values(), key=lambda program: program.seconds)
        return next(
            setting for setting, program in self.timed.items() if program.ties_with(fastest)
        )

    def _vary_batch(self, setting: Setting) -> None:
        """Try `setting` with rising batch sizes, until one no longer fits into memory."""
        if not self._batch_size:
            return self._try(setting)
        for size in candidates.batch_sizes(self._batch_size):
            self._try(larger := setting._replace(max_batch_size=size))
            if larger in self.skipped:  # All further ones need more still.
                half = even_chunk_size(max(size // 2, 1), self._batch_size)
                return self._try(setting._replace(max_batch_size=half))

    def _try(self, setting: Setting) -> None:
        """Compile, check and time `setting`, unless it lowers to a program already tried."""
        if setting in self._digests:
            return
        self._report(f"compiling {describe(setting)}")
        try:
            lowered = jax.jit(self._function(setting)).lower(*self._args)
        except NotImplementedError:
            if not self._digests:
                raise
            self._digests[setting] = b""  # Some side effects cannot run in chunks.
            return
        digest = hashlib.sha256(lowered.as_text().encode()).digest()
        same = digest in self._digests.values()
        self._digests[setting] = digest
        if same:
            return
        self.programs[setting] = program = TimedProgram.of(lowered, self._args)
        if program.bytes > self._memory_limit:
            self.skipped[setting] = "over the memory limit"
            return self._done(setting, f"skipped, needs {amount(program.bytes, 'B')}")
        self._report(f"running {describe(setting)}")
        try:
            results = self._one_walker(program.warm_up())
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            self.skipped[setting] = "ran out of memory"
            return self._done(setting, self.skipped[setting])
        self._first = self._first or (program, results)
        if difference := self._difference(self._first, (program, results)):
            self.disagree[setting] = difference
        else:
            self.timed[setting] = program
        self._done(setting, "disagrees" if difference else amount(program.seconds, "s"))

    def _function(self, setting: Setting) -> Callable[..., PyTree]:
        """Return the function of `(inputs, constants)` that `setting` stands for."""
        size = setting.max_batch_size

        def candidate(inputs: Sequence[Array], constants: Sequence[Array]) -> PyTree:
            one: Callable[..., PyTree] = partial(self._subject.transformed, **setting.options)
            return (batched_vmap(one, size, (0, None)) if size else one)(inputs, constants)

        return candidate

    def _one_walker(self, returned: PyTree) -> Results:
        """Return the last walker's results from a program's output. All walkers are copies."""
        outputs, _ = returned
        return agreement.results(
            jax.tree.map(lambda y: y[-1], outputs) if self._batch_size else outputs
        )

    def _difference(self, *pair: tuple[TimedProgram, Results]) -> Difference | None:
        """Return where the second program differs from the first beyond rounding, if it does."""
        (_, wanted), (_, got) = pair
        inputs, constants = self._args
        allowed = agreement.tolerances(wanted, self._epsilon**0.5)
        if not any(agreement.differences(got, wanted, allowed)):
            return None

        def run(program: TimedProgram, xs: Sequence[Array]) -> Results:
            return self._one_walker(program.compiled(xs, constants))

        methods = (partial(run, program) for program, _ in pair)
        allowed = agreement.with_rounding(allowed, inputs, self._epsilon, *methods)
        return next(agreement.differences(got, wanted, allowed), None)


def describe(setting: Setting) -> str:
    """Format the fields of `setting` that are set, as keyword arguments."""
    named = setting._asdict().items()
    return ", ".join(
        f"{name}={value!r}" for name, value in named if value is not None and value is not False
    )
