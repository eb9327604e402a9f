import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.fakes import read_lines
from trust_jax import read_video


def test_the_demo_tracks_real_cars_and_people_with_real_weights(tmp_path):
    command = [sys.executable, "-m", "experiments.demo", "--max_frames=100", "--detect_every=8"]
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "XLA_FLAGS": "",  # Compiled as it is for users.
    }
    demo = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    if "cannot be fetched" in demo.stderr:
        pytest.skip("needs facebook/detr-resnet-50 from the Hugging Face hub")
    assert demo.returncode == 0, demo.stderr
    lines = read_lines(tmp_path / "out/demo")
    assert len(lines) == len(list(read_video(tmp_path / "out/demo/annotated.mp4"))) == 100
    comparison = [image.shape for _, image in read_video(tmp_path / "out/demo/comparison.mp4")]
    assert comparison == [(272, 2 * 640, 3)] * 100
    # The street scene starts at frame 76.
    seen = Counter((box["label"], box["track_id"]) for f in lines[76:] for box in f["detections"])
    tracked = {label for (label, track), count in seen.items() if track is not None and count > 1}
    assert {"car", "person"} <= tracked
