"""The model as it is to be written: adapters merged, the tower left out, then cast, then quantised."""

from dataclasses import replace

from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.optimizer_state import MASTER
from mcore_bridge.checkpoints.vocabulary import require_rows_for_tokenizer
from mcore_bridge.conversion.inputs import Inputs
from mcore_bridge.conversion.request import Writing
from mcore_bridge.conversion.targets import TARGETS
from mcore_bridge.mapping.rules import copies_in, never_rounded
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store


def transform(inputs: Inputs, writing: Writing) -> Checkpoint:
    """Each step wraps the store, so nothing is computed yet. Each imports what it needs, which spares a pure copy."""
    source = inputs.base
    if inputs.adapter_alone:
        return source
    changed = inputs.adapters or writing.text_only
    if source.format != megatron.FORMAT and (changed or not TARGETS[writing.target].applies_rules):
        source.require_fit()  # No rule has seen these tensors yet.
    if inputs.adapters:
        from mcore_bridge.checkpoints.base_sample import BaseSample
        from mcore_bridge.lora.sources import merged

        # Later adapters meet weights that the earlier ones have changed.
        if (first := inputs.adapters[0].folder) and (sample := BaseSample.recorded_in(first)):
            source.account.warnings += sample.doubts(source.weights, source.path, first)
        source = merged(source, inputs.adapters, inputs.reading.given, writing.dtype)
    require_rows_for_tokenizer(source.description, bool(inputs.reading.options.tokenizer), source.account)
    if writing.text_only:
        from mcore_bridge.checkpoints.text_only import language_model_of

        source = language_model_of(source)
    if writing.dtype:
        from mcore_bridge.transforms.cast import CastStore

        kept = {name: name for name in never_rounded(source.model.rules) if name in source.weights.tensors}
        weights = JoinedStore(CastStore(_most_exact(source), writing.dtype), RenamedStore(source.weights, kept))
        source = replace(source, weights=weights)
    if writing.quant_method:
        from mcore_bridge.checkpoints.quantised import quantised

        source = quantised(source, writing.quant_method)
    return source


def _most_exact(source: Checkpoint) -> Store:
    """The masters in the place of their weights, so that these still round from them after a cast."""
    if source.optimizer is None:
        return source.weights
    masters = source.optimizer.stores[MASTER]
    copies = {copy: name for copy, name in copies_in(source.model.rules).items() if name in masters.tensors}
    return JoinedStore(source.weights, masters, RenamedStore(masters, copies))
