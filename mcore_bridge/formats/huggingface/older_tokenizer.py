"""Restates a tokenizer that transformers 5 saved, so that transformers 4 loads it too, and gives the same ids."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats.files import decode_text, json_bytes, parse_json
from mcore_bridge.formats.huggingface.assets import FAST_TOKENIZER, TOKENIZER_CONFIG, find_assets
from mcore_bridge.formats.output import OutputFile
from mcore_bridge.storage.bucket_path import in_bucket
from mcore_bridge.storage.mirror import link_or_copy

_GENERIC = "TokenizersBackend"
_ONLY_IN_5 = ("PythonBackend", "SentencePieceBackend", "MistralCommonBackend")
_OF_MODELS_ONLY_IN_5 = ("Qwen3_5Tokenizer",)
# In 4, these discard the post-processor of tokenizer.json, and make one from two settings that 5 does not save.
_OWN_ENDS = ("LlamaTokenizer", "GemmaTokenizer")
_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_HEAD_BYTES = 2 << 20  # The post-processor stands before the vocabulary, and Gemma's added tokens fit in this.


class Restated(NamedTuple):
    config: OutputFile | None = None  # None if the tokenizer_config.json that there is will do
    obstacle: str | None = None  # why transformers 4 still cannot use it


def restate(files: Mapping[str, OutputFile]) -> Restated:
    if TOKENIZER_CONFIG not in files:
        return Restated()
    saved = parse_json(files[TOKENIZER_CONFIG].in_memory().content, TOKENIZER_CONFIG)
    kind = str(saved.get("tokenizer_class")).removesuffix("Fast")
    by_5 = "backend" in saved or kind == _GENERIC or isinstance(saved.get("extra_special_tokens"), list)
    if not by_5 or kind in _OF_MODELS_ONLY_IN_5:
        return Restated()
    if kind in _ONLY_IN_5:
        return Restated(obstacle=f"it has no {kind}")
    settings, obstacle = _with_older_special_tokens(saved), None
    if kind == _GENERIC:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])  # `generate` refuses 4's third.
    if kind in _OWN_ENDS and FAST_TOKENIZER in files:
        ends = _ends(_post_processor(files[FAST_TOKENIZER]), saved)
        settings |= ends or {}
        obstacle = None if ends else f"its {kind} adds other tokens around a text than {FAST_TOKENIZER} does"
    if kind == "LlamaTokenizer" and "tokenizer.model" not in files:
        # Any value makes 4 look for that file. Without one, 5 takes it for true.
        if saved.get("add_prefix_space"):
            settings["add_prefix_space"] = None
        elif saved.get("add_prefix_space") is False:
            obstacle = "with add_prefix_space it needs tokenizer.model"
    return Restated(None if settings == saved else OutputFile.holding(TOKENIZER_CONFIG, json_bytes(settings)), obstacle)


def _with_older_special_tokens(saved: Mapping[str, Any]) -> dict[str, Any]:
    """5 lists the unnamed ones under the key under which 4 expects those that have a name, such as `image_token`."""
    settings, extra = dict(saved), saved.get("extra_special_tokens")
    if isinstance(extra, list):
        del settings["extra_special_tokens"]
        settings |= {"additional_special_tokens": extra} if extra else {}
    named = {key: value for key, value in saved.items() if key.endswith("_token") and key not in _ROLES}
    named = {key: value for key, value in named.items() if isinstance(value, str)}
    if named and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = named
    return settings


def _post_processor(file: OutputFile) -> Any:
    head = file.content[:_HEAD_BYTES]
    if file.copy_of:
        with file.copy_of.open("rb") as stream:
            head = stream.read(_HEAD_BYTES)
    with suppress(ValueError):
        return json.JSONDecoder().raw_decode(decode_text(head, "ignore").partition('"post_processor":')[2].lstrip())[0]
    return parse_json(file.in_memory().content, FAST_TOKENIZER).get("post_processor")


def _ends(processor: Any, saved: Mapping[str, Any]) -> dict[str, bool] | None:
    """The two settings that give this post-processor's tokens, or None if there are no such."""
    try:
        steps = processor.get("processors", [processor]) if processor else []
        pieces = [piece for step in steps if step["type"] != "ByteLevel" for piece in step["single"]]
        template = [piece["SpecialToken"]["id"] if "SpecialToken" in piece else ... for piece in pieces] or [...]
    except (AttributeError, KeyError, TypeError):  # another kind of post-processor
        return None
    bos, eos = template[0] is not ..., template[-1] is not ...
    expected = [saved.get("bos_token")] * bos + [...] + [saved.get("eos_token")] * eos
    return {"add_bos_token": bos, "add_eos_token": eos} if template == expected else None


@contextmanager
def loadable_tokenizer(folder: Path) -> Iterator[Path]:
    """The folder, or a local one with its files and a restated config, for whichever transformers is installed."""
    config, entries = None, list(folder.iterdir())
    with suppress(BridgeError):  # transformers tells what is wrong with it.
        config = restate({path.name: OutputFile.copying(path.name, path) for path in entries if path.is_file()}).config
    if config is None and not in_bucket(folder):
        yield folder
        return
    files = find_assets(folder) if in_bucket(folder) else {path.name: path for path in entries}
    with tempfile.TemporaryDirectory() as view:
        if config:
            Path(view, config.name).write_bytes(config.content)
        for name, path in files.items():
            if not Path(view, name).exists():
                link_or_copy(path, Path(view, name))
        yield Path(view)
