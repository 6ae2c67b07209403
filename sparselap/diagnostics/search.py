"""`tune` searches one option at a time, since each candidate costs a compilation.

For 16 walkers, it first tries batches of 1, 4 and 16 on the default options. If 4 wins, it tries
`kernels` and each threshold at that size, then each `chunk_size` with the winner, and then the
batch sizes again. Last, it times the close candidates anew, in turns.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from sparselap.batching import batched_vmap
from sparselap.diagnostics import agreement, candidates
from sparselap.diagnostics.agreement import Difference, Results
from sparselap.diagnostics.display import amount
from sparselap.diagnostics.subject import Subject
from sparselap.diagnostics.timing import Setting, TimedProgram, interleave
from sparselap.interpreter.execution.blocks import even_chunk_size

_ROUNDS = 7
_HOPELESS = 2  # A candidate this many times slower than the fastest keeps its first samples.


class Search:
    """A `Search` compiles, checks and times settings.

    `programs` holds all that were compiled, and `timed` those of them that ran and agree. `notes`
    says why each of the others was not timed. Progress goes to standard error.
    """

    def __init__(self, subject: Subject, batch_size: int | None, memory_limit: float) -> None:
        self._subject, self._batch_size, self._memory_limit = subject, batch_size, memory_limit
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
        self.notes: dict[Setting, str] = {}
        self._disagree: dict[Setting, Difference] = {}

    def run(self, start: Setting, fixed: Iterable[str]) -> None:
        """Vary the fields of `start` that are not `fixed`, then time the close ones in turns."""
        count, thresholds = candidates.thresholds(self._subject)
        self._vary_batch(start)
        choices: dict[str, Sequence[Any]] = {
            "kernels": candidates.kernels(),
            "sparsity_threshold": thresholds[::-1],
            "chunk_size": candidates.chunk_sizes(count),
        }
        for name, values in choices.items():
            best = self.best_so_far()
            for value in () if name in fixed else values:
                self._try(best._replace(**{name: value}))
        self._vary_batch(self.best_so_far())  # `chunk_size` changes how many walkers fit.
        if self.timed:
            bound = _HOPELESS * self.timed[self.best_so_far()].seconds
            close = [
                program
                for setting, program in self.timed.items()
                if program.seconds < bound * (2 if setting.options == start.options else 1)
            ]
            print(f"Timing {len(close)} candidate(s) in turns.", file=sys.stderr)
            interleave(close, _ROUNDS)

    def tied(self) -> list[Setting]:
        """Return the settings that tie with the fastest, in the order in which they were tried."""
        fastest = min(self.timed.values(), key=lambda program: program.seconds)
        return [setting for setting, program in self.timed.items() if program.ties_with(fastest)]

    def best_so_far(self) -> Setting:
        """Return the first setting that ties with the fastest, or the smallest if none fits."""
        if self.timed:
            return self.tied()[0]
        return min(self.programs, key=lambda setting: self.programs[setting].bytes)

    def doubts(self) -> Iterator[str]:
        """Yield a warning each if the results are not finite, and if candidates disagree."""
        if self._first and not all(jnp.isfinite(x).all() for x in self._first[1].values()):
            yield (
                "The results are not finite at these arguments, so the candidates could not be "
                "fully compared. Pass a typical walker."
            )
        for setting, d in list(self._disagree.items())[:1]:
            yield (
                f"{len(self._disagree)} candidate(s) disagree with the first one beyond rounding, "
                f"and were left out. With {setting}, the {d.quantity} of {d.output} is off by "
                f"{d.error:.1e} (relative {d.relative:.1e}). Either may be the wrong one: run "
                "`sparselap.check` on both."
            )

    def _vary_batch(self, setting: Setting) -> None:
        """Try `setting` with rising batch sizes, until one no longer fits into memory."""
        if not self._batch_size:
            return self._try(setting)
        for size in candidates.batch_sizes(self._batch_size):
            self._try(larger := setting._replace(max_batch_size=size))
            if larger in self.notes and larger not in self._disagree:  # Memory has run out.
                half = even_chunk_size(max(size // 2, 1), self._batch_size)
                return self._try(setting._replace(max_batch_size=half))

    def _try(self, setting: Setting) -> None:
        """Compile, check and time `setting`, unless it lowers to a program already tried."""
        if setting in self._digests:
            return
        one: Callable[..., PyTree] = partial(self._subject.transformed, **setting.options)
        size = setting.max_batch_size
        candidate = batched_vmap(one, size, (0, None)) if size else one
        try:
            # The wrapper gives all programs one name, so that equal ones have equal text.
            lowered = jax.jit(lambda *xs: candidate(*xs)).lower(*self._args)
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
        print(f"{setting}: ", end="", file=sys.stderr, flush=True)
        self.programs[setting] = program = TimedProgram.of(lowered, self._args)
        if note := self._why_left_out(setting, program):
            self.notes[setting] = note
        else:
            self.timed[setting] = program
        print(note or amount(program.seconds, "s"), file=sys.stderr)

    def _why_left_out(self, setting: Setting, program: TimedProgram) -> str | None:
        """Run `program` if it fits. Return why it cannot be chosen, or None if it can."""
        if program.bytes > self._memory_limit:
            return "over the memory limit"
        try:
            got = self._one_walker(program.warm_up())
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return "ran out of memory"
        first, wanted = self._first = self._first or (program, got)
        inputs, constants = self._args

        def method(program: TimedProgram) -> agreement.Method:
            return lambda xs: self._one_walker(program.compiled(xs, constants))

        compare = partial(agreement.differences, got, wanted, self._epsilon**0.5)
        if any(compare()):
            atol = agreement.rounding(inputs, self._epsilon, method(first), method(program))
            if difference := next(compare(atol), None):
                self._disagree[setting] = difference
                return "disagrees"
        return None

    def _one_walker(self, returned: PyTree) -> Results:
        """Return the last walker's results from a program's output. All walkers are copies."""
        outputs, _ = returned
        return agreement.results(
            jax.tree.map(lambda y: y[-1], outputs) if self._batch_size else outputs
        )
