"""What the table, cost and sensitivity scripts share: their data and flags."""

import fnmatch
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from absl import flags

from experiments.clips import clip_videos
from experiments.harness import Output, run_program
from trust_jax import hosts
from trust_jax.cli import flags as option_flags
from trust_jax.data import shift
from trust_jax.data.dataset import LabelledRecording, labelled_recordings
from trust_jax.data.labels.table import Labels
from trust_jax.data.storage import check_writable, path_inside
from trust_jax.errors import InputError
from trust_jax.evaluation.benchmark import Benchmark
from trust_jax.jobs.detectors import load_detector
from trust_jax.jobs.record import Job, record_all
from trust_jax.options import ClassMapOptions, DetectorOptions, HostOptions, RecordOptions

PAPER_MODEL = "IDEA-Research/grounding-dino-base"

FLAGS = flags.FLAGS


class Data(NamedTuple):
    """The videos of a study, and whether they are SHIFT's."""

    videos: list[LabelledRecording]
    is_shift: bool

    def describe(self) -> str:
        recording = self.videos[0].load()
        return (
            f"{len(self.videos)} recordings of {len({video.clip for video in self.videos})} "
            f"{'SHIFT sequences' if self.is_shift else 'clips'}; "
            f"detector: {recording.origin.detector or 'not named in the recordings'}; "
            f"classes: {', '.join(recording.spec.class_names)}."
        )

    def benchmark(self) -> Benchmark:
        return Benchmark(
            self.videos,
            option_flags.parsed(ClassMapOptions).class_map,
            lanes_per_device=FLAGS.lanes_per_device,
        )


def run(name: str, study: Callable[[], Output]) -> None:
    """Runs `study` as an absl program, and writes what it returns to --out."""
    flags.DEFINE_string(
        "data", "../shared", "SHIFT's root, or a folder with clips/ and recordings/."
    )
    flags.DEFINE_string("out", "out/experiments", "The folder for the table, JSON and plot.")
    flags.DEFINE_string("videos", "*", "Use only the videos whose names fit this pattern.")
    flags.DEFINE_string(
        "recordings", None, "Default: OUT/shift_recordings for SHIFT, else DATA/recordings."
    )
    flags.DEFINE_bool("record", True, "Run the detector on SHIFT sequences that lack a recording.")
    flags.DEFINE_integer("lanes_per_device", None, "Videos replayed at once on each device.", 1)
    for kind in ClassMapOptions, DetectorOptions, HostOptions:
        option_flags.define(kind)
    FLAGS.set_default("model", PAPER_MODEL)
    FLAGS["model"].help = "The detector for SHIFT: a Hugging Face id or a folder."
    FLAGS.set_default("classes", ",".join(shift.CLASS_NAMES))

    def main() -> None:
        hosts.join(option_flags.parsed(HostOptions))
        check_writable(Path(FLAGS.out))
        study().write(Path(FLAGS.out, name))

    run_program(name, main)


def load_data(wanted: Callable[[Labels], bool] = lambda labels: True) -> Data:
    """Returns the `wanted` videos of --data. SHIFT is recorded first, as far as it is not yet."""
    root = Path(FLAGS.data).expanduser()
    recordings = Path(FLAGS.recordings).expanduser() if FLAGS.recordings else None

    def is_wanted(name: str, labels: Labels) -> bool:
        return fnmatch.fnmatchcase(name, FLAGS.videos) and wanted(labels)

    if folder := shift.find_shift(root):
        videos = _shift_videos(folder, recordings or Path(FLAGS.out, "shift_recordings"), is_wanted)
    elif (root / "clips").is_dir():
        videos = clip_videos(root, recordings)
    else:
        raise InputError(f"{root} holds neither SHIFT nor a clips folder. Choose with --data.")
    videos = [video for video in videos if is_wanted(video.name, video.labels)]
    if not videos:
        raise InputError(f"No video in {root} has the name and conditions asked for.")
    return Data(videos, folder is not None)


def _shift_videos(
    folder: Path, recordings: Path, is_wanted: Callable[[str, Labels], bool]
) -> list[LabelledRecording]:
    if not FLAGS.record:
        return labelled_recordings([recordings], folder / shift.LABELS)
    sequences = {
        name: sequence
        for name, sequence in sorted(shift.read_shift(folder).items())
        if is_wanted(name, sequence.labels)
    }
    if not sequences:
        return []
    options = RecordOptions(**vars(option_flags.parsed(DetectorOptions)))
    jobs = {
        name: Job(s.open, path_inside(recordings, f"{name}.npz")) for name, s in sequences.items()
    }
    with hosts.together():
        record_all(list(jobs.values()), load_detector(options), options)
    return [
        LabelledRecording(name, name, sequences[name].labels, job.path)
        for name, job in jobs.items()
    ]
