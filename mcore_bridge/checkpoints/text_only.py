"""A vision-language model's language model, as a model of its own."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mcore_bridge.architecture.definition import Architecture
from mcore_bridge.architecture.family import Family
from mcore_bridge.architecture.vision_family import VisionFamily
from mcore_bridge.checkpoints.checkpoint import Account, Checkpoint, Description
from mcore_bridge.checkpoints.conform import regroup_experts
from mcore_bridge.checkpoints.huggingface import HEAD
from mcore_bridge.errors import BridgeError, some_of
from mcore_bridge.formats.files import json_bytes, parse_json, read_json
from mcore_bridge.formats.huggingface.assets import TOKENIZER_CONFIG, matches
from mcore_bridge.mapping.layout import VISUAL
from mcore_bridge.mapping.links import Link
from mcore_bridge.mapping.store import RenamedStore, Store
from mcore_bridge.registry import Model

LEFT_OUT = "of the tower, which --text_only leaves out"

# What the whole model's config says that holds for the language model too.
_OF_BOTH = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "transformers_version"),
    *("id2label", "label2id", "num_labels", "problem_type"),
)
_OF_THE_WHOLE = re.compile(r"^(auto_map|_name_or_path|text_config)$|^(vision|image|video|audio)_")
_OF_A_MULTIMODAL_ROPE = ("mrope_section", "mrope_interleaved")
# Only a processor reads its template, and a tokenizer reads the other.
_PROCESSORS_TEMPLATE, _TEMPLATE = "chat_template.json", "chat_template.jinja"
_FILES_OF_THE_WHOLE = ("*processor*", "*processing*", "modeling_*.py", "configuration_*.py", _PROCESSORS_TEMPLATE)


def language_model_of(source: Checkpoint) -> Checkpoint:
    """The checkpoint without its tower, under the names and the config of its language model's family."""
    whole, account = source.model, source.account
    if not isinstance(whole.family, VisionFamily):
        raise BridgeError(f"{source.path} is a {whole.family.model_type} model, with no tower. Drop --text_only.")
    if not whole.family.decoders:
        raise BridgeError(
            f"transformers cannot load a {whole.family.model_type} model without its tower. Drop --text_only."
        )
    config = config_alone(source.description)
    description = _without_processor(replace(source.description.with_config(config), as_trained=None), account)
    account.notes.append(f"The output is the language model alone, as {config['model_type']}.")
    weights = _weights_alone(source, description.model)
    return replace(source, weights=weights, known_description=description, trained_as=None, respellings=())


def config_alone(description: Description) -> dict[str, Any]:
    """The config of a vision family's language model. Reading it back proves that it computes the same."""
    family = description.model.family
    assert isinstance(family, VisionFamily)
    whole, decoder, arch = description.config, family.decoders[0], replace(description.model.arch, tower=None)
    section = whole.get(str(family.section)) or whole
    text = {key: value for key, value in section.items() if not _OF_THE_WHOLE.search(key)}
    if text.get("model_type") != decoder.model_type:
        text |= {key: _plain_rope(text[key]) for key in ("rope_parameters", "rope_scaling") if text.get(key)}
    text |= {key: whole[key] for key in _OF_BOTH if whole.get(key) is not None}
    task = "CausalLM" if not arch.head else f"{'Token' if arch.head.per_token else 'Sequence'}Classification"
    text |= {"model_type": decoder.model_type, "architectures": [decoder.model_class.replace("CausalLM", task)]}
    text["tie_word_embeddings"] = arch.tied_embeddings

    def read(config: Mapping[str, Any]) -> Architecture | None:
        try:
            return Model.for_any_job(config, description.origin).arch
        except BridgeError:
            return None

    # The two families may have other defaults. Those of the whole are stated, as far as they make a difference.
    config = {**family.defaults, "head_dim": arch.head_dim, **text}
    for key in [key for key in config if key not in text]:
        shorter = {name: value for name, value in config.items() if name != key}
        config = shorter if repr(read(shorter)) == repr(read(config)) else config
    if differences := arch.differences(Model.for_any_job(config, description.origin).arch):
        twice = {key: own for key in _OF_BOTH if "token" in key and (own := section.get(key)) != text.get(key)}
        if twice and (second := read(config | twice)) and not arch.differences(second):
            raise BridgeError(
                f"{description.origin} has another {some_of(twice)} at its top than in {family.section}. The language "
                "model computes with the second, and its own config has room for one. Give the top the same."
            )
        names = [*(name for name in differences if name != "deferred"), *differences.get("deferred", [()])[0]]
        names += differences.get("deferred", [(), ()])[1]
        raise BridgeError(
            f"{description.origin}: as {decoder.model_type}, the language model would have another "
            f"{some_of(dict.fromkeys(names))}, since {family.model_type} reads its settings otherwise. "
            "Remove those that it ignores, or drop --text_only."
        )
    return config


def _plain_rope(table: Mapping[str, Any]) -> dict[str, Any]:
    """Text has one position on all three axes of a multimodal rope, which makes it the plain one."""
    kept = {key: value for key, value in table.items() if key not in _OF_A_MULTIMODAL_ROPE and value != "mrope"}
    return kept if kept.keys() & {"rope_type", "type"} or "full_attention" in kept else {**kept, "rope_type": "default"}


def _without_processor(description: Description, account: Account) -> Description:
    files, edited = description.assets, dict(description.edited)
    if left_out := [name for name in files if matches(name, _FILES_OF_THE_WHOLE)]:
        account.notes.append(f"Left out with the tower: {some_of(left_out, 10)}.")
    tokenizer: dict[str, Any] = {}
    if TOKENIZER_CONFIG in edited:
        tokenizer = parse_json(edited[TOKENIZER_CONFIG], TOKENIZER_CONFIG)
    elif TOKENIZER_CONFIG in files:
        tokenizer = read_json(files[TOKENIZER_CONFIG])
    if tokenizer.pop("processor_class", None):  # AutoProcessor would look for its files.
        edited[TOKENIZER_CONFIG] = json_bytes(tokenizer)
    if _PROCESSORS_TEMPLATE in files and not (tokenizer.get("chat_template") or _TEMPLATE in files):
        template = read_json(files[_PROCESSORS_TEMPLATE]).get("chat_template")
        if isinstance(template, str):
            edited[_TEMPLATE] = template.encode()
            account.notes.append(f"The tokenizer has the processor's chat template, as {_TEMPLATE}.")
    return replace(description, assets={name: files[name] for name in files if name not in left_out}, edited=edited)


def _weights_alone(source: Checkpoint, alone: Model) -> Store:
    whole = source.model
    tower = (link.far.name for rule in whole.rules if rule.key_prefix == VISUAL for link in rule.links)
    weights = source.account.skip(source.weights, tower, LEFT_OUT)
    names = {name: _name_alone(name, whole.family, alone.family) for name in weights.tensors}
    weights = RenamedStore(weights, {new: old for old, new in names.items()})
    wanted = [rule for rule in alone.rules if rule.expert is not None]
    found = [
        replace(own, links=tuple(Link(near, far._replace(name=names[far.name])) for near, far in rule.links))
        for rule, own in zip((rule for rule in whole.rules if rule.expert is not None), wanted, strict=True)
    ]
    return weights if found == wanted else regroup_experts(weights, found, wanted, source.path)


def _name_alone(name: str, whole: Family, alone: Family) -> str:
    if name == whole.published(HEAD):
        return HEAD
    return alone.prefix + name.removeprefix(whole.prefix) if name.startswith(whole.prefix) else name
