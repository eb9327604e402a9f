import shutil

import pytest

from experiments.clips import clip_videos
from tests.evaluation.scenes import write_clips
from trust_jax.data.dataset import labelled_recordings
from trust_jax.errors import InputError


def test_a_recordings_name_gives_its_clip_and_condition(tmp_path):
    write_clips(tmp_path, [3], ("clear", "night", "blur"))
    (tmp_path / "recordings/clip0.clear.npz").rename(tmp_path / "recordings/clip0.npz")
    found = {
        video.name: (video.clip, video.labels.tags["timeofday"][0], video.labels.tags["weather"][0])
        for video in clip_videos(tmp_path)
    }
    assert found == {
        "clip0": ("clip0", "daytime", "clear"),
        "clip0.blur": ("clip0", "daytime", "blur"),
        "clip0.night": ("clip0", "night", "clear"),
    }


def test_recordings_that_cannot_be_paired_are_refused(tmp_path):
    recordings, labels = write_clips(tmp_path, [3]) / "recordings", tmp_path / "clips"
    stranger = shutil.copy(recordings / "clip0.clear.npz", tmp_path / "other.npz")
    for given, message in (
        ([stranger], "Unknown labelled video 'other'"),
        ([recordings, recordings], "same name"),
        ([labels], "holds no recordings"),
        ([tmp_path / "absent"], "does not exist"),
    ):
        with pytest.raises(InputError, match=message):
            labelled_recordings(given, labels)


def test_a_motchallenge_split_is_both_recordings_and_labels(shared):
    videos = labelled_recordings([shared / "mot15"], shared / "mot15")
    assert [video.name for video in videos] == ["ETH-Sunnyday", "TUD-Campus", "Venice-2"]
    assert all(len(video.load()) == len(video.labels.frames) for video in videos)
