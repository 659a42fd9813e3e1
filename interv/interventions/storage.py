"""The container of a saved intervention: safetensors, with a version, JSON fields and a checksum in its metadata."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interv.errors import IntervError
from interv.files import write_atomically

FORMAT_VERSION = 1
_MARK = "interv.intervention"


def write(path: str | os.PathLike[str], tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> None:
    stored = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = {name: json.dumps(value) for name, value in fields.items()}
    metadata |= {"content": _MARK, "format_version": str(FORMAT_VERSION)}
    write_atomically(path, safetensors.torch.save(stored, metadata | {"sha256": _digest(stored, metadata)}))


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not Path(path).is_file():
        raise IntervError(f"{path} is not a file. Give the intervention.safetensors that a diagnosis wrote.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("content") != _MARK:
                raise IntervError(f"{path} is not an interv intervention. Give a file that interv saved.")
            if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
                raise IntervError(
                    f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade interv."
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise corrupt(path, error) from error
    if metadata.pop("sha256", None) != _digest(tensors, metadata):
        raise corrupt(path, "its checksum does not match")
    return tensors, {name: json.loads(v) for name, v in metadata.items() if name not in ("content", "format_version")}


def corrupt(path: str | os.PathLike[str], cause: object) -> IntervError:
    return IntervError(f"{path} is corrupt or not a safetensors file ({cause}). Copy or save it again.")


def _digest(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
