import contextlib
import gc
import os
import signal
import socket
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest

# A script that the tests start, and so no module to search for examples.
collect_ignore = ["flow/child.py"]
matplotlib.use("agg")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")
# Keeps what is traced for another backend apart in JAX's caches.
PRETENDED_BACKEND = jax.make_user_context()


def pytest_addoption(parser):
    parser.addoption("--optimize", action="store_true", help="compile as for users, 3 times slower")


def pytest_configure(config):
    # A shell ignores Ctrl-C for what it starts in the background, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Two workers' BLAS threads would spin against each other.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Tracing makes many lasting objects, which frequent collections would walk again and again.
    gc.set_threshold(200_000, 50, 1000)
    # Nearly all of the suite's time is compilation, so it takes the quickest kind.
    if not config.getoption("optimize"):
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for the processes that tests start
        jax.config.update("jax_traceback_in_locations_limit", 0)
        if jax.__version__.startswith("0.10."):  # later versions abort on flags that they lack
            os.environ["XLA_FLAGS"] = (
                "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
            )


def pytest_collection_modifyitems(items):
    # The longest go first, so that no worker is left with one of them at the end.
    items.sort(key=lambda item: item.get_closest_marker("examples") is None)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Linux allows a process 65,530 memory maps, and each compiled program holds several."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path, tmp_path_factory):
    """No test reaches another host, or the user's own downloads and compiled programs."""
    look_up = socket.getaddrinfo

    def guarded(host, *args, **kwargs):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture
def strict_dtypes():
    """Not for every test, since optax's Adam fails under it."""
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def full_precision():
    """For tests that call a network themselves. The package must need no such help."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def as_if_on(monkeypatch):
    """Makes the package take the branches that it takes on another backend."""

    with contextlib.ExitStack() as stack:

        def pretend(backend):
            monkeypatch.setattr(jax, "default_backend", lambda: backend)
            stack.enter_context(PRETENDED_BACKEND(backend))

        yield pretend


@pytest.fixture
def optimized():
    import support

    with support.optimizing():
        yield


@pytest.fixture(scope="session")
def _small_result():
    import support

    return support.small_sweep()


@pytest.fixture(scope="session")
def _full_result():
    import support

    return support.small_sweep(**support.EVERYTHING)


@pytest.fixture
def full_result(_full_result):
    """With two estimators, the baseline, a diagnostic and a probe."""
    return _full_result.copy(deep=True)


@pytest.fixture
def result(_small_result):
    return _small_result.copy(deep=True)
