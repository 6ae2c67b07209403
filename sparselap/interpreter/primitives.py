"""One table says what each primitive is, for every analysis that looks at a graph.

An analysis asks `node.has(Trait.LINEAR)` and keeps no list of names. The table states facts about
the primitives, whether or not they have a rule, so writing a rule does not change it. A primitive
without a row has no traits, and each analysis then assumes nothing about it.

>>> Trait.LINEAR in TRAITS["transpose"]
True
>>> sorted(named(Trait.CUSTOM_DERIVATIVE))
['custom_jvp_call', 'custom_vjp_call']
"""

from enum import Flag, auto


class Trait(Flag):
    """A trait is a fact about a primitive. Traits combine with `|`."""

    # Where the elements of the result come from.
    MOVE = auto()  # Each is a copy of an operand's element, or a fill value.
    RESHAPE = auto()  # A move that changes only the shape.
    IDENTITY = auto()  # A move that returns its operands as they are.
    HINT = auto()  # An identity that only steers XLA or the types, so a kernel may leave it out.
    SUM = auto()  # Each is a sum of some of the operands' elements.
    ELEMENTWISE = auto()  # Each is computed from the operands' elements at its own position.
    SELECTION = auto()  # Each is one of the operands' elements at its own position.
    EXTREMUM = auto()  # Each is the largest or the smallest of some of the operands' elements.

    # What function it computes.
    EXACT = auto()  # It does no arithmetic, so it cannot round.
    ARITHMETIC = auto()  # A sum, difference, product or quotient, element by element.
    LINEAR = auto()  # Linear in all its floating operands together.
    NONLINEAR = auto()  # Linear in none of its operands. A product has neither trait.
    EQUALITY = auto()  # A test for a special value.
    FLAT = auto()  # Its derivative is zero.
    # Elementwise, and real or holomorphic, so that one number describes each first derivative.
    # This trait alone gives a primitive the rule in `rules/elementwise.py`.
    SMOOTH = auto()
    FINITE_SLOPE = auto()  # Smooth, and its slope is finite wherever its operand is.
    SMOOTH_AT_ZERO = auto()  # Though not mild, it has an ordinary curvature at tiny operands.
    MILD = auto()  # Its second derivative is bounded by about 1: see `magnitudes.py`.

    # How it runs.
    CONTROL_FLOW = auto()  # It runs jaxprs that the interpreter walks in their turn.
    CUSTOM_DERIVATIVE = auto()  # It calls a function that brings its own derivative rule.
    MESH_CAST = auto()  # It changes only what an array's type says about a device mesh.
    RUN_TIME = auto()  # Its result may differ between trace time and run time.


_MOVE = Trait.MOVE | Trait.EXACT | Trait.LINEAR
_IDENTITY = _MOVE | Trait.IDENTITY
_HINT = _IDENTITY | Trait.HINT
_ARITHMETIC = Trait.ELEMENTWISE | Trait.ARITHMETIC
_SMOOTH = Trait.ELEMENTWISE | Trait.NONLINEAR | Trait.SMOOTH
_EXTREMUM = Trait.EXTREMUM | Trait.NONLINEAR

_TABLE = {
    # Moves
    "broadcast_in_dim concatenate pad rev slice split stack tile transpose unstack": _MOVE,
    "dynamic_slice dynamic_update_slice gather": _MOVE,
    "reshape squeeze": _MOVE | Trait.RESHAPE,
    "device_put name optimization_barrier": _IDENTITY,
    "copy": _HINT | _ARITHMETIC | Trait.MILD,
    "pvary": _HINT | Trait.MESH_CAST,
    "sharding_constraint": _IDENTITY | Trait.MESH_CAST,
    "mesh_cast reshard": Trait.MESH_CAST,
    "iota": Trait.EXACT,
    "stop_gradient": Trait.EXACT | Trait.FLAT,
    # Our own identities, which a transform meets when it is applied to another's result
    "cpu_barrier cpu_copy cpu_cotangent_barrier cuda_barrier cuda_row_major indices": _HINT,
    "fenced settled": _IDENTITY,
    # Elementwise functions
    "add add_any neg sub": _ARITHMETIC | Trait.LINEAR | Trait.MILD,
    "div mul": _ARITHMETIC,
    "complex conj convert_element_type imag real": Trait.ELEMENTWISE | Trait.LINEAR,
    "fma reduce_precision": Trait.ELEMENTWISE,
    "abs rem": Trait.ELEMENTWISE | Trait.NONLINEAR,
    "cos erf erfc logistic sin tanh": _SMOOTH | Trait.FINITE_SLOPE | Trait.MILD,
    "one_minus_square square": _SMOOTH | Trait.FINITE_SLOPE | Trait.MILD,
    "asinh atan": _SMOOTH | Trait.FINITE_SLOPE | Trait.SMOOTH_AT_ZERO,
    "acos asin atanh cosh exp exp2 expm1 log1p sinh tan": _SMOOTH | Trait.SMOOTH_AT_ZERO,
    "bessel_i0e bessel_i1e erf_inv": _SMOOTH | Trait.SMOOTH_AT_ZERO,
    "cbrt integer_pow log log2 polynomial pow rsqrt sqrt": _SMOOTH,
    "acosh atan2 regularized_incomplete_beta zeta": _SMOOTH,
    "digamma igamma igammac lgamma polygamma": _SMOOTH,
    "ceil floor round": Trait.NONLINEAR | Trait.FLAT,
    "ge gt le lt sign": Trait.NONLINEAR,
    "eq is_finite ne": Trait.EQUALITY,
    "select_n": Trait.SELECTION | Trait.EXACT,
    "clamp": Trait.SELECTION | Trait.NONLINEAR,
    "max min": Trait.SELECTION | _EXTREMUM,
    # Functions along axes
    "cumsum reduce_sum scatter-add": Trait.SUM | Trait.LINEAR,
    "scatter": Trait.SUM,  # Unless it applies a function, as `array.at[i].apply(f)` does.
    "cummax cummin reduce_max reduce_min scatter-max scatter-min": _EXTREMUM,
    "argmax argmin cumprod reduce_prod sort top_k": Trait.NONLINEAR,
    # Calls
    "cond remat2 scan while": Trait.CONTROL_FLOW,
    "custom_jvp_call custom_vjp_call": Trait.CUSTOM_DERIVATIVE,
    "axis_index platform_index psum pure_callback rng_uniform": Trait.RUN_TIME,
}
TRAITS = {name: traits for names, traits in _TABLE.items() for name in names.split()}
assert len(TRAITS) == sum(len(names.split()) for names in _TABLE), "A name has two rows."


def named(traits: Trait) -> frozenset[str]:
    """Return the names of the primitives that have any of `traits`."""
    return frozenset(name for name, own in TRAITS.items() if own & traits)
