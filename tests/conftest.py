from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The folder of real clips, recordings and format samples, which is not in the repository."""
    if not (SHARED / "recordings").is_dir():
        pytest.skip("needs the data folder ../shared")
    return SHARED
