"""What the file names in a label file say about which frame each image is."""

import collections
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from urllib.parse import unquote

from natsort import index_natsorted, ns

from trust_jax.data.images import IMAGE_SUFFIXES

CVAT_FRAME = re.compile(r"frame_\d{6}(\.(png|jpe?g))?", re.IGNORECASE)
"""CVAT's name for a video's frame, which holds its true number, counted from 0."""

ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp|avif))*\.rf\.\w+$", re.IGNORECASE)

# Label Studio puts one hash before a name when it is uploaded, and another when it is exported.
_UPLOAD_PREFIX = re.compile(
    r"^([\da-f]{8}__)?([\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}-|[\da-f]{8}-)?"
)


def base_name(path: str) -> str:
    """Returns the last part of a path that was written on any system."""
    return PureWindowsPath(path).name


def stem(name: str) -> str:
    """Drops an image's suffix, since tools convert between formats."""
    before, dot, suffix = name.rpartition(".")
    return before if dot + suffix.lower() in IMAGE_SUFFIXES else name


def as_uploaded(name: str) -> str:
    """Returns an image's stem without what Label Studio or Roboflow added to it."""
    return _UPLOAD_PREFIX.sub("", ROBOFLOW_SUFFIX.sub("", stem(unquote(name))))


def positions(labelled: Sequence[str], files: Sequence[str]) -> list[int]:
    """Returns where each labelled image is among `files`, or -1.

    Names are compared exactly, without suffixes, and as uploaded; the way that finds most wins.
    """

    def loose(name: str) -> str:  # The tools also replace spaces and punctuation.
        return re.sub(r"[\W_]+", "", name.casefold())

    found = []
    for ours, theirs in (
        (labelled, files),
        (map(stem, labelled), map(stem, files)),
        ((loose(as_uploaded(name)) for name in labelled), (loose(stem(name)) for name in files)),
    ):
        places = collections.defaultdict(list)
        for place, name in enumerate(theirs):
            places[name].append(place)
        found.append([places[name][0] if name and len(places[name]) == 1 else -1 for name in ours])
    return min(found, key=lambda places: places.count(-1))


def numbers_in(names: Sequence[str]) -> list[int] | None:
    """Returns the counter in each name, or None unless the names differ in one number alone."""
    plain = [as_uploaded(name) for name in names]
    # What looks like an upload's hash may be the counter itself, as in 00000001-left.jpg.
    for spelling in [ROBOFLOW_SUFFIX.sub("", stem(name)) for name in names], plain:
        parts = [re.split(r"(\d{1,18})", name) for name in spelling]
        if len({tuple(name[::2]) for name in parts}) == 1:
            counters = list(zip(*(name[1::2] for name in parts), strict=True))
            varying = [column for column in counters if len(set(column)) > 1]
            if len(varying) == 1 or (spelling is plain and counters and not varying):
                return list(map(int, (varying or counters)[-1]))
    return None


def ranks(names: Sequence[str]) -> list[int]:
    """Returns each name's place in the order of their counters, or else of a folder's listing."""
    order = index_natsorted(numbers_in(names) or names, alg=ns.IGNORECASE)
    return sorted(range(len(names)), key=order.__getitem__)
