"""What each command can be asked for. A field is both a flag and a keyword in Python.

Nothing heavy is imported here, so that `--help` and a mistyped flag are answered at once.
"""

import dataclasses
import pkgutil
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, dataclass_transform

from absl import flags

from trust_jax.data.class_names import check_names, read_class_names
from trust_jax.data.settings_file import TunedSettings, read_settings
from trust_jax.detection.methods import DEFAULT_METHOD, METHODS
from trust_jax.errors import InputError, UsageError, unknown_name

Parser = Callable[[Any], Any]
"""Takes a flag's text or a Python value, and raises ValueError for a bad one."""

_MAX_COUNT = 2**31 - 1  # Frames are numbered in 32 bits.


def flag(help: str | Callable[[], str], parse: Parser = str, default: Any = None) -> Any:
    """Declares an option. One that `bool` parses is a switch."""
    return dataclasses.field(default=default, metadata={"help": help, "parse": parse})


def _within(kind: type, low: float, high: float = _MAX_COUNT) -> Parser:
    def parse(value: Any) -> Any:
        if not low <= (number := kind(str(value))) <= high:
            raise ValueError(f"it must be from {low:,} to {high:,}")
        return number

    return parse


def _count_or_auto(value: Any) -> int | str:
    if value != "auto" and not str(value).isdecimal():
        raise ValueError("it must be auto or a whole number from 1")
    return value if value == "auto" else _within(int, 1)(value)


def _one_of(names: Sequence[str] | str, help: str, default: str | None = None) -> Any:
    """Declares a choice among `names`, or among the keys of the registry "module:NAME"."""

    def known() -> list[str]:
        return list(pkgutil.resolve_name(names) if isinstance(names, str) else names)

    def parse(value: Any) -> Any:
        if value != default and value not in known():
            raise ValueError(f"it must be one of {', '.join(known())}")
        return value

    return flag(lambda: f"{help} One of {', '.join(known())}.", parse, default)


def _path(value: Any) -> Path:
    if value == "":
        raise ValueError("it needs a path")
    return Path(value).expanduser()


def _as_given(value: Any) -> Any:
    return value


def _names(value: Any) -> tuple[str, ...]:
    """A blank name is a doubled or trailing comma."""
    return tuple(filter(None, flags.ListParser().parse(value) if isinstance(value, str) else value))


def _class_names(value: Any) -> tuple[str, ...]:
    names = _names(dict.fromkeys(value.values()) if isinstance(value, Mapping) else value)
    if not all(isinstance(name, str) for name in names):
        raise ValueError("it takes names, or a dictionary from class ids to names")
    return names


def _width_and_height(value: Any) -> tuple[int, int]:
    text = value if isinstance(value, str) else "x".join(map(str, value))
    if not (sides := re.fullmatch("([1-9][0-9]{0,5})x([1-9][0-9]{0,5})", text)):
        raise ValueError("it must be like 960x540")
    return int(sides[1]), int(sides[2])


def _pairs(pattern: str, example: str, parse: Parser) -> Parser:
    def split(pair: str) -> tuple[str, ...]:
        if not (parts := re.fullmatch(pattern, pair)):
            raise ValueError(f"it takes pairs such as {example}, not {pair!r}")
        return parts.groups()

    def parse_all(value: Any) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, item in (
            value.items() if isinstance(value, Mapping) else map(split, _names(value))
        ):
            if found.setdefault(name, parse(item)) != parse(item):
                raise ValueError(f"it names {name!r} twice")
        return found

    return parse_all


@dataclass_transform(kw_only_default=True)
@dataclasses.dataclass
class Options:
    """Base class: each subclass is a dataclass whose values are parsed as it is made."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(kw_only=True)(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given, parse = getattr(self, field.name), field.metadata["parse"]
            value = field.default if given is None else given
            try:
                setattr(self, field.name, value if value is None else parse(value))
            except (TypeError, ValueError) as error:
                raise UsageError(f"Bad --{field.name}={value}: {error}.") from None
        for pair in ("resume", "overwrite"), ("classes", "classes_file"):
            if all(getattr(self, name, None) for name in pair):
                raise UsageError("Choose one of --{} and --{}.".format(*pair))


class OutOptions(Options):
    out: Path = flag("Where to write. Required.", _path)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.out:
            raise UsageError("Say where to write with --out. See --help.")


class ReplaceOptions(Options):
    overwrite: bool = flag("Replace what this command wrote to --out before.", bool, False)


class RunOptions(ReplaceOptions):
    resume: bool = flag("Carry on from where the results in --out stopped.", bool, False)
    max_frames: int | None = flag("Stop after this many frames of each input.", _within(int, 1))


class ModelOptions(Options):
    model: Any = flag("A Hugging Face id or a folder.", _as_given)
    revision: str | None = flag("The model's commit or branch on the hub.")


class DetectorOptions(ModelOptions):
    classes: Any = flag("What to look for, as in car,traffic light.", _class_names)
    classes_file: Path | None = flag("The same from a file: one name a line, or JSON.", _path)
    size: int | None = flag("The short side that the network sees.", _within(int, 1))
    tile_size: int | None = flag("Also look at tiles of this side in pixels.", _within(int, 1))
    dtype: str = _one_of(["float32", "bfloat16"], "The network's number type.", "float32")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes_file:
            self.classes, self.classes_file = read_class_names(self.classes_file), None
        if self.classes:
            check_names(self.classes)


class FootageOptions(DetectorOptions, RunOptions):
    fps: float | None = flag(
        "Frames a second, in place of the input's own times.", _within(float, 0.001, 10_000)
    )
    detect_every: Any = flag(
        "Run the detector on every K-th frame only, or with auto where the pixels call for it.",
        _count_or_auto,
        1,
    )
    motion: bool | None = flag("Measure how the pixels move. Default: if it is of use.", bool)
    views: bool | None = flag(
        "Vary what the detector sees. Default: only in detect, with trust_plus.", bool
    )
    exposure: bool | None = flag("Correct dense fog before every pass, in place of views.", bool)
    live: bool = flag("Treat a pipe or URL as a camera: take its newest frame.", bool, False)
    every_frame: bool = flag("Make a live stream wait, so that no frame is dropped.", bool, False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.motion is False and (self.views or self.detect_every == "auto"):
            raise UsageError("--views and --detect_every=auto need the motion. Drop --nomotion.")
        if self.views is None and (self.exposure is not None or self.motion is False):
            self.views = False


class SettingsOptions(Options):
    method: Any = flag("The method; see the list below.", _as_given)
    settings: Any = flag("A JSON file of the method's settings.", _as_given)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.settings and not isinstance(self.settings, Mapping):
            in_file, self.settings = read_settings(_path(self.settings))
            self.method = self.method or in_file
        if not isinstance(self.settings, TunedSettings):
            self.settings = dict(self.settings or {})


class MethodOptions(SettingsOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.method = self.method or DEFAULT_METHOD
        if isinstance(self.method, str) and self.method not in METHODS:
            raise unknown_name("method", self.method, METHODS)
        if not (isinstance(self.method, str) or hasattr(self.method, "step")):
            raise InputError(f"method must be a name or an Adapter, not {self.method!r}.")


class HostOptions(Options):
    distributed: bool = flag("Share the videos in a Slurm, MPI or TPU job.", bool, False)
    coordinator: str | None = flag("HOST:PORT of process 0, to start hosts by hand.")
    num_processes: int | None = flag("How many processes --coordinator joins.", _within(int, 1))
    process_id: int | None = flag("Which of them this is, counted from 0.", _within(int, 0))


class ThresholdOptions(Options):
    threshold: float | None = flag(
        "The score from which a box is shown. Default: what suits the detector.",
        _within(float, 0, 1),
    )
    class_thresholds: Any = flag(  # The number follows the last : or =, so a name may hold either.
        "Other thresholds for some classes, as in car:0.5,traffic light:0.2.",
        _pairs(r"(.*\S)\s*[:=]\s*(\d+\.?\d*|\.\d+)", "car:0.5", _within(float, 0, 1)),
        "",
    )


class DetectOptions(ThresholdOptions, MethodOptions, FootageOptions):
    scoring: str | None = _one_of(["objectness", "paper"], "How the paper's methods score a box.")
    offline: bool = flag("Also use later frames: steadier boxes and fewer gaps.", bool, False)
    video: Path | None = flag("A recording's footage, to draw on and to follow the pixels.", _path)
    score_scale: str | None = _one_of(
        ["saturating", "graded", "moderate"], "Whether true boxes score near 1, 0.4-0.9 or 0.3-0.7."
    )
    image_size: Any = flag("WIDTHxHEIGHT, for a det.txt or COCO results file.", _width_and_height)
    coco_labels: Path | None = flag("The label file whose ids COCO results use.", _path)
    first_frame: int | None = flag("A detection file's number for the first frame.", int)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings |= {"scoring": self.scoring} if self.scoring else {}


class RenderOptions(ThresholdOptions, ReplaceOptions):
    threshold: float | None = flag(
        "The score from which a box is shown. Default: the run's.", _within(float, 0, 1)
    )
    video: Any = flag("The footage, if the run has none or cannot find it.", _as_given)
    compare: bool = flag("Show the detector's own boxes beside the adapted ones.", bool, False)
    trails: bool = flag("Draw where each track has been.", bool, False)


class RecordOptions(FootageOptions):
    drift: str | None = _one_of("trust_jax.data.drift:DRIFTS", "Add synthetic weather.")
    drift_profile: str = _one_of("trust_jax.data.drift:PROFILES", "The drift's course.", "ramp")


class SegmenterSizeOptions(Options):
    size: Any = flag("WIDTHxHEIGHT that the network sees.", _width_and_height)


class SegmentOptions(SettingsOptions, SegmenterSizeOptions, ModelOptions, RunOptions):
    labels: Path | None = flag("A folder of label images, used only for scoring.", _path)
    exposure: bool | None = flag("Correct fog and darkness. Default: the method's choice.", bool)
    compare: bool = flag("Show the unadapted model's masks beside the adapted ones.", bool, False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings |= {} if self.exposure is None else {"exposure": self.exposure}


class ClassMapOptions(Options):
    class_map: Any = flag(
        "The labels' names for requested classes, as in person:pedestrian.",
        _pairs(r"([^:]*[^:\s])\s*:\s*([^:]+)", "person:pedestrian", str),
        "",
    )


class LabelOptions(ClassMapOptions):
    labels: Any = flag("A label file or folder, in any format of docs/labels.md.", _path)
    first_frame: int | None = flag(
        "The labels' number for a video's first frame. MOTChallenge's frame 1 counts as 0.", int
    )

    def require_labels(self) -> None:
        if not self.labels:
            raise UsageError("Say where the labels are with --labels. See --help.")


class PairingOptions(LabelOptions):
    video: str | None = flag("Which labelled video the run shows, if its name does not say.")


class EvaluateOptions(PairingOptions):
    baseline: Path | None = flag("Another method's results, to report the gain over it.", _path)


class ExportOptions(PairingOptions, ReplaceOptions):
    """The flags of `export`: labels, class_map, video, first_frame, boxes, every and overwrite."""

    video: str | None = flag(
        "For a training set, the footage, if the run cannot find it. Otherwise the video's name."
    )
    format: str | None = _one_of("trust_jax.data.formats.registry:WRITERS", "What to write.")
    boxes: str | None = _one_of(
        ["all", "shown", "tracked"],
        "Whether to keep the weak boxes that mAP needs, only those that reach the threshold, or "
        "only those that also have a track. Default: shown for training sets and csv, tracked for "
        "MOT, else all.",
    )
    every: int = flag("Export only frames 0, N, 2N and so on.", _within(int, 1), 1)


class TuneOptions(MethodOptions, LabelOptions, ReplaceOptions):
    search: Sequence[str] = flag("The settings to vary. Default: all numeric ones.", _names, ())
    trials: int = flag("How many settings to try, in batches of 8.", _within(int, 2), 64)
    metric: str = _one_of(
        ["map50", "map", "f1", "hota"], "Maximise mAP@0.5, mAP@[.5:.95], F1 or HOTA.", "map50"
    )
    held_out: Sequence[str] = flag("Clips to keep out of the search. Default: a third.", _names, ())
    seed: int = flag("Fixes the split and the search.", _within(int, 0, 2**32 - 1), 0)
