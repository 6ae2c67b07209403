import gc
import os
import re
from collections import defaultdict

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests.effort import THOROUGH

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
if not os.environ.get("OPTIMISE"):  # Compiling is most of a test's time.
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):  # XLA's older code generator is twice as quick.
        os.environ.setdefault(
            "XLA_FLAGS",
            "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
        )
# Triton reads this when it is imported, so one process either interprets or compiles.
os.environ.setdefault("TRITON_INTERPRET", "0" if jax.default_backend() == "gpu" else "1")
gc.set_threshold(200_000)  # Tracing makes many objects, and few of them are garbage.

# `--hypothesis-profile long` tries fresh programs on every run.
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile(
    "seeded", max_examples=60 if THOROUGH else 12, derandomize=True, **_common
)
settings.register_profile(
    "long",
    max_examples=int(os.environ.get("PROGRAMS", 5000)),
    derandomize=False,
    print_blob=True,
    **_common,
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Many programs repeat, as at two thresholds that make no difference."""
    if cache := getattr(config, "cache", None):
        jax.config.update("jax_compilation_cache_dir", str(cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_modifyitems(config, items):
    """A quick run leaves out what is slow, and takes every third case of a test. A choice of
    files, names or markers gets all that it names."""
    plain = config.option.markexpr.startswith("not ") and not config.option.keyword
    if THOROUGH or not plain or config.args_source != pytest.Config.ArgsSource.TESTPATHS:
        return
    cases, kept = defaultdict(list), set()
    for item in items:
        if not item.get_closest_marker("slow"):
            cases[item.function].append(item)
    for found in cases.values():
        kept.update(found[::3])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(autouse=True, scope="module")
def _leave_nothing_behind():
    with jax.default_matmul_precision(None):  # An older JAX's own Hessian of `pinv` changes it.
        yield
    jax.clear_caches()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """With `JAX_SCAN3=1`, a test that needs a loop ends in our refusal, or in JAX's."""
    try:
        return (yield)
    except (AssertionError, NotImplementedError) as error:
        if os.environ.get("JAX_SCAN3") and re.search("jax_scan3|Scan3|`new_ref`", str(error)):
            pytest.xfail("JAX's next scan is unsound")
        raise
