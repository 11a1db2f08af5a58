"""The model as it is to be written: adapters merged, models averaged, the tower left out, then cast, then quantised."""

from dataclasses import replace

from mcore_bridge.checkpoints import megatron
from mcore_bridge.checkpoints.checkpoint import Checkpoint
from mcore_bridge.checkpoints.optimizer_state import MASTER
from mcore_bridge.checkpoints.vocabulary import require_rows_for_tokenizer
from mcore_bridge.conversion.inputs import Inputs, open_inputs
from mcore_bridge.conversion.request import Request, Writing
from mcore_bridge.conversion.targets import TARGETS
from mcore_bridge.mapping.dtypes import FLOAT32, DType
from mcore_bridge.mapping.rules import copies_in, never_rounded
from mcore_bridge.mapping.store import JoinedStore, RenamedStore, Store
from mcore_bridge.transforms.finite import Findings, Watched


def transform(request: Request, inputs: Inputs, findings: Findings) -> Checkpoint:
    """Each step wraps the store, so nothing is computed yet. Each imports what it needs, which spares a pure copy.

    The values that are written in the end are looked at for `findings`.
    """
    writing = request.writing
    if inputs.adapter_alone:
        return inputs.base
    if request.averaged:
        from mcore_bridge.conversion.averaging import averaged

        each = [inputs, *(open_inputs(replace(request, reading=reading)) for reading, _ in request.averaged[1:])]
        models = [_as_trained(own, FLOAT32, must_fit=True) for own in each]
        names = [(own.reading.adapters or [str(model.path)])[-1] for own, model in zip(each, models, strict=True)]
        weights = [weight for _, weight in request.averaged]
        source = averaged(models, names, [own.base.all_tensors for own in each], weights, writing.dtype)
    else:
        must_fit = bool(inputs.adapters or writing.text_only or not TARGETS[writing.target].applies_rules)
        source = _as_trained(inputs, writing.dtype, must_fit)
    return _as_asked(source, writing, findings)


def _as_trained(inputs: Inputs, dtype: DType | None, must_fit: bool) -> Checkpoint:
    """The base with its adapters merged, in `dtype` where they change it."""
    source = inputs.base
    if source.format != megatron.FORMAT and must_fit:
        source.require_fit()  # No rule has seen these tensors yet.
    if inputs.adapters:
        from mcore_bridge.checkpoints.base_sample import BaseSample
        from mcore_bridge.lora.sources import merged

        # Later adapters meet weights that the earlier ones have changed.
        if (first := inputs.adapters[0].folder) and (sample := BaseSample.recorded_in(first)):
            source.account.warnings += sample.doubts(source.weights, source.path, first)
        source = merged(source, inputs.adapters, inputs.reading.given, dtype)
    require_rows_for_tokenizer(source.description, bool(inputs.reading.options.tokenizer), source.account)
    return source


def _as_asked(source: Checkpoint, writing: Writing, findings: Findings) -> Checkpoint:
    if writing.text_only:
        from mcore_bridge.checkpoints.text_only import language_model_of

        source = language_model_of(source)
    if writing.dtype:
        from mcore_bridge.transforms.cast import CastStore

        kept = {name: name for name in never_rounded(source.model.rules) if name in source.weights.tensors}
        weights = JoinedStore(CastStore(_most_exact(source), writing.dtype), RenamedStore(source.weights, kept))
        source = replace(source, weights=weights)
    source = _watched(source, findings)
    if writing.quant_method:
        from mcore_bridge.checkpoints.quantised import quantised

        source = quantised(source, writing.quant_method)
    return source


def _watched(source: Checkpoint, findings: Findings) -> Checkpoint:
    outside, state = source.outside_model and Watched(source.outside_model, findings), source.optimizer
    if state:
        state = replace(state, stores={role: Watched(own, findings, f"/{role}") for role, own in state.stores.items()})
    return replace(source, weights=Watched(source.weights, findings), outside_model=outside, optimizer=state)


def _most_exact(source: Checkpoint) -> Store:
    """The masters in the place of their weights, so that these still round from them after a cast."""
    if source.optimizer is None:
        return source.weights
    masters = source.optimizer.stores[MASTER]
    copies = {copy: name for copy, name in copies_in(source.model.rules).items() if name in masters.tensors}
    return JoinedStore(source.weights, masters, RenamedStore(masters, copies))
