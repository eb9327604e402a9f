"""Fetches checkpoints from the Hugging Face hub, without ever depending on it for a cached one."""

import concurrent.futures
import contextlib
import fnmatch
import logging
import re
import textwrap
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
from huggingface_hub import constants, errors

from trust_jax.errors import InputError
from trust_jax.models.config import Config

SETTINGS_FILES = ["*config.json", "tokenizer.json", "vocab.txt"]
_BYTE_PAIR_FILES = ["vocab.json", "merges.txt", "special_tokens_map.json"]  # As OWL-ViT has.
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]

# Seconds without progress until the hub is given up. Weights reach the disk 10 MB at a time.
_PATIENCE = {"cached": 3.0, "settings": 20.0, "weights": 120.0}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.pt)(?<!\.pth)(?<!\.onnx)(?<!\.safetensors)")

logger = logging.getLogger(__name__)


def fetch(
    hub_id: str, revision: str | None, model_types: Collection[str], *, weights: bool
) -> Path:
    """Returns a model's folder in the cache, which is named after its commit.

    A cached model is brought up to date if the hub answers promptly, and else used as it is.

    Args:
        hub_id: The model's owner and name.
        revision: A commit, branch or tag.
        model_types: The kinds of model that an error may suggest instead.
        weights: Whether to download the weights of a new model, or only its settings.
    """
    if not _HUB_ID.fullmatch(hub_id):
        raise not_a_model(hub_id, model_types)
    revision = commit = revision or "main"
    repository = _cache() / f"models--{hub_id.replace('/', '--')}"
    cached = _snapshot(repository, revision)
    is_cached = is_complete(cached)
    patterns = SETTINGS_FILES + _BYTE_PAIR_FILES + (WEIGHT_FILES if weights or is_cached else [])

    def download() -> None:
        nonlocal commit
        commit = str(huggingface_hub.model_info(hub_id, revision=revision).sha)
        for name in huggingface_hub.list_repo_files(hub_id, revision=commit):
            if "/" not in name and any(fnmatch.fnmatchcase(name, p) for p in patterns):
                huggingface_hub.hf_hub_download(hub_id, name, revision=commit, tqdm_class=_SlowBar)

    # Some set this to years, to mean no limit, and from 25 days the client's `select` overflows.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
    patience = _PATIENCE["cached" if is_cached else "weights" if weights else "settings"]
    try:
        _unless_stalled(download, repository / "blobs", patience)
    except Exception as error:  # The client raises its own, its HTTP library's and OS errors.
        if not is_cached:
            raise InputError(
                f"Model {hub_id!r} is not a local folder and cannot be fetched from the Hugging "
                f"Face hub: {_explain(error, revision)}{_alternatives(model_types)}"
            ) from error
        if commit not in (revision, cached.name):
            logger.warning("Using the cached %s: its newer commit could not be fetched.", hub_id)
        return cached
    if commit not in (revision, cached.name):
        # The branch moves last, so that an interrupted update leaves the old commit in use.
        with contextlib.suppress(OSError):  # The cache may be read-only.
            (reference := repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(commit)
    return repository / "snapshots" / commit


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that should hold a checkpoint's tensors, or none if it names none."""
    if (path := folder / "model.safetensors").is_file():
        return [path]
    if not (path := folder / "model.safetensors.index.json").is_file():
        return []
    shards = Config.read(path).get("weight_map", dict[str, str]())
    return sorted({folder / Path(str(name)).name for name in shards.values()})


def is_complete(folder: Path) -> bool:
    """Whether a folder has all that loading needs. An interrupted download leaves only a part."""
    try:
        has_text = "text_config" in Config.read(folder / "config.json")
        shards = weight_files(folder)
    except InputError:
        return False
    needs = [["preprocessor_config.json", "processor_config.json"], *([s.name] for s in shards)]
    needs += [["tokenizer.json", "vocab.txt", "vocab.json"]] if has_text else []
    return bool(shards) and all(any((folder / name).is_file() for name in names) for names in needs)


def not_a_model(name: str, model_types: Collection[str]) -> InputError:
    """Returns the error for a name that is neither a checkpoint's folder nor an id on the hub."""
    return InputError(
        f"Model {name!r} is not a folder with a config.json, nor a Hugging Face id such as "
        "owner/name. Give either for a detector or a SegFormer in transformers' format. A single "
        "file, such as YOLO's .pt, needs a function for trust_jax.detect, as in "
        f"docs/own-detector.md.{_alternatives(model_types)}"
    )


def _cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser()


def _snapshot(repository: Path, revision: str) -> Path:
    """Returns where the cache keeps a revision, whether or not it is there."""
    with contextlib.suppress(OSError, ValueError):  # A commit has no reference.
        revision = (repository / "refs" / revision).read_text()
    return repository / "snapshots" / revision


def _unless_stalled(download: Callable[[], None], folder: Path, patience: float) -> None:
    """Waits for a download for as long as `folder` keeps changing.

    The client's own timeouts leave out some requests, name look-ups and servers that trickle. So
    it runs on a daemon thread, which can be abandoned without holding up the program's exit.
    """
    result = concurrent.futures.Future[None]()

    def run() -> None:
        try:
            download()
            result.set_result(None)
        except Exception as error:
            result.set_exception(error)

    def size() -> int | None:
        with contextlib.suppress(OSError):  # A file was renamed meanwhile.
            return sum(path.stat().st_size for path in folder.glob("*"))
        return None

    before = size()
    threading.Thread(target=run, name=__name__, daemon=True).start()
    while not concurrent.futures.wait([result], patience).done:
        if before == (before := size()):
            raise TimeoutError(f"nothing came for {patience:g} s")
    result.result()


class _SlowBar(huggingface_hub.utils.tqdm):
    """Stays hidden for files that arrive quickly."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})


def _explain(error: BaseException, revision: str) -> str:
    """Returns the cause and the way forward, in place of the client's several paragraphs."""
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__ or error
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no revision {revision!r}. Give one of its commits, branches or tags."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "it is unknown, private or gated. Check its name, or log in with `hf auth login`."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it, or give the folder of a copy of the model."
    cause = textwrap.shorten(str(error), 120).rstrip(".") or type(error).__name__
    if isinstance(error, errors.HfHubHTTPError):
        cause = f"the answer was HTTP {error.response.status_code}"
    return (
        f"{cause}. Check the network, any proxy and the space in {_cache()}, or run `hf download` "
        "on another machine and give the folder of the copy."
    )


def _alternatives(model_types: Collection[str]) -> str:
    """Returns a sentence that names the cached models of these types, if there are any."""
    names = []
    for folder in sorted(filter(is_complete, _cache().glob("models--*/snapshots/*"))):
        if Config.read(folder / "config.json").values.get("model_type") in tuple(model_types):
            repository = folder.parents[1]
            name = repository.name.removeprefix("models--").replace("--", "/")
            is_main = _snapshot(repository, "main") == folder
            names.append(name if is_main else f"{name} (revision {folder.name})")
    return f" These models are cached and need no network: {', '.join(names)}." if names else ""
