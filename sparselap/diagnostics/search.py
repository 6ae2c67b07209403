"""The search of `tune`: one option at a time, since each candidate costs a compilation."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from sparselap.batching import batched_vmap
from sparselap.diagnostics import agreement, candidates
from sparselap.diagnostics.agreement import Difference, Results
from sparselap.diagnostics.display import amount
from sparselap.diagnostics.subject import Subject
from sparselap.diagnostics.trials import Setting, Trial, interleave

_ROUNDS = 7
_HOPELESS = 2  # A candidate this many times slower than the fastest keeps its first samples.


class Search:
    """`trials` holds each candidate. Those that were not `timed` are `skipped` or `disagree`."""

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
        self._programs: dict[Setting, bytes] = {}
        self._first: tuple[Trial, Results] | None = None
        self._epsilon = agreement.epsilon(subject, subject.plain())
        if jax.default_backend() != "cpu" and self._epsilon > 2.0**-52:
            # There, float32 products are rounded further by default.
            self._epsilon = max(self._epsilon, agreement.EPSILON["tensorfloat32"])
        self.trials: dict[Setting, Trial] = {}
        self.timed: dict[Setting, Trial] = {}
        self.skipped: dict[Setting, str] = {}
        self.disagree: dict[Setting, Difference] = {}

    def run(self, start: Setting, fixed: Iterable[str]) -> None:
        """Vary the fields of `start` that are not `fixed`, and interleave the close ones."""
        self._report("tracing")
        count, thresholds = candidates.thresholds(self._subject)
        self._vary_batch(start)
        choices: dict[str, Sequence[Any]] = {
            "kernels": candidates.kernels(),
            "sparsity_threshold": thresholds[::-1],
            "chunk_size": candidates.chunk_sizes(count),
        }
        for name, values in choices.items():
            leader = self._leader()
            for value in () if name in fixed else values:
                self._try(leader._replace(**{name: value}))
        self._vary_batch(self._leader())  # Windows change how many walkers fit.
        if self.timed:
            bound = _HOPELESS * self.timed[self._leader()].seconds
            close = [
                t for s, t in self.timed.items() if t.seconds < bound or s.options == start.options
            ]
            interleave([t for t in close if t.seconds < 2 * bound], _ROUNDS, self._report)

    @property
    def finite(self) -> bool:
        return not self._first or all(jnp.isfinite(x).all() for x in self._first[1].values())

    def _leader(self) -> Setting:
        """The first that ties with the fastest; if nothing fits yet, the smallest."""
        if not self.timed:
            return min(self.trials, key=lambda setting: self.trials[setting].bytes)
        fastest = min(self.timed.values(), key=lambda trial: trial.seconds)
        return next(setting for setting, trial in self.timed.items() if trial.ties_with(fastest))

    def _vary_batch(self, setting: Setting) -> None:
        if not self._batch_size:
            return self._try(setting)
        for size in candidates.batch_sizes(self._batch_size):
            self._try(larger := setting._replace(max_batch_size=size))
            if larger in self.skipped:  # All further ones need more still.
                half = candidates.evened(max(size // 2, 1), self._batch_size)
                return self._try(setting._replace(max_batch_size=half))

    def _try(self, setting: Setting) -> None:
        if setting in self._programs:
            return
        self._report(f"compiling {describe(setting)}")
        try:
            lowered = jax.jit(self._function(setting)).lower(*self._args)
        except NotImplementedError:
            if not self._programs:
                raise
            self._programs[setting] = b""  # Some side effects cannot run in windows.
            return
        digest = hashlib.sha256(lowered.as_text().encode()).digest()
        same = digest in self._programs.values()
        self._programs[setting] = digest
        if same:
            return
        self.trials[setting] = trial = Trial.of(lowered, self._args)
        if trial.bytes > self._memory_limit:
            self.skipped[setting] = "over the memory limit"
            return self._done(setting, f"skipped, needs {amount(trial.bytes, 'B')}")
        self._report(f"running {describe(setting)}")
        try:
            results = self._one_walker(trial.warm_up())
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            self.skipped[setting] = "ran out of memory"
            return self._done(setting, self.skipped[setting])
        self._first = self._first or (trial, results)
        if difference := self._difference(self._first, (trial, results)):
            self.disagree[setting] = difference
        else:
            self.timed[setting] = trial
        self._done(setting, "disagrees" if difference else amount(trial.seconds, "s"))

    def _function(self, setting: Setting) -> Callable[..., Any]:
        size = setting.max_batch_size

        def candidate(inputs: Sequence[Array], constants: Sequence[Array]) -> Any:
            one = partial(self._subject.transformed, **setting.options)
            return (batched_vmap(one, size, (0, None)) if size else one)(inputs, constants)

        return candidate

    def _one_walker(self, returned: Any) -> Results:
        outputs, _ = returned
        return agreement.results(
            jax.tree.map(lambda y: y[-1], outputs) if self._batch_size else outputs
        )

    def _difference(self, *pair: tuple[Trial, Results]) -> Difference | None:
        (_, wanted), (_, got) = pair
        inputs, constants = self._args
        allowed = agreement.tolerances(wanted, self._epsilon**0.5)
        if not any(agreement.differences(got, wanted, allowed)):
            return None

        def run(trial: Trial, xs: Sequence[Array]) -> Results:
            return self._one_walker(trial.program(xs, constants))

        methods = (partial(run, trial) for trial, _ in pair)
        allowed = agreement.with_rounding(allowed, inputs, self._epsilon, *methods)
        return next(agreement.differences(got, wanted, allowed), None)


def describe(setting: Setting) -> str:
    named = setting._asdict().items()
    return ", ".join(
        f"{name}={value!r}" for name, value in named if value is not None and value is not False
    )
