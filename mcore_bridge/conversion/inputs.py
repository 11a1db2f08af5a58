"""What a conversion reads: a base model, and the adapters on it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from mcore_bridge.arguments import ExportArguments
from mcore_bridge.checkpoints import huggingface
from mcore_bridge.checkpoints.checkpoint import Checkpoint, Description, OpenOptions
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.formats.huggingface.hub import absolute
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

    @cached_property
    def base_with_weights(self) -> Checkpoint:
        args = self.args
        # With an adapter, the labels are those of the adapter's head.
        classifier = args.task_type != "causal_lm" and not args._adapters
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
