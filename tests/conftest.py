import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"

# The inputs are tiny, so compiling is most of the time, and these flags make it two to three
# times as quick. With XLA_FLAGS set to nothing, everything is compiled as it is for users.
QUICK_COMPILATION = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
)


def pytest_configure(config):
    """Sets JAX up before a test imports it. The processes that tests start inherit all of this."""
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILATION))
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # A tenth of compiling.
    gc.set_threshold(100_000)  # Tracing makes many objects, and each collection visits them all.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # The workers share a cache. JAX compiles again if it meets an entry that is being written.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:Error reading persistent compilation cache")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="xla-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    # A shell's background job ignores Ctrl-C, and the tests that end a camera so would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The folder of real clips, recordings and format samples, which is not in the repository."""
    if not (SHARED / "recordings").is_dir():
        pytest.skip("needs the data folder ../shared")
    return SHARED
