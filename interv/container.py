"""How tensors are stored: as safetensors, with a version, JSON fields and a checksum in the metadata."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from interv.errors import IntervError
from interv.files import write_atomically


@dataclass(frozen=True)
class Container:
    content: str  # "intervention" or "trace"
    version: int

    def write(self, path: str | os.PathLike[str], tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> None:
        stored = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        metadata = {name: json.dumps(value) for name, value in fields.items()}
        metadata |= {"content": f"interv.{self.content}", "format_version": str(self.version)}
        write_atomically(path, safetensors.torch.save(stored, metadata | {"sha256": _digest(stored, metadata)}))

    def read(self, path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        if not Path(path).is_file():
            raise IntervError(f"{path} is not a file. Give the .safetensors file of a saved {self.content}.")
        try:
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("content") != f"interv.{self.content}":
                    raise IntervError(f"{path} is not an interv {self.content}. Give one that interv saved.")
                if (version := metadata.get("format_version")) != str(self.version):
                    raise IntervError(
                        f"{path} has format version {version}, and this release reads {self.version}. Upgrade interv."
                    )
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise corrupt(path, error) from error
        if metadata.pop("sha256", None) != _digest(tensors, metadata):
            raise corrupt(path, "its checksum does not match")
        del metadata["content"], metadata["format_version"]
        return tensors, {name: json.loads(value) for name, value in metadata.items()}


def corrupt(path: str | os.PathLike[str], cause: object) -> IntervError:
    return IntervError(f"{path} is corrupt or not a safetensors file ({cause}). Copy or save it again.")


def _digest(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}{tensor.dtype}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
