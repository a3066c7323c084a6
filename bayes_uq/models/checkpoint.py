"""Checkpoints in the Hugging Face layout: finding them and reading them."""

import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from bayes_uq.errors import InputError
from bayes_uq.models.hub import INDEX, WEIGHTS, find_folder

# Options that change the computation in any family, and that none of ours implements.
_NEVER_SUPPORTED: Mapping[str, tuple] = {
    "quantization_config": (None,),
    "auto_map": (None, {}),
    "pruned_heads": (None, {}),
    "add_cross_attention": (None, False),
    "is_encoder_decoder": (None, False),
}
_FINGERPRINT_BLOCKS, _FINGERPRINT_BLOCK_BYTES = 4, 1024  # sampled from every tensor


class Checkpoint:
    """A folder holding `config.json` and safetensors weights, which are read one at a time.

    Attributes:
        name: The hub id or path that the checkpoint was opened by.
        folder: Where its files are.
        config: The contents of `config.json`.
        generation_config: The contents of `generation_config.json`, or `{}`.
        tensor_names: The names of all tensors, over all shards.
    """

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.config = self.read_json("config.json")
        if not self.config:
            raise InputError(f"{name} has no config.json. Give a model saved by save_pretrained.")
        self.generation_config = self.read_json("generation_config.json")
        self._shards = {shard: self._open_shard(shard) for shard in self._shard_names()}
        self._files = {key: file for file in self._shards.values() for key in file.offset_keys()}
        self.tensor_names = frozenset(self._files)

    @property
    def repair(self) -> str:
        """What to do about a damaged file. In the hub's cache, deleting it would delete a link."""
        if Path(self.name).expanduser().is_dir():
            return "Copy or download it again."
        return f"Run `hf cache rm model/{self.name}`, and it will be downloaded again."

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of a head's outputs in order, if the config gives any."""
        names = self.config.get("id2label") or {}
        return tuple(str(names[index]) for index in sorted(names, key=int))

    def read_json(self, filename: str) -> dict[str, Any]:
        """The object in one of the checkpoint's JSON files, or `{}` if there is no such file."""
        path = self.folder / filename
        if not path.is_file():
            return {}
        try:
            contents = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}). {self.repair}") from error
        if not isinstance(contents, dict):
            raise InputError(f"{path} must hold a JSON object.")
        return contents

    def tensor(self, name: str) -> np.ndarray:
        """One tensor, in the dtype and layout that it was saved in."""
        if name not in self._files:
            raise InputError(f"{self.name} has no tensor {name!r}, which its config calls for.")
        file = self._files[name]
        stored = file.get_slice(name).get_dtype()
        if stored not in ("F64", "F32", "F16", "BF16"):
            raise InputError(
                f"{self.name} stores {name!r} as {stored}. Quantised weights are not supported: "
                "use a float32, float16 or bfloat16 checkpoint."
            )
        return file.get_tensor(name)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the config and of each tensor's name, shape, dtype and 4 KB of its values.

        Training changes nearly every value of the tensors that it touches, so a sample tells
        fine-tuned weights apart without reading gigabytes. Location and sharding play no part.
        """
        digests = {}
        for shard in self._shards:
            with (self.folder / shard).open("rb", buffering=0) as file:
                header_size = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(header_size))
                header.pop("__metadata__", None)
                for name, entry in header.items():
                    start, end = entry["data_offsets"]
                    size = min(_FINGERPRINT_BLOCK_BYTES, end - start)
                    digest = hashlib.sha256()
                    for offset in np.linspace(start, end - size, _FINGERPRINT_BLOCKS, dtype=int):
                        file.seek(8 + header_size + offset)
                        digest.update(file.read(size))
                    digests[name] = [entry["dtype"], entry["shape"], digest.hexdigest()]
        config = {
            key: value
            for key, value in self.config.items()
            if key not in ("_name_or_path", "transformers_version")
        }
        summary = json.dumps([config, digests], sort_keys=True)
        return hashlib.sha256(summary.encode()).hexdigest()[:16]

    def _shard_names(self) -> list[str]:
        if (self.folder / WEIGHTS).is_file():
            return [WEIGHTS]
        shards = sorted(set(self.read_json(INDEX).get("weight_map", {}).values()))
        if not shards:
            raise InputError(
                f"{self.name} has no {WEIGHTS}. Pickled weights (.bin, .pt) can run code and are "
                "never read: convert them with transformers' save_pretrained."
            )
        for shard in shards:
            if Path(shard).name != shard or not (self.folder / shard).is_file():
                raise InputError(f"{self.name} lacks the shard {shard}. {self.repair}")
        return shards

    def _open_shard(self, shard: str) -> Any:
        path = self.folder / shard
        try:
            # The pages of a mapped file would count as resident memory, beside the loaded model.
            return safe_open(path, framework="numpy", backend="pread")
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is truncated or damaged ({error}). {self.repair}") from error


def open_checkpoint(name: str | Path) -> Checkpoint:
    """Open a local folder or a hub id. A model in the hub cache opens without the network.

    Examples:
        >>> open_checkpoint("tests/data/checkpoints/gpt2").config["model_type"]
        'gpt2'
    """
    return Checkpoint(str(name), find_folder(name))


def check_options(config: Mapping[str, Any], supported: Mapping[str, tuple]) -> None:
    """Refuse a config that sets an option to a value outside `supported[option]`.

    An absent option passes, so each tuple should hold the option's default. Quantisation, remote
    code, pruned heads and cross-attention are refused for every family.

    Examples:
        >>> check_options({"hidden_act": "mish"}, {"hidden_act": ("gelu", "relu")})
        Traceback (most recent call last):
        bayes_uq.errors.InputError: The checkpoint sets hidden_act='mish', which is not \
implemented. Supported: 'gelu', 'relu'.
    """
    for option, values in {**_NEVER_SUPPORTED, **supported}.items():
        if option in config and config[option] not in values:
            allowed = ", ".join(repr(value) for value in values)
            raise InputError(
                f"The checkpoint sets {option}={config[option]!r}, which is not implemented. "
                + (f"Supported: {allowed}." if option in supported else "Use one without it.")
            )
