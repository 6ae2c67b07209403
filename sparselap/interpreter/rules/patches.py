"""These are the rules for convolutions and pooling.

Each output reads a static patch of the image. With a kernel of size 3 and no padding, output `i`
reads the *taps* `i`, `i + 1` and `i + 2`. So a sparse Jacobian is gathered by patches, and then
contracted over the taps. If the result would be wide, the primitive itself is applied to each slot.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sparselap import sparsity
from sparselap.interpreter.graph import Params
from sparselap.interpreter.jet import Jet, Result
from sparselap.interpreter.rules.generic import nested_jvp
from sparselap.interpreter.rules.linear import on_array
from sparselap.interpreter.walk import Rule, Site
from sparselap.sparsity import Contraction, Jacobian


class Slide(NamedTuple):
    """A slide says how a patch moves along one axis of the image."""

    outputs: int
    taps: int
    stride: int
    before: int  # The padding.
    image_dilation: int
    tap_dilation: int


def _slides(params: Params, outputs: Sequence[int], taps: Sequence[int], *keys: str) -> list[Slide]:
    """Return the slide along each axis. `keys` name the image's and the taps' dilation."""
    before = (low for low, _ in params["padding"])
    dilations = (params[key] for key in keys)
    return list(map(Slide, outputs, taps, params["window_strides"], before, *dilations))


def _patches(image: Jacobian, slides: Mapping[int, Slide]) -> Jacobian:
    """Return the Jacobian of all patches, of the shape (taps, *outputs).

    A tap that falls into padding, or between dilated elements, is zero.
    """
    rank, sizes = len(image.shape), [slide.taps for slide in slides.values()]
    shape = [slides[a].outputs if a in slides else n for a, n in enumerate(image.shape)]
    grid = np.indices((math.prod(sizes), *shape), sparse=True)
    coordinates, inside = {}, np.ones((1,) * (rank + 1), bool)
    for (axis, slide), tap in zip(slides.items(), sparsity.unravel(grid[0], sizes), strict=True):
        dilated = grid[axis + 1] * slide.stride + tap * slide.tap_dilation - slide.before
        at, between = np.divmod(dilated, slide.image_dilation)
        inside = inside & (between == 0) & (at >= 0) & (at < image.shape[axis])
        coordinates[axis] = at.clip(0, image.shape[axis] - 1)
    kept = {axis: axis + 1 for axis in range(rank) if axis not in slides}
    return sparsity.take(image, (math.prod(sizes), *shape), coordinates, kept, inside)


def _narrow_patches(
    site: Site, image: Jacobian, slides: Mapping[int, Slide], *mixed: int
) -> Jacobian | None:
    """Return the patches, if their sum over the taps and the `mixed` axes should stay sparse."""
    if not slides or 0 in (*image.shape, *site.shape) or image.is_zero or sparsity.is_dense(image):
        return None
    patches = _patches(image, slides)
    narrow = sparsity.sums_narrowly(patches, [0, *(axis + 1 for axis in mixed)], patches.shape[0])
    return patches if narrow else None


def _convolution(site: Site, image: Jet, kernel: Jet) -> Jet | Sequence[Result]:
    """Differentiate a convolution, by patches if the kernel is constant and that stays sparse."""
    params = site.params
    if kernel.tracked or params["batch_group_count"] > 1:
        return nested_jvp(site, image, kernel)
    (batch, channels, *space), weights, out = params["dimension_numbers"]
    outputs, sizes = [site.shape[a] for a in out[2:]], [kernel.value.shape[a] for a in weights[2:]]
    steps = _slides(params, outputs, sizes, "lhs_dilation", "rhs_dilation")
    slides = dict(zip(space, steps, strict=True))
    if not (patches := _narrow_patches(site, image.jacobian, slides, channels)):
        return nested_jvp(site, image, kernel, inputs=[[batch], ()], outputs=[out[:1]], loss=None)
    taps, groups = patches.shape[0], params["feature_group_count"]
    patches = sparsity.transpose(patches, [0, *(a + 1 for a in (batch, *space, channels))])
    *places, count = patches.shape[1:]
    patches = sparsity.reshape(patches, (taps, *places, groups, count // groups))
    matrix = jnp.transpose(kernel.value, weights).reshape(groups, -1, count // groups, taps)
    labels = tuple(range(len(places)))
    spec = Contraction(
        ("tap", *labels, "group", "in"),
        ("group", "out", "in", "tap"),
        (*labels, "group", "out"),
        params["precision"],
        site.node.outputs[0].dtype,
    )
    jacobian = sparsity.contract(patches, matrix, spec)
    jacobian = sparsity.reshape(jacobian, (*places, site.shape[out[1]]))
    jacobian = sparsity.transpose(jacobian, np.argsort([out[0], *out[2:], out[1]]).tolist())
    laplacian = (
        None if image.laplacian is None else site.node.bind(image.laplacian, kernel.value)[0]
    )
    return Jet(site.value, jacobian, laplacian)


def _pooling(site: Site, image: Jet) -> Jet | Sequence[Result]:
    """Sum the derivatives over each patch, or take those of its largest or smallest element."""
    sizes = site.params["window_dimensions"]
    steps = _slides(site.params, site.shape, sizes, "base_dilation", "window_dilation")
    every = dict(enumerate(steps))
    slides = {a: x for a, x in every.items() if x[:5] != (image.jacobian.shape[a], 1, 1, 0, 1)}
    if not (patches := _narrow_patches(site, image.jacobian, slides)):
        axes = [axis for axis in every if axis not in slides]
        return nested_jvp(site, image, inputs=[axes], outputs=[axes], loss=None)
    of_array = partial(on_array, partial(_patches, slides=slides))
    laplacians = None if image.laplacian is None else of_array(image.laplacian)
    if site.node.name != "reduce_window_sum":  # The first of equal extremes wins, as in JAX.
        values = of_array(image.value if site.node.name == "reduce_window_max" else -image.value)
        values = jnp.where(of_array(jnp.ones_like(image.value)) != 0, values, -jnp.inf)
        first = values.argmax(0) == lax.broadcasted_iota(np.int32, values.shape, 0)
        patches = sparsity.select(patches, first)
        laplacians = None if laplacians is None else jnp.where(first, laplacians, 0)
    laplacian = None if laplacians is None else laplacians.sum(0)
    return Jet(site.value, sparsity.sum_over(patches, [0]), laplacian)


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _pooling,
    "reduce_window_max": _pooling,
    "reduce_window_min": _pooling,
}
