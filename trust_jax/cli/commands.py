"""The commands: each takes its paths and options, calls a job, and prints what came of it.

A docstring is the command's --help. A job is imported only once the flags have been checked.
"""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from trust_jax import options
from trust_jax.data.video.streams import parse_inputs
from trust_jax.detection import methods
from trust_jax.errors import UsageError
from trust_jax.segmentation import presets


def detect(inputs: list[str], to: options.OutOptions, chosen: options.DetectOptions) -> None:
    """Detect, adapt and track objects in videos, cameras, frames or recordings.

        trust-jax detect drive.mp4 --classes="car,traffic light" --out=out/drive

    INPUT is a video, a folder of frames, an image, a recording (.npz), a MOTChallenge det.txt, a
    COCO results file, or a camera, pipe or URL, which Ctrl-C ends. --out gets detections.jsonl,
    annotated.mp4 and a summary. The default model is IDEA-Research/grounding-dino-tiny.
    """
    parse_inputs(inputs)  # A missing file is refused without the wait for JAX.
    from trust_jax.jobs.detect import describe, detect

    for folder in detect(inputs, out=to.out, **vars(chosen)):
        print(describe(folder))


def record(
    inputs: list[str],
    to: options.OutOptions,
    chosen: options.RecordOptions,
    job: options.HostOptions,
) -> None:
    """Run a detector once and save its outputs, so that detect can replay any method.

        trust-jax record drive.mp4 --classes=car,person --out=drive.npz

    INPUT is a video, a folder of frames, an image, or a camera or stream, which Ctrl-C ends.
    Several files, a folder of them or a SHIFT folder go to a folder --out, one recording each.
    If it is interrupted, run it again to carry on.
    """
    parse_inputs(inputs)  # A missing file is refused without the wait for JAX.
    from trust_jax import hosts
    from trust_jax.jobs.record import record

    hosts.join(job)
    with hosts.together():
        paths = record(inputs, to.out, chosen)
    print(*paths, sep="\n")


def render(inputs: list[str], to: options.OutOptions, chosen: options.RenderOptions) -> None:
    """Draw the results of detect on their video again, or beside the detector's own boxes.

        trust-jax render out/drive --compare --out=comparison.mp4

    INPUT is a folder that detect wrote. No network runs, so it is quick to try another threshold.
    """
    from trust_jax.jobs.render import render

    print(f"Wrote {render(_only(inputs), to.out, **vars(chosen))} frames to {to.out}")


def evaluate(inputs: list[str], chosen: options.EvaluateOptions) -> None:
    """Score the results of detect against labels.

        trust-jax evaluate out/drive --labels=labels.json --class_map=person:pedestrian

    INPUT is a folder that detect wrote, or one with several inside. It prints mAP; the precision,
    recall and F1 of the boxes shown; and HOTA, IDF1 and tracks per object. It writes metrics.json.
    """
    from trust_jax.evaluation.report import format_report
    from trust_jax.jobs.evaluate import evaluate

    print(format_report(evaluate(Path(_only(inputs)), chosen)))


def export(inputs: list[str], to: options.OutOptions, chosen: options.ExportOptions) -> None:
    """Turn the results of detect into a training set, or convert them for another tool.

        trust-jax export out/drive --format=yolo --every=10 --out=dataset
        trust-jax export out/drive --format=coco --out=results.json

    INPUT is a folder that detect wrote, or one with several inside. yolo, coco_dataset and cvat
    write a folder with the frames as images. The others write results, which with --labels have
    that file's image ids, category ids and frame names, and only its frames and classes.
    """
    from trust_jax.evaluation.export import export
    from trust_jax.jobs.signals import interruptible

    if not chosen.format:
        raise UsageError("Say what to write with --format. See --help.")
    with interruptible():
        counts = export(_only(inputs), to.out, chosen.format, chosen)
    for path, count in counts.items():
        print(f"Wrote {count} boxes to {path}")


def tune(
    inputs: list[str], to: options.OutOptions, chosen: options.TuneOptions, job: options.HostOptions
) -> None:
    """Search a method's settings on labelled recordings.

        trust-jax tune recordings --labels=clips --out=settings.json

    INPUT is NAME.npz, NAME.CONDITION.npz or a folder of them, where NAME is a labelled video. It
    reports the gain on clips held out from the search, and writes a file for detect --settings.
    """
    from trust_jax import hosts
    from trust_jax.jobs.tune import format_tuned, tune

    hosts.join(job)
    with hosts.together():
        tuned = tune(inputs, out=to.out, **vars(chosen))
    print(format_tuned(tuned, chosen))
    print(f"Wrote {to.out}, for `trust-jax detect --settings`.")


def segment(inputs: list[str], to: options.OutOptions, chosen: options.SegmentOptions) -> None:
    """Segment images or a video while adapting a SegFormer to them.

        trust-jax segment foggy_images --out=out/fog

    INPUT is a folder, an image, a video, or a split of Cityscapes or ACDC. --out gets masks/,
    overlays, the adapted model/ and, with labels, metrics.json. The default model is NVIDIA's
    Cityscapes SegFormer-B0.
    """
    from trust_jax.jobs.segment import segment

    print(segment(_only(inputs), to.out, chosen))


def _only(inputs: list[str]) -> str:
    if len(inputs) > 1:
        raise UsageError(f"Give one INPUT, not {len(inputs)}. See --help.")
    return inputs[0]


class Command(NamedTuple):
    """A function of this file, whose annotations name its options, and its methods for --help."""

    run: Callable[..., None]
    methods: dict[str, str] | None = None


def _described(registry: ModuleType) -> dict[str, str]:
    return {
        name: method.description + " The default." * (name == registry.DEFAULT_METHOD)
        for name, method in registry.METHODS.items()
    }


COMMANDS = {
    "detect": Command(detect, _described(methods)),
    "record": Command(record),
    "render": Command(render),
    "evaluate": Command(evaluate),
    "export": Command(export),
    "tune": Command(tune, _described(methods)),
    "segment": Command(segment, _described(presets)),
}
