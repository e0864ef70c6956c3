"""Named tensors in safetensors files, with a format version."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ridgeline._sparse import stored

FORMAT_VERSION = 1
QUANT_METHOD = "ridgeline"
"""What transformers' configurations call this format."""
# Under transformers' own name, `save` could replace a folder's dense weights.
OUR_NAME, _THEIR_NAME = "sparse.safetensors", "model.safetensors"
_MAPPINGS = 64
_VERSION_KEY = "ridgeline_format_version"
_ALIASES_KEY = "ridgeline_aliases"


def write(tensors: dict[str, Tensor], path: Path) -> None:
    """The file is replaced whole, or not at all. A tensor under several names is stored once."""
    path = (path / OUR_NAME if path.is_dir() else path).resolve()
    unique, aliases = _without_aliases(tensors)
    metadata = {
        "format": "pt",
        "sparsity_format": "sparse-24-bitmask",
        _VERSION_KEY: str(FORMAT_VERSION),
        _ALIASES_KEY: json.dumps(aliases),
    }
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder does not exist")
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        draft.touch(exist_ok=False)
        mode = draft.stat().st_mode  # safetensors may make a file that only its owner can read
        safetensors.torch.save_file(unique, draft, metadata)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        shutil.copymode(path, draft) if path.exists() else draft.chmod(mode)
        draft.replace(path)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)


def _without_aliases(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    first_names: dict[object, str] = {}
    storages: set[object] = set()
    unique, aliases = {}, {}
    for name, tensor in tensors.items():
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if first_names.setdefault(view, name) != name and tensor.numel() > 0:
            aliases[name] = first_names[view]
            continue
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        unique[name] = (
            tensor.detach()
            .to("cpu", memory_format=torch.contiguous_format, copy=storage in storages)
            .contiguous()
        )
        storages.add(storage)
    return unique, aliases


def read(path: Path) -> dict[str, Tensor]:
    """From a file, or a folder with one file or an index of several. Errors name the file."""
    if not path.is_dir():
        return _read_file(path)
    index = path / f"{_THEIR_NAME}.index.json"
    candidates = (path / OUR_NAME, path / _THEIR_NAME, index)
    found = next((file for file in candidates if file.exists()), candidates[0])
    if found == candidates[0] and any(
        map(_is_from_save_pretrained, path.glob("model*.safetensors"))
    ):
        raise ValueError(
            f"{path} has both {OUR_NAME} and the files of save_pretrained. Remove the older"
        )
    if found != index:
        return _read_file(found)
    tensors: dict[str, Tensor] = {}
    for name in _shard_names(index):
        shard = _read_file(path / name)
        if repeated := shard.keys() & tensors.keys():
            raise ValueError(f"{path / name}: {min(repeated)} is in another shard too")
        tensors |= shard
    return tensors


def _is_from_save_pretrained(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        names = Index([path]).dtypes
        return any(f"{prefix}weight" in names for prefix in stored.prefixes_in(names))
    return False


def _shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if all(Path(name).name == name for name in names):
            return names
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError(f"{index}: this must be JSON whose weight_map names files in its folder")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """safetensors checks the header against the file's length, and maps the file into memory."""
    path.open("rb").close()  # for the usual errors, with the file's name
    try:
        with safetensors.safe_open(path, "pt") as file:
            # Other tools write the first version, unmarked.
            version = (file.metadata() or {}).get(_VERSION_KEY, "1")
            if version != str(FORMAT_VERSION):
                raise ValueError(
                    f"{path}: its format version is {version}, and this release reads up to"
                    f" {FORMAT_VERSION}. Upgrade Ridgeline"
                )
            yield file
    except (safetensors.SafetensorError, RuntimeError, TypeError) as error:
        raise ValueError(f"{path}: truncated, damaged or not safetensors ({error})") from None


class Index:
    """Reads a few tensors at a time. Each maps its file anew, and so leaves no pages behind."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.dtypes: dict[str, str] = {}
        """Of all tensors, as safetensors names them."""
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118  (it is no dict)
                    self.dtypes[name], self._paths[name] = file.get_slice(name).get_dtype(), path

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Those of them that there are."""
        tensors = {}
        for name in self._paths.keys() & names:
            with _opened(self._paths[name]) as file:
                tensors[name] = file.get_tensor(name)
        return tensors


def _read_file(path: Path) -> dict[str, Tensor]:
    with _opened(path) as file:
        notes, names = file.metadata() or {}, file.keys()
    # A mapping's pages stay in memory until its last tensor goes. So each serves only a few, and
    # sparse weights, which go first, are together.
    names.sort(key=lambda name: name.rpartition(".")[2] in stored.KEYS)
    tensors: dict[str, Tensor] = {}
    count = len(names) // _MAPPINGS + 1
    for first in range(0, len(names), count):
        with _opened(path) as file:
            tensors |= {name: file.get_tensor(name) for name in names[first : first + count]}
    try:
        aliases = json.loads(notes.get(_ALIASES_KEY, "{}"))
        return {alias: tensors[name] for alias, name in aliases.items()} | tensors
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{path}: {_ALIASES_KEY} must map names to tensors in the file") from None
