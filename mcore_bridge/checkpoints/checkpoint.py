"""An opened checkpoint, and the description of its model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import translate
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.architecture.counts import FEW, unfilled
from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.dialects import Respelling
from mcore_bridge.checkpoints.optimizer_state import OptimizerState
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import folder_of, read_json
from mcore_bridge.formats.huggingface.assets import CONFIG, find_assets
from mcore_bridge.formats.huggingface.hub import locate
from mcore_bridge.formats.huggingface.quantisation import SIDE_FILES, scheme_of_side_files, split_scheme
from mcore_bridge.formats.torch_dist.reader import TorchDist
from mcore_bridge.mapping.layout import Layout, Placement
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store, TensorInfo, same_bits
from mcore_bridge.mapping.tuning import loss_warnings
from mcore_bridge.registry import Model

_MOST_LABELS = 1 << 20


def restated(config: Mapping[str, Any], keys: Sequence[str], value: Any) -> dict[str, Any]:
    """The config with this value wherever it or a config within it has one of the keys.

    transformers 4 builds each part of a model from that part's own config.
    """
    parts = {key: part for key, part in config.items() if key.endswith("_config") and isinstance(part, dict)}
    own = {key: value for key in keys if key in config}
    return {**config, **{key: restated(part, keys, value) for key, part in parts.items()}, **own}


class AsTrained(NamedTuple):
    """What a run's record says that its model computes, which the config in use may contradict."""

    arch: Architecture
    origin: str


@dataclass(frozen=True)
class Description:
    """All of a model but its weights."""

    config: dict[str, Any]
    origin: str
    assets: Mapping[str, Path] = field(default_factory=dict)  # with config.json, unless it was rebuilt
    quantization: dict[str, Any] | None = None  # taken out of the config, which describes the plain weights
    fault: str | None = None  # why no model may be made of it
    edited: Mapping[str, bytes] = field(default_factory=dict)  # small files that are written in the place of copies
    taken_from: Mapping[str, str] = field(default_factory=dict)  # the settings that do not come from `origin`
    as_trained: AsTrained | None = None

    @classmethod
    def of_folder(cls, folder: Path) -> "Description":
        if not (folder / CONFIG).exists():
            raise BridgeError(f"{folder} has no {CONFIG}. Put the model's own there.")
        config, scheme = split_scheme(read_json(folder / CONFIG))
        stale = (*SIDE_FILES, *([CONFIG] if scheme else []))
        assets = {name: path for name, path in find_assets(folder).items() if name not in stale}
        return cls(config, str(folder / CONFIG), assets, scheme or scheme_of_side_files(folder))

    @classmethod
    def of_model(cls, name: str) -> "Description":
        """The description of a Hugging Face model. `name` is a folder, a file in it, or a hub id."""
        path = locate(name, weights=False)
        return cls.of_folder(folder_of(path))

    @cached_property
    def model(self) -> Model:
        if self.fault:
            raise BridgeError(self.fault)
        return Model.for_any_job(self.config, self.origin)

    @property
    def is_supported(self) -> bool:
        try:
            return bool(self.model)
        except BridgeError:
            return False

    @property
    def trained_arch(self) -> Architecture | None:
        """What the record says, but for the settings that the tensors have decided since."""
        decided = {
            name: getattr(self.model.arch, name) for name in ("head", "mtp_layers", "tied_embeddings", "vocab_size")
        }
        return replace(self.as_trained.arch, **decided) if self.as_trained else None

    def noting(self, setting: str, origin: str) -> "Description":
        return replace(self, taken_from={**self.taken_from, setting: origin})

    def held_against(self, tensors: Iterable[TensorInfo], origin: object, few: int = FEW) -> "Description":
        """This description, checked against the tensors.

        It gives no model if it counts more layers or experts than the tensors of `origin` could fill.
        """
        if counts := unfilled(self.model.arch, tensors, few):
            way_out = "Check that the config belongs to these weights and that the checkpoint is complete."
            return replace(self, fault=f"{self.origin} does not fit {origin}: it counts {counts}. {way_out}")
        return self

    def stated_dtype(self, default: str) -> str:
        return self.config.get("dtype") or self.config.get("torch_dtype") or default

    def with_config(self, config: dict[str, Any]) -> "Description":
        """This description with another config, which is written in the place of the source's config.json."""
        return replace(self, config=config, assets={name: path for name, path in self.assets.items() if name != CONFIG})

    def untied(self) -> "Description":
        """The same model with a head of its own."""
        key, section = "tie_word_embeddings", self.model.family.section or ""
        nested = {section: self.config[section] | {key: False}} if self.config.get(section) else {}
        return self.with_config(restated(self.config | nested | {key: False}, [key], False))

    def with_head(self, labels: int, per_token: bool = False) -> "Description":
        """The same model with a classification head, unless it has such a one."""
        model = self.model
        if model.arch.head and model.arch.head.labels == labels:
            return self
        if labels > _MOST_LABELS:
            raise BridgeError(f"num_labels is {labels:,}, past the limit of {_MOST_LABELS:,}. Correct it.")
        names = {str(label): f"LABEL_{label}" for label in range(labels)}
        stem = re.sub(r"(For[A-Z]\w+|LMHeadModel)$", "", model.family.model_class)
        classifier = f"{stem}For{'Token' if per_token else 'Sequence'}Classification"
        config = {key: value for key, value in self.config.items() if key != "num_labels"} | {
            "architectures": self.config["architectures"] if model.arch.head else [classifier],
            "id2label": names,
            "label2id": {name: int(label) for label, name in names.items()},
        }
        return self.with_config(config)

    @property
    def tokenizer_folder(self) -> Path | None:
        return next((path.parent for name, path in self.assets.items() if name.startswith("tokenizer")), None)


@dataclass(frozen=True)
class OpenOptions:
    model: str | Description | None = None  # named by the user; `settle` tells when it wins
    fallback: str | Description | None = None  # an inherited base, or a config that another checkpoint lends
    skip: Sequence[str] = ()
    num_labels: int | None = None  # the checkpoint has a classification head, whatever its base model has
    dequantise_to: str | None = None
    master_weights: bool = False  # the optimizer's float32 copy, where there is one
    strategy_dir: str | None = None
    file_suffix: str | None = None
    fused_layout: str | None = None
    adapter_config: str | None = None
    config_from: str = "model"
    tokenizer: str | None = None
    vocab_size: int | None = None


@dataclass(frozen=True)
class PeftTensors:
    """A LoRA adapter as peft saves it: names such as `base_model.model.<module>.lora_A.weight`."""

    config: dict[str, Any]  # adapter_config.json
    tensors: Store
    origin: str


SKIPPED = "matched by --skip"
TRAINING_STATE = "optimizer and other training state"


@dataclass
class Account:
    """What was not simply carried over, so that nothing happens in silence."""

    skipped: dict[str, list[str]] = field(default_factory=dict)  # tensor names, by the reason
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __add__(self, other: "Account") -> "Account":
        reasons = dict.fromkeys([*self.skipped, *other.skipped])
        skipped = {why: [*dict.fromkeys(self.skipped.get(why, []) + other.skipped.get(why, []))] for why in reasons}
        notes, warnings = (
            list(dict.fromkeys(own)) for own in (self.notes + other.notes, self.warnings + other.warnings)
        )
        return Account(skipped, notes, warnings)

    def skip(self, store: Store, names: Iterable[str], reason: str) -> Store:
        """The store without these tensors."""
        left_out = set(names)
        if not left_out:
            return store
        self.skipped.setdefault(reason, []).extend(name for name in store.tensors if name in left_out)
        return RenamedStore(store, {name: name for name in store.tensors if name not in left_out})

    def skip_matching(self, store: Store, patterns: Sequence[str], reason: str = SKIPPED) -> Store:
        is_named = re.compile("|".join(map(translate, patterns))).match
        names = list(filter(is_named, store.tensors)) if patterns else []
        self.warnings += loss_warnings(names)
        return self.skip(store, names, reason)

    def skip_tied_copy(self, store: Store, copy: str, original: str, origin: object) -> Store:
        if copy not in store.tensors or original not in store.tensors:
            return store
        if not same_bits(store, copy, original):
            raise BridgeError(
                f"{origin}: the config ties the embeddings, but {copy} differs from {original}. They were "
                "trained apart: set tie_word_embeddings to false to keep both."
            )
        return self.skip(store, [copy], "a copy of the tied embedding")


@dataclass
class Checkpoint:
    format: str
    path: Path  # the file or folder that holds the weights
    weights: Store
    files: Sequence[Path]
    known_description: Description | None  # None only for weights without a config.json
    account: Account = field(default_factory=Account)
    # What the checkpoint's saved args say of the model, which a config may contradict.
    trained_as: Architecture | None = None
    adapter: PeftTensors | TorchDist | None = None  # trained with these weights, and not yet merged into them
    outside_model: Store | None = None  # tensors outside the language model, such as a projector's
    misread: bool = False  # its own library would not load these files as this model
    renamed: bool = False  # The files have names that transformers may not know.
    respellings: tuple[Respelling, ...] = ()  # where a Megatron checkpoint has another tool's keys
    optimizer: OptimizerState | None = None  # only if it was asked for

    @property
    def description(self) -> Description:
        if self.known_description is None:
            raise BridgeError(f"{self.path} has no {CONFIG} with it. Name the model that it belongs to with --model.")
        return self.known_description

    @property
    def model(self) -> Model:
        return self.description.model

    @property
    def all_tensors(self) -> Store:
        return JoinedStore(self.weights, self.outside_model) if self.outside_model else self.weights

    @property
    def is_safetensors(self) -> bool:
        return all(file.suffix == ".safetensors" for file in self.files)

    def require_fit(self) -> None:
        """Raises unless the weights are exactly the tensors that the model's rules name."""
        Placement(self.model.rules, Layout(stacked=False)).correspondence().near_view(self.weights, str(self.path))
