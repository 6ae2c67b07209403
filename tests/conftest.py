import gc
import os
import re

import jax
import pytest
from hypothesis import HealthCheck, settings

from tests import effort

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
settings.register_profile("quick", max_examples=12, derandomize=True, **_common)
settings.register_profile("thorough", max_examples=60, derandomize=True, **_common)
settings.register_profile(
    "long",
    max_examples=int(os.environ.get("PROGRAMS", 5000)),
    derandomize=False,
    print_blob=True,
    **_common,
)


def pytest_configure(config):
    if cache := getattr(config, "cache", None):  # Many programs repeat.
        jax.config.update("jax_compilation_cache_dir", str(cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if not config.getoption("hypothesis_profile", None):
        effort.THOROUGH |= config.args_source == pytest.Config.ArgsSource.ARGS
        settings.load_profile("thorough" if effort.THOROUGH else "quick")


def pytest_collection_modifyitems(config, items):
    """A quick run leaves out what is marked slow. A choice of names or markers gets those too."""
    plain = config.option.markexpr.startswith("not ") and not config.option.keyword
    if plain and not effort.THOROUGH and config.args_source != pytest.Config.ArgsSource.ARGS:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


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
