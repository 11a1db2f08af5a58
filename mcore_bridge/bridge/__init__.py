"""`Bridge`: Hugging Face weights into a live Megatron model, and out of it."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal

import torch

from mcore_bridge.batches.log_probs import LogProbs
from mcore_bridge.bridge import exporting, loading, resuming, saving, training
from mcore_bridge.bridge.exporting import Form, Route
from mcore_bridge.bridge.subject import Subject, as_dtype, pinned
from mcore_bridge.bridge.vocabulary import with_vocabulary
from mcore_bridge.checkpoints.described import describe
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.ledger import Ledger
from mcore_bridge.formats.paths import PathName
from mcore_bridge.live import building
from mcore_bridge.live.live_model import BUCKET_BYTES, LiveModel
from mcore_bridge.mapping.dtypes import DType
from mcore_bridge.modeling.model import torch_dtype as to_torch
from mcore_bridge.modeling.ranks import world

if TYPE_CHECKING:
    from peft import LoraConfig


class Bridge:
    """One model's config, and the rules that follow from it. Make one with `from_pretrained`.

    `models` is always this rank's list of chunks, bare or wrapped. A method that takes or builds them
    is collective: all ranks call it, and an error is raised on all.
    """

    def __init__(self, subject: Subject, dtype: DType, options: Mapping[str, Any]) -> None:
        self._subject, self._dtype, self._options = subject, dtype, options
        self._model = subject.model
        self._built_with = options
        building.check_options(self._model, options)
        try:
            self._subject.assets()
        except BridgeError as error:  # Loading and exporting need none of them.
            warnings.warn(f"{error} Until then, this model cannot be saved.", stacklevel=3)

    @classmethod
    def from_pretrained(
        cls,
        model: PathName,
        *,
        torch_dtype: str | torch.dtype | None = None,
        num_labels: int | None = None,
        revision: str | None = None,
        vocab_size: int | None = None,
        tokenizer: Any = None,
        **options: Any,
    ) -> "Bridge":
        """Reads only the config of `model`, a checkpoint or a hub id.

        `options` are fields of Megatron's `TransformerConfig`, such as the parallel sizes.
        `num_labels` puts a value or classification head in the place of the language-model head.
        `revision` is a hub id's branch, tag or commit. Loading from the same id then reads the same commit.
        `tokenizer` goes into every save. The embedding and the head grow to its size, or to `vocab_size`.
        """
        with Ledger().recording():  # so that a bucket is listed once
            name, description, dtype = describe(pinned(os.fspath(model), revision))
        dtype = as_dtype(torch_dtype) or dtype
        description = description.with_head(num_labels) if num_labels else description
        rows, description = description.model.arch.vocab_size, with_vocabulary(description, vocab_size, tokenizer)
        return cls(
            Subject(name, description, rows if rows < description.model.arch.vocab_size else None), dtype, options
        )

    def build_model(self, **options: Any) -> list[Any]:
        """One `GPTModel` per virtual pipeline stage. `options` add to those of `from_pretrained`."""
        options = {**self._options, **options}
        switch = next((name for name in ("bf16", "fp16") if options.get(name)), None)
        dtype = as_dtype(options.get("params_dtype") or switch) or self._dtype
        chunks = building.build_for_training(self._model, to_torch(dtype.name), options)
        self._built_with = options
        for message in building.doubts(self._model) if world().rank == 0 else ():
            warnings.warn(message, stacklevel=2)
        return chunks

    def wrap(self, models: Any, **options: Any) -> list[Any]:
        """The chunks in Megatron's wrappers for mixed precision and data parallelism, ready for its optimizer.

        `options` are fields of `DistributedDataParallelConfig`. The schedule then reduces the gradients by itself.
        """
        return training.wrap(models, options)

    def prepare_batch(
        self, input_ids: Any, attention_mask: Any = None, position_ids: Any = None, labels: Any = None, **more: Any
    ) -> dict[str, Any]:
        """The keywords for `model(**batch)`, from what a tokenizer, a processor or a collator returns.

        Without labels, that call returns logits in the positions of `input_ids`. With them it returns each token's
        loss, in the shape of `batch["loss_mask"]` and 0 where that is 0. It suits the model that was built last,
        and involves no other rank.
        """
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        return training.prepare_batch(self._model.arch, self._built_with, {**inputs, "labels": labels, **more})

    def log_probs(
        self,
        logits: torch.Tensor,
        labels: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        *,
        temperature: float = 1.0,
    ) -> LogProbs:
        """The log-probability of each label given the tokens before it, and the entropy of that choice.

        Both are float32, have gradients and the shape of `labels`, and are 0 at padding, at a document's first
        token and at -100. `logits` are what the model returns. The ranks that share a vocabulary call this together.
        """
        inputs = {"labels": labels, "attention_mask": attention_mask, "position_ids": position_ids}
        return training.token_log_probs(self._model.arch, logits, inputs, temperature)

    def add_lora(self, models: Any, config: "LoraConfig") -> None:
        """Freeze the model and add trainable factors, in place. Call it before wrapping the model in DDP."""
        LiveModel(self._model, models).add_lora(config.to_dict())

    def disable_adapter(self, models: Any) -> AbstractContextManager[None]:
        """Within the block the model computes what its base does, without gradients."""
        return training.without_adapter(models)

    def load_weights(
        self,
        models: Any,
        source: PathName | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]],
        *,
        peft_format: bool = False,
        skip: Sequence[str] = (),
        revision: str | None = None,
        lora_alpha: float | None = None,
        fused_experts: bool = False,
    ) -> None:
        """Fill the model from a checkpoint of any format, or with `peft_format` its adapter from an adapter.

        `source` may also be whole tensors on every rank, by their Hugging Face names, as `export_weights` yields them
        with the same `fused_experts`. `lora_alpha` is for factors whose files do not record it.
        If it has an optimizer, call `reload_model_params()` afterwards.
        """
        options = loading.Options(
            peft_format=peft_format, skip=skip, revision=revision, lora_alpha=lora_alpha, fused_experts=fused_experts
        )
        loading.load(self._subject, models, source, options)

    def export_weights(
        self,
        models: Any,
        *,
        peft_format: bool = False,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        quant_method: Literal["fp8", "int4", "mxfp4"] | None = None,
        rank0_only: bool = False,
        bucket_size: int | str = BUCKET_BYTES,
        fused_experts: bool = False,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors under their Hugging Face names, in the same order on every rank.

        Every rank must iterate to the end, also with `rank0_only`, where the others get nothing.
        By default the tensors have the parameters' device and dtype. Each is a copy of its own.
        An adapter is merged into them; with `peft_format` they are the adapter alone, under peft's names.
        A value that the dtype cannot hold is an error before the first tensor.
        `fused_experts` gives the names and shapes of transformers 5's modules, with a layer's experts in one tensor.
        """
        form = Form(peft_format=peft_format, dtype=dtype, quant_method=quant_method, fused_experts=fused_experts)
        route = Route(device=device, rank0_only=rank0_only, bucket_size=bucket_size)
        yield from exporting.weights(self._subject, models, form, route)

    def export_batches(
        self, models: Any, batch_size: int | str = "1GiB", **options: Any
    ) -> Iterator[list[tuple[str, torch.Tensor]]]:
        """What `export_weights(models, **options)` yields, in lists of about `batch_size` bytes.

        Tensors that an engine must get in one call are never parted. With `rank0_only`, the others get empty lists.
        """
        yield from exporting.batches(self._subject, models, batch_size, options)

    def describe_weights(self, models: Any, **options: Any) -> list[tuple[str, torch.Size, torch.dtype]]:
        """The name, shape and dtype of all that `export_weights(models, **options)` would yield, in its order.

        No weight moves, and every rank gets the whole list.
        """
        return exporting.describe(self._subject, models, options)

    def export_changes(
        self,
        models: Any,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        rank0_only: bool = False,
        bucket_size: int | str = BUCKET_BYTES,
        fused_experts: bool = False,
        from_scratch: bool = False,
    ) -> Iterator[tuple[str, torch.Size, torch.Tensor | None, torch.Tensor]]:
        """The values that differ from those of the last call, as `(name, shape, indices, values)`.

        `indices` are flat, and None where `values` is the whole tensor, as in the first call and with `from_scratch`.
        A call that is not read to its end does not count. The options are those of `export_weights`.
        """
        form = Form(dtype=dtype, fused_experts=fused_experts)
        route = Route(device=device, rank0_only=rank0_only, bucket_size=bucket_size)
        yield from exporting.changes(self._subject, models, form, route, from_scratch)

    def save_weights(
        self,
        models: Any,
        out_dir: PathName,
        *,
        peft_format: bool = False,
        max_shard_size: int | str = "5GB",
        dtype: str | torch.dtype | None = None,
        exist_ok: bool = False,
    ) -> None:
        """Write a complete Hugging Face folder. Each rank writes its share, and holds one tensor at a time.

        An adapter is merged into it. With `peft_format` the folder is the adapter alone, for peft to load.
        """
        saving.save_weights(self._subject, models, out_dir, peft_format, max_shard_size, dtype, exist_ok)

    def save_checkpoint(
        self,
        models: Any,
        out_dir: PathName,
        *,
        exist_ok: bool = False,
        iteration: int | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
    ) -> None:
        """Write the weights as torch_dist, beside the config and tokenizer.

        With an `iteration`, `out_dir` is a run's folder, which gains that iteration whole or not at all. It also has
        the random state and that of the `optimizer` and the `scheduler`, for `load_checkpoint`.
        """
        if iteration is not None:
            resuming.save_iteration(self._subject, models, out_dir, iteration, optimizer, scheduler, exist_ok)
        elif optimizer is not None or scheduler is not None:
            raise BridgeError("An optimizer and a scheduler are saved with an iteration. Pass iteration=.")
        else:
            saving.save_checkpoint(self._subject, models, out_dir, exist_ok)

    def load_checkpoint(
        self,
        models: Any,
        run: PathName,
        *,
        iteration: int | None = None,
        optimizer: Any = None,
        scheduler: Any = None,
        missing_ok: bool = False,
    ) -> int:
        """Restore a run's newest iteration, or the one given, at any parallel sizes. Returns its number.

        With `missing_ok`, a run that has saved nothing changes nothing and returns 0.
        """
        return resuming.load_iteration(self._subject, models, run, iteration, optimizer, scheduler, missing_ok)
