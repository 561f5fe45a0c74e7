"""Reads a Llama as transformers publishes it, from a folder or from the Hugging Face hub.

`open_model` checks all that it can from the small files and the shards' headers. Only
`Published.download` fetches weights.
"""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import numpy as np
import safetensors
from huggingface_hub import errors

from jmp_rewrite.examples import llama_config
from jmp_rewrite.examples.llama_config import LlamaConfig, Place
from jmp_rewrite.examples.tokenizer import Tokenizer

CONFIG, INDEX, ONLY_SHARD = "config.json", "model.safetensors.index.json", "model.safetensors"
# What an export takes along unchanged.
COMPANIONS = [
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
]
_TABLE, _HEAD = Place("table").name, Place("head").name


class Tensor(NamedTuple):
    """A tensor's entry in its shard's header."""

    shard: str
    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Published:
    folder: Path
    repo: str | None  # If it is from the hub. The folder is then named after its commit.
    config: LlamaConfig
    tokenizer: Tokenizer
    tensors: dict[str, Tensor]

    @property
    def is_bfloat16(self) -> bool:
        return all(self.tensors[place.name].dtype == "BF16" for place in self.config.tensors)

    def download(self) -> None:
        shards = sorted({tensor.shard for tensor in self.tensors.values()})
        if missing := [shard for shard in shards if not (self.folder / shard).exists()]:
            hub.snapshot_download(str(self.repo), revision=self.folder.name, allow_patterns=missing)
        has_a_copy = "head" not in self.config.shapes and _HEAD in self.tensors
        if has_a_copy and not np.array_equal(self.read(Place("head")), self.read(Place("table"))):
            raise ValueError(
                f"config.json ties {_HEAD} to {_TABLE}, but they differ. Set tie_word_embeddings "
                "to false to use both."
            )

    def read(self, place: Place) -> np.ndarray:
        """One tensor as it is published, copied out of its memory-mapped shard."""
        tensor = self.tensors[place.name]
        with safetensors.safe_open(self.folder / tensor.shard, "numpy") as shard:
            return shard.get_tensor(tensor.name)

    def fingerprint(self) -> str:
        """Tells models apart, wherever they are stored, by the first rows of every tensor."""
        digest = hashlib.sha256(json.dumps(self.config.model).encode())
        for tensor in (self.tensors[place.name] for place in self.config.tensors):
            with safetensors.safe_open(self.folder / tensor.shard, "numpy") as shard:
                digest.update(shard.get_slice(tensor.name)[: min(64, tensor.shape[0])].tobytes())
        return digest.hexdigest()[:16]


def open_model(name_or_folder: str) -> Published:
    folder, repo = Path(name_or_folder).expanduser(), None
    if not folder.is_dir():
        folder, repo = _download_small_files(name_or_folder), name_or_folder
    config = llama_config.parse(read_json(folder / CONFIG))
    tokenizer = Tokenizer(read_json(folder / "tokenizer.json"), config.shapes["table"].shape[0])
    tensors = _list_tensors(folder, repo)
    if "head" not in config.shapes and _HEAD in tensors:  # A tied pair may have either name.
        tensors.setdefault(_TABLE, tensors[_HEAD])
    _check_tensors(tensors, config)
    return Published(folder, repo, config, tokenizer, tensors)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ValueError(
            f"{path.parent} has no {path.name}. Give --model a whole model and its tokenizer, as "
            "save_pretrained writes them in transformers."
        ) from None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}. Restore the published file.") from None


def _download_small_files(repo: str) -> Path:
    try:
        return Path(hub.snapshot_download(repo, allow_patterns=[CONFIG, INDEX, *COMPANIONS]))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"--model {repo} is not a folder, and the hub does not give it: {error}\n"
            "Check the name. For a gated model, accept its terms and run `hf auth login`."
        ) from None


def _list_tensors(folder: Path, repo: str | None) -> dict[str, Tensor]:
    """Other files are ignored, and so is a tensor in another shard than the index gives for it."""
    if not (folder / INDEX).exists():
        return {tensor.name: tensor for tensor in _read_header(folder, repo, ONLY_SHARD)}
    index = read_json(folder / INDEX).get("weight_map", {})
    found = (t for shard in sorted(set(index.values())) for t in _read_header(folder, repo, shard))
    return {t.name: t for t in found if index.get(t.name) == t.shard}


def _read_header(folder: Path, repo: str | None, shard: str) -> list[Tensor]:
    try:
        if repo and not (folder / shard).exists():
            header = hub.parse_safetensors_file_metadata(repo, shard, revision=folder.name).tensors
            return [Tensor(shard, name, x.dtype, tuple(x.shape)) for name, x in header.items()]
        with safetensors.safe_open(folder / shard, "numpy") as file:
            slices = ((name, file.get_slice(name)) for name in file.offset_keys())
            return [Tensor(shard, name, x.get_dtype(), tuple(x.get_shape())) for name, x in slices]
    except (FileNotFoundError, errors.EntryNotFoundError):
        fix = (
            f"{INDEX} lists it, so the copy is incomplete. Download the model again."
            if (folder / INDEX).exists()
            else "Only safetensors are read. Load the model with transformers, and save it again."
        )
        raise ValueError(f"{repo or folder} has no {shard}. {fix}") from None
    except (safetensors.SafetensorError, errors.SafetensorsParsingError) as error:
        raise ValueError(
            f"{shard} in {repo or folder} is damaged: {error}. Download it again. In a git clone, "
            "run `git lfs pull`."
        ) from None


def _check_tensors(tensors: dict[str, Tensor], config: LlamaConfig) -> None:
    shapes = {place.name: shape for place, shape in config.tensors.items()}
    for tensor in (tensors[name] for name in shapes if name in tensors):
        if tensor.dtype not in ("BF16", "F16", "F32"):
            raise ValueError(
                f"{tensor.name} is stored as {tensor.dtype}, and only BF16, F16 and F32 are read. "
                "If the model is quantized, use the one that it was made from, with --lora and "
                "--bits to quantize it here."
            )
    if missing := shapes.keys() - tensors.keys():
        fix = (
            "If the head is the embedding table, set tie_word_embeddings to true in config.json."
            if missing == {_HEAD}
            else "Download the model again, and check that config.json is its own."
        )
        raise ValueError(f"The checkpoint has no {_first_of(missing)}. {fix}")
    # Older checkpoints store the rotary frequencies, which config.json determines.
    unused = {name for name in tensors.keys() - {*shapes, _HEAD} if not name.endswith(".inv_freq")}
    if unused:
        raise ValueError(
            f"The checkpoint has {_first_of(unused)}, which the Llama in config.json would leave "
            "out. Choose another --model, or extend llama.py."
        )
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ValueError(
                f"{name} has the shape {tensors[name].shape}, and config.json implies {shape}. "
                "Use the config.json that was published with these weights."
            )


def _first_of(names: Collection[str]) -> str:
    return min(names) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")
