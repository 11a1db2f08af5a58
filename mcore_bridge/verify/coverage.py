"""What a logits check did not reach, so that its verdict claims no more than it saw."""

from collections.abc import Iterator, Sequence

from mcore_bridge.architecture.definition import Architecture, Moe
from mcore_bridge.architecture.differences import longest_sequence, ranges_of
from mcore_bridge.architecture.rope import TYPE_NAMES
from mcore_bridge.errors import some_of
from mcore_bridge.mapping.rules import copies_in
from mcore_bridge.verify.other_keys import has_megatron_tower
from mcore_bridge.verify.trace import Run, Subject

# For each layer, the experts that some token was sent to.
Choices = dict[int, set[int]]


def not_reached(subjects: Sequence[Subject], run: Run, chosen: Choices) -> list[str]:
    gaps: list[str] = []
    for subject in subjects:
        arch = subject.checkpoint.model.arch
        gaps += _unchosen_experts(arch.moe, chosen) if arch.moe else ()
        gaps += _beyond_the_tokens(arch, run)
        gaps += _never_run(subject, run)
    return list(dict.fromkeys(gaps))


def _unchosen_experts(moe: Moe, chosen: Choices) -> Iterator[str]:
    if not all(chosen.get(layer) for layer in moe.layers):
        yield "any experts that no token chose, which this model's code does not let us count"
        return
    idle = {layer: sorted(set(range(moe.experts)) - chosen[layer]) for layer in moe.layers}
    if count := sum(map(len, idle.values())):
        where = [f"layer {layer}: {_some_experts(experts)}" for layer, experts in idle.items() if experts]
        listed = "; ".join(where[:3]) + (f"; and in {len(where) - 3} more layers" if len(where) > 3 else "")
        yield f"{count:,} of {moe.experts * len(moe.layers):,} experts, which no token chose ({listed})"


def _some_experts(experts: Sequence[int]) -> str:
    return some_of(ranges_of(experts).split(", "), 8)


def _beyond_the_tokens(arch: Architecture, run: Run) -> Iterator[str]:
    length, longest, scaling = len(run.tokens), longest_sequence(arch), arch.rope.scaling
    if arch.window and length <= arch.window.size < longest:
        yield f"the sliding window of {arch.window.size:,} tokens"
    for part, reach in (unreached for block in arch.blocks for unreached in block.unreached(length)):
        yield from [f"{part}, past {reach:,} tokens"] if reach < longest else ()
    if scaling and length < longest:
        yield f"the {TYPE_NAMES[type(scaling)]} rope scaling at positions past {length:,}"
    for kind in (value for name, value in arch.deferred.items() if name.endswith(".rope_type")):
        yield f"the {kind} rope scaling at positions past {length:,}"
    if arch.learned_positions and length < longest:
        yield f"the embeddings of positions past {length:,}"
    # A tied head uses every row.
    if not arch.tied_embeddings and (unseen := arch.vocab_size - len(set(run.tokens))):
        yield f"the embeddings of the {unseen:,} tokens that are not in the input"


def _never_run(subject: Subject, run: Run) -> Iterator[str]:
    shown, model = subject.shown, subject.checkpoint.model
    if model.arch.mtp_layers:
        yield f"{model.arch.mtp_layers} MTP layer(s), for multi-token prediction"
    if model.arch.tower and not run.images:
        yield f"the vision tower, which only {shown.path} has"
    if has_megatron_tower(subject.checkpoint):
        yield f"the reading of the vision tower in {shown.path}, which our own code did and no other library"
    own = {link.far.name for rule in shown.model.rules for link in rule.links} | copies_in(shown.model.rules).keys()
    # An adapter's classification head takes the place of the base's own.
    outside = [name for name in shown.all_tensors.tensors if name not in own and not subject.adapters]
    if outside := outside or list(shown.outside_model.tensors if shown.outside_model else ()):
        yield f"tensors outside the model ({some_of(outside, 3)})"
    if shown.adapter and not subject.adapters:
        yield f"the adapter in {shown.path}"
    yield from subject.unchecked
