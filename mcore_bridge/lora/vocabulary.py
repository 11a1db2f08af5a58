"""Adapters of runs that added tokens, or cut the embedding down to the tokenizer."""

from collections.abc import Sequence

from mcore_bridge.checkpoints import args_file
from mcore_bridge.checkpoints.checkpoint import Description, PeftTensors
from mcore_bridge.checkpoints.megatron_factors import TRAINED_WHOLE
from mcore_bridge.checkpoints.vocabulary import with_vocab_size
from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.huggingface.tokenizer_facts import TokenizerFacts
from mcore_bridge.formats.torch_dist.reader import TorchDist
from mcore_bridge.lora.adapter import Adapter
from mcore_bridge.lora.peft_names import in_whole_model, whole_name
from mcore_bridge.lora.sites import Sites
from mcore_bridge.mapping.layout import EMBEDDING_KEY
from mcore_bridge.mapping.store import JoinedStore, Store


def size_in_training(saved: PeftTensors, beside: Store, sites: Sites, before: int) -> int:
    """The rows of the embedding that the run saved. Without one, enough for the tokens that it trained."""
    for stored, info in JoinedStore(beside, saved.tensors).tensors.items():
        is_matrix = info.shape[1:] == (sites.model.arch.hidden_size,) and info.shape[0]
        if is_matrix and sites.published(in_whole_model(whole_name(stored), sites)) in sites.by_token:
            return info.shape[0]
    trained = saved.config.get("trainable_token_indices")
    lists = trained.values() if isinstance(trained, dict) else [trained]
    return max([before, *(at + 1 for own in lists if isinstance(own, list) for at in own if type(at) is int)])


def size_in_megatron(saved: TorchDist, base: Description, before: int) -> int:
    """The vocabulary's size under a Megatron adapter.

    Megatron pads the embedding, so only the run's tokenizer tells how many of the saved rows are tokens.
    """
    saved_whole = (
        info for name, info in saved.weights.tensors.items() if TRAINED_WHOLE.sub("", name).endswith(EMBEDDING_KEY)
    )
    rows = max((info.shape[0] for info in saved_whole if info.shape), default=0)
    if rows <= before:
        return before
    tokens = TokenizerFacts(base.assets).size
    if not tokens and args_file.read(saved.folder).get("new_special_tokens"):
        raise BridgeError(
            f"The run in {saved.folder} added tokens (new_special_tokens), and only its tokenizer tells them from "
            "padding. Pass that with --tokenizer."
        )
    return tokens if tokens and before < tokens <= rows else before


def resized(description: Description, size: int) -> Description:
    return with_vocab_size(description, size, "the adapter")


def require_new_rows(adapters: Sequence[Adapter], sites: Sites, before: int) -> None:
    """A run starts new rows from random values, so only its own save can supply them."""
    added = sites.model.arch.vocab_size - before
    bases = {name for adapter in adapters for name in adapter.saved_base.tensors}
    if added <= 0 or (sites.model.arch.tied_embeddings and bases.intersection(sites.by_token)):
        return
    for name in sites.by_token:
        rows = {at for a in adapters if name in a.token_rows for at in a.token_rows[name].indices if at >= before}
        if name not in bases and len(rows) < added and not any(name in a.replaced.tensors for a in adapters):
            raise BridgeError(
                f"{adapters[-1].origin} grows the vocabulary from {before:,} to {before + added:,} tokens, but "
                f"lacks the new rows of {name}. Pass the resized model that the run started from with --model, or "
                "save the adapter with save_embedding_layers=True."
            )
