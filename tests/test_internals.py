"""The package uses JAX's internals only in `compat.py`, and only those that its docstring lists.

An import shows where it comes from, but an attribute of an object does not. So every attribute that
the package reads must be its own, a builtin's or an array's, or be named here as public.
"""

import ast
import re
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest

import sparselap
from sparselap import compat

pytestmark = pytest.mark.core
TREES = {
    path: ast.parse(path.read_text("utf-8"))
    for path in sorted(Path(sparselap.__file__).parent.rglob("*.py"))
}
PUBLIC_MODULES = re.compile(
    r"jax\.(core\.(AbstractValue|ShapedArray|Tracer|eval_context|eval_jaxpr)\b|core$"
    r"|experimental\.(custom_partitioning|layout|sparse)\b|experimental$|(?!core|experimental))"
)
# The attributes of JAX's public classes, and then all others that are not JAX's.
PUBLIC = """
__jax_array__ as_text asarray auto_axes avals_in avals_out axis_names broadcast_arrays broadcast_to
client compile compute_capability consts constvars core_count ctx debug_info def_abstract_eval
def_effectful_abstract_eval def_impl def_partition def_vmap defjvp device_kind devices empty
enable_x64 eqns explicit_axes flatten_up_to flip func_name get_bind_params id idx in_avals invars
lhs_component_count lhs_precision_type local_devices manager manual_axes matvec memory_analysis
memory_stats mesh multiple_results name_stack num_leaves out_avals output_size_in_bytes outvars
pcast platform platform_version primitive pvary rhs_component_count rhs_precision_type rhs_spec
shared_memory_per_block_optin solve source_info temp_size_in_bytes to_tangent_aval traceback
unflatten update_axis_types use_abstract_mesh val

RULES TritonKernel TritonKernelCall __cause__ __closure__ __code__ __contains__ __defaults__
__dlpack__ __getitem__ __globals__ __index__ __kwdefaults__ __module__ __name__ __path__
__qualname__ __traceback__ _asdict _child _replace _step add_column add_row argval asm available
axhline bar_label barh cell_contents co_filename co_freevars co_name create_array_parameter default
digest dir export_html export_text f_code f_globals flush from_user fullmatch func get_file
get_label get_triton_dir hexdigest kwargs legend locator_params maps mass memory_info n_particles
new_child no_wrap opname parameters print ratio reset result rlimit scope set set_major_formatter
set_minor_formatter set_parse_math set_title set_yticks shared stairs submit suptitle texts to_proto
uniform vms with_traceback yaxis
"""
_FAMILIAR = np.ndarray, np.dtype, np.finfo(float), jax.Array, Counter, Path, type(re.match("", ""))
FAMILIAR = {
    name
    for kind in (*_FAMILIAR, list, set, str, bytes, int, range, slice)
    for name in dir(kind)
    if not name.startswith("_")
}


def imported(tree):
    """Return the full name of each name that a file imports."""
    names = {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names[alias.asname or alias.name] = module + alias.name
    return names


def full_name(node, imports):
    """Return the dotted name of an expression, if it starts with an imported name."""
    if isinstance(node, ast.Attribute):
        return (start := full_name(node.value, imports)) and f"{start}.{node.attr}"
    return imports.get(node.id) if isinstance(node, ast.Name) else None


def defined(tree):
    """Yield the attributes of the classes in a file."""
    for kind in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(kind):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                on_self = getattr(getattr(node, "value", None), "id", None) == "self"
                yield node.attr if on_self and isinstance(node, ast.Attribute) else None
        for node in kind.body:
            targets = getattr(node, "targets", [getattr(node, "target", node)])
            yield from (getattr(x, "id", getattr(x, "name", None)) for x in targets)


def used(tree):
    """Yield the attributes that a file uses on objects, and the strings that name private ones."""
    imports = imported(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not full_name(node, imports):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            yield getattr(node.args[1], "value", "")
        elif isinstance(node, ast.Compare) and getattr(node.left, "attr", "") == "__name__":
            yield from (x.value for x in node.comparators if isinstance(x, ast.Constant))
        elif isinstance(node, ast.Constant) and re.fullmatch(
            r"(_|process_)[a-z]\w+", str(node.value)
        ):
            yield node.value


def unexplained(tree):
    """Return what a file uses that is not known to be public."""
    return set(used(tree)) - FAMILIAR - set(PUBLIC.split()) - OURS - {""}


OURS = {name for tree in TREES.values() for name in defined(tree)}


def private_names(tree):
    imports = imported(tree)
    names = {*imports.values(), *(full_name(node, imports) for node in ast.walk(tree))}
    of_jax = (name for name in names if name and name.startswith("jax."))
    return [x for x in of_jax if re.search(r"\._(?!_version)", x) or not PUBLIC_MODULES.match(x)]


def test_only_public_modules_are_imported():
    assert not [name for tree in TREES.values() for name in private_names(tree)]


def test_all_else_lies_in_compat_and_is_listed():
    listed = set(re.findall(r"`(\w+)`", compat.__doc__))
    found = {
        (path.name, name)
        for path, tree in TREES.items()
        for name in unexplained(tree) - (listed if path.name == "compat.py" else set())
    }
    assert not found


def test_jax_is_not_patched():
    for path, tree in TREES.items():
        stores = (x for x in ast.walk(tree) if isinstance(getattr(x, "ctx", None), ast.Store))
        names = (full_name(x, imported(tree)) for x in stores if isinstance(x, ast.Attribute))
        assert not any(names), path


@pytest.mark.parametrize(
    "code",
    [
        'eqn.params["_prim"]',
        "rule.stores",
        "primitive.is_high = None",
        'getattr(trace, "frame")',
        'type(error).__name__ == "Secret"',
        "from jax._src import core",
        "import jax\njax.core.trace_ctx",
    ],
)
def test_an_addition_is_seen(code):
    assert unexplained(ast.parse(code)) or private_names(ast.parse(code))


def test_one_file_uses_jaxlib():
    users = [x.name for x, tree in TREES.items() if "jaxlib" in str(imported(tree).values())]
    assert users == ["launch.py"]


def test_only_compat_asks_what_this_jax_has():
    asking = re.compile(r"(has|get)attr\((jax|jnp|lax|core)\b|jax\.__version")
    assert [path.name for path in TREES if asking.search(path.read_text("utf-8"))] == ["compat.py"]
