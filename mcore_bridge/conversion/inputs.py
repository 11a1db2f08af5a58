"""What a conversion reads: a base model, and the adapters on it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.checkpoints import args_file, huggingface, mindspore
from mcore_bridge.checkpoints.checkpoint import Checkpoint, Description, OpenOptions, PeftTensors
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.assets import ADAPTER_CONFIG, CONFIG
from mcore_bridge.formats.paths import absolute
from mcore_bridge.formats.torch_dist.folders import root_of
from mcore_bridge.mapping.store import JoinedStore

if TYPE_CHECKING:
    from mcore_bridge.lora.sources import SavedAdapter


@dataclass
class Inputs:
    args: ExportArguments
    base: Checkpoint = field(init=False)  # without weights, if only an adapter is to be written
    adapters: "list[SavedAdapter]" = field(default_factory=list)

    def __post_init__(self) -> None:
        args = self.args
        if args._adapters and not args.merge_lora and args._source == args.model:
            description = Description.of_model(args._source)
            self.base = Checkpoint(
                huggingface.FORMAT, absolute(description.origin).parent, JoinedStore(), [], description
            )
        else:
            self.base = self.base_with_weights
        if args._adapters or self.base.adapter:
            from mcore_bridge.lora.sources import SavedAdapter, open_adapter  # A plain copy is spared the import.

            own = [SavedAdapter(self.base.adapter)] if self.base.adapter else []
            self.adapters = [*own, *map(open_adapter, args._adapters)]
        self._refuse_flags_without_effect()
        self.base.account.warnings += self._doubts()

    def _refuse_flags_without_effect(self) -> None:
        args = self.args
        if "num_labels" in args._given and not (self.adapters or self.base.model.arch.head):
            raise BridgeError(
                f"num_labels is given, but {self.base.path} is a language model, and a conversion invents no head. "
                "Leave it out; Bridge.from_pretrained(num_labels=...) adds an untrained head."
            )
        head = None if self.adapters else self.base.model.arch.head
        if head and args._given.get("num_labels", head.labels) != head.labels:
            raise BridgeError(f"num_labels is {args.num_labels}, but {self.base.path} has {head.labels}. Leave it out.")
        for flag in ("strategy_dir", "file_suffix", "fused_layout"):
            if getattr(args, flag) and self.base.format != mindspore.FORMAT:
                raise BridgeError(f"{flag} is for MindSpore, and {self.base.path} is {self.base.format}. Leave it out.")
        whole_model_only = {
            "--via model": args.via == "model",
            "--stop_words": args.stop_words,
            "--additional_saved_files": args.additional_saved_files,
            "--skip": args.skip and not self.base.weights.tensors,
        }
        for flag, given in whole_model_only.items():
            if given and self.adapter_alone:
                raise BridgeError(f"{flag} does not apply to an adapter alone. Drop it, or pass --merge_lora true.")
        if args.adapter_config and not self.base.adapter:
            raise BridgeError(f"{self.base.path} holds no LoRA weights for adapter_config to describe. Leave it out.")
        for adapter in (adapter.saved for adapter in self.adapters if isinstance(adapter.saved, PeftTensors)):
            for flag, key in (("lora_alpha", "lora_alpha"), ("lora_rank", "r"), ("use_rslora", "use_rslora")):
                if (
                    not args.mcore_adapter
                    and flag in args._given
                    and args._given[flag] != (adapter.config.get(key) or False)
                ):
                    raise BridgeError(f"{flag} contradicts {key} in the config of {adapter.origin}. Edit that instead.")

    def _doubts(self) -> Iterator[str]:
        """What the files around the weights say of the training, and the output would not have."""
        args, base = self.args, self.base
        trained = args_file.read(args._settings_folder or base.path)
        if args._settings_folder and args._source == args.model and trained.get("mcore_model"):
            yield (
                f"The adapter was trained on {trained['mcore_model']}, but the weights of --model are used. If they "
                "differ, pass that checkpoint with --mcore_model."
            )
        if trained.get("rope_scaling") and base.model.arch.rope.scaling is None:
            yield (
                f"args.json gives rope_scaling = {trained['rope_scaling']!r}, but {base.description.origin} has none. "
                "The config is used; add the scaling to it to serve the model as it was trained."
            )
        if not self.adapters and (base.path / ADAPTER_CONFIG).exists():
            yield f"{base.path} holds an adapter too, which is left out. Pass --adapters {base.path} to apply it."

    @cached_property
    def base_with_weights(self) -> Checkpoint:
        args = self.args
        # With an adapter, the labels are those of its head. A config that the checkpoint carries has its own.
        carries_config = (root_of(absolute(args._source)) / CONFIG).exists() and not args._named_model
        inherited = args.task_type in ("seq_cls", "reranker") and not carries_config
        classifier = ("num_labels" in args._given or inherited) and not args._adapters
        options = OpenOptions(
            args._named_model,
            fallback=args.model if args._adapters and args.model != args._source else None,
            skip=args.skip or (),
            num_labels=args.num_labels if classifier else None,
            dequantise_to=args.torch_dtype,
            master_weights=args.torch_dtype == "float32",
            strategy_dir=args.strategy_dir,
            file_suffix=args.file_suffix,
            fused_layout=args.fused_layout,
            adapter_config=args.adapter_config,
        )
        return open_checkpoint(args._source, options)

    @property
    def adapter_alone(self) -> bool:
        return bool(self.adapters) and not self.args.merge_lora
