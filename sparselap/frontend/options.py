"""These options change how a Laplacian is computed, but not what it is."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Literal

from sparselap.frontend import arguments
from sparselap.interpreter.rules.dot import PRECISIONS
from sparselap.sparsity import Threshold, is_threshold

JacobianPrecision = Literal["tensorfloat32", "bfloat16"] | None


@dataclass(frozen=True)
class Options:
    """`Options` holds and checks what every transform takes. See `forward_laplacian`."""

    threshold: Threshold = "auto"
    chunk_size: int | None = None
    jacobian_precision: JacobianPrecision = None
    axis_name: Hashable | None = None
    kernels: bool = False
    sparse: bool = False  # Only `jacobian` and `hessian` take this one.

    def __post_init__(self) -> None:
        """Raise an error that names the option if any has a bad value."""
        if not is_threshold(self.threshold):
            raise arguments.invalid(
                "sparsity_threshold",
                self.threshold,
                '"auto", a count (an int such as 6), a share of the inputs (a float between 0 and '
                "1), or 0 for dense Jacobians",
            )
        if self.chunk_size is not None:
            arguments.check_count(self.chunk_size, "chunk_size")
        names = self.axis_name if isinstance(self.axis_name, tuple) else (self.axis_name,)
        if not all(isinstance(x, Hashable) for x in names) or not 0 < len(names) == len(set(names)):
            wanted = "a mesh axis's name, or a tuple of different names"
            raise arguments.invalid("axis_name", self.axis_name, wanted)
        if self.jacobian_precision not in (None, *PRECISIONS):
            wanted = f"{' or '.join(map(repr, PRECISIONS))}, or None for the values' own precision"
            raise arguments.invalid("jacobian_precision", self.jacobian_precision, wanted)
        for name, flag in ("kernels", self.kernels), ("sparse", self.sparse):
            if not isinstance(flag, bool):
                raise arguments.invalid(name, flag, "True or False", TypeError)
        if self.kernels and not find_spec("triton"):
            raise arguments.error(
                ImportError,
                "kernels=True needs Triton, which is not installed. On Linux, run "
                '`pip install "sparselap[kernels]"`, or drop the option.',
            )

    def dense(self) -> "Options":
        """Return these options with sparsity off, as a full matrix `a` needs.

        Such a matrix couples all directions, so the options that split them are refused.
        """
        for name in ("chunk_size", "axis_name"):
            if getattr(self, name) is not None:
                raise arguments.error(
                    ValueError,
                    f"a matrix `a` couples all directions, so `{name}` cannot split them. Drop "
                    f"`{name}`, or pass a diagonal `a`, one for each particle, or `sigma`.",
                )
        return replace(self, threshold=0)
