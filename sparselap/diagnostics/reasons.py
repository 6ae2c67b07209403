"""This module words the reason and the remedy for each way in which sparsity ends."""

from typing import Literal, NamedTuple

from sparselap.diagnostics.attribution import Origin
from sparselap.diagnostics.steps import End
from sparselap.sparsity import Threshold

Reason = Literal["over the threshold", "truly dense", "run-time index", "no sparse rule"]

_ADVICE: dict[str, tuple[Reason, str]] = {
    "dense": (
        "truly dense",
        "No option changes that. If the model allows, do costly work before this point.",
    ),
    "seed": (
        "truly dense",
        "The input is a Triple, whose Jacobian is dense. Compute it inside the function instead.",
    ),
    "off": ("over the threshold", 'This threshold turns sparsity off. Leave it at "auto".'),
    "index": (
        "run-time index",
        "If the index can be known while tracing, close over it as a NumPy array. Otherwise "
        "gather each row's sources from a padded list, or do the costly work before this point.",
    ),
    "order": (
        "run-time index",
        "The order depends on the values. Do the work on each element first, and sort last.",
    ),
    "primitive": (
        "no sparse rule",
        "Write it with slices and arithmetic, or do the work on each element before it.",
    ),
    "custom": (
        "no sparse rule",
        "A custom_laplacian rule sees all that its arguments depend on. Write the function for "
        "one row, and `jax.vmap` it.",
    ),
    "loop": (
        "no sparse rule",
        "A carry that keeps widening, or reads a new row in each step, is stored dense. Unroll "
        "a short loop in Python, or `jax.vmap` the rows and reduce them afterwards.",
    ),
}


class Explanation(NamedTuple):
    """An `Explanation` holds the three fields of a `Row` that say why sparsity ends there."""

    reason: Reason
    detail: str
    remedy: str


def explanation(end: End, origin: Origin, threshold: Threshold) -> Explanation:
    """Word one loss of sparsity, `end`, in the operation at `origin`, for the user."""
    widths = f"{end.before} to {end.after}" if end.after != end.before else str(end.after)
    detail = f"width {widths} in {origin.operation}"
    detail += f", probably because of {end.since}" if end.since else ""
    detail += f" (from {origin.callers[0]})" if origin.callers else ""
    if end.cause in ("seed", "off"):
        detail = "the input is dense"
    if end.cause != "threshold":
        reason, remedy = _ADVICE[end.cause]
        return Explanation(reason, detail, remedy)
    if threshold == "auto":
        remedy = (
            f'"auto" expects the dense form to cost less. sparsity_threshold={end.needed} keeps it '
            "sparse, and `tune` times both."
        )
    else:
        remedy = f'Leave sparsity_threshold at "auto", or raise it to {end.needed}.'
    return Explanation("over the threshold", detail, remedy)
