import pytest

from tests.fakes import SquareDetector, squares, write_video
from trust_jax.cli.main import main
from trust_jax.models import detector as detectors


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `trust-jax` in this process, and returns its exit status and standard error."""
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    def cli(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, capsys.readouterr().err

    return cli


@pytest.fixture
def detector(monkeypatch):
    """A detector of squares in place of any model. `loads` counts how often one was asked for."""
    detector = SquareDetector()
    detector.loads = 0

    def load(model, classes, size, tile_size, **others):
        detector.loads, detector.classes = detector.loads + 1, classes
        detector.origin = detector.origin._replace(size=size or 0, tile_size=tile_size or 0)
        return detector

    monkeypatch.setattr(detectors, "load_detector", load)
    return detector


@pytest.fixture
def video(tmp_path, monkeypatch):
    """Twelve frames of squares, in a working folder of their own."""
    monkeypatch.chdir(tmp_path)
    return write_video(tmp_path / "vidéo 1.mp4", squares(12))


@pytest.fixture
def detect(cli, detector, video):
    def detect(*arguments, inputs=(video,), out="out", status=0):
        found, error = cli("detect", *inputs, f"--out={out}", "--model=squares", *arguments)
        assert found == status, error
        return error

    return detect
