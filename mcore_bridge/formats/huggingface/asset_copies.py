"""Copies of the files that travel with the weights. One that a loader could not use is refused."""

import re
from pathlib import Path

from mcore_bridge.errors import BridgeError
from mcore_bridge.formats import ledger
from mcore_bridge.formats.files import (
    COPY_AGAIN,
    decode_text,
    is_plain_utf8,
    parsing,
    read_json,
    read_small,
    refuse_lfs_pointer,
    require_file,
)
from mcore_bridge.formats.huggingface import cache
from mcore_bridge.formats.huggingface.assets import LOADED, TOKENIZER_CONFIG, matches
from mcore_bridge.formats.mindspore import wire
from mcore_bridge.formats.output import OutputFile

_PARSED_BYTES = 1 << 18  # Parsing a vocabulary would take more time and memory than planning does.
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"{}'))
_FAILED_TRANSFER = re.compile(rb'\0{4}|\s*(<!doctype html|<html|entry not found|\{\s*"error"\s*:)', re.IGNORECASE)
_PIECE, _NORMALISER = 1, 3  # the first and the last field of every SentencePiece model


def copy_asset(name: str, path: Path) -> OutputFile:
    """A checked copy of one small file. Text in another encoding becomes the plain UTF-8 that transformers reads."""
    if not matches(name, LOADED):
        return OutputFile.copying(name, path)
    if cache.is_snapshot(path.parent) and not path.exists() and not path.is_symlink():
        raise BridgeError(
            f"{path} is missing: the model has it, but it was never downloaded. Name the model by its id while "
            "the hub can be reached, or fetch the file with `hf download`."
        )
    require_file(path)
    ledger.enter_content(path)
    refuse_lfs_pointer(path)
    if not path.stat().st_size:
        raise _cut_short(path)
    with path.open("rb") as file:
        if _FAILED_TRANSFER.match(file.read(64)):
            raise BridgeError(f"{path} holds zeros or a web server's answer in place of its content. {COPY_AGAIN}")
    if name == TOKENIZER_CONFIG and path.stat().st_size <= _PARSED_BYTES:
        template = read_json(path).get("chat_template")
        # Nearly every model has a template here, so only one that ends inside a tag is worth the parser's import.
        if isinstance(template, str) and _ends_in_tag(template) and _is_cut(template):
            raise BridgeError(f"The chat_template in {path} is cut short. Mend it, or copy the file again.")
    elif path.suffix == ".json":
        _require_whole_json(path)
    elif path.suffix == ".jinja" and _is_cut(_text_of(path)):
        raise _cut_short(path)
    elif path.suffix == ".model":
        _require_whole_sentencepiece(path)
    if (path.suffix in (".json", ".jinja") or name == "merges.txt") and not is_plain_utf8(path):
        return OutputFile.holding(name, _text_of(path).encode())
    return OutputFile.copying(name, path)


def _text_of(path: Path) -> str:
    with parsing(path, "text file"):
        return decode_text(read_small(path))


def _require_whole_json(path: Path) -> None:
    """A large file is only held to closing each brace and string that it opens."""
    if path.stat().st_size <= _PARSED_BYTES or not is_plain_utf8(path):
        read_json(path)
        return
    depth, in_string = 0, False
    with path.open("rb") as file:
        while block := file.read(_PARSED_BYTES):
            while block.endswith(b"\\") and (escaped := file.read(1)):
                block += escaped
            parts = block.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_STRUCTURE).split(b'"')
            outside = b"".join(parts[in_string::2])
            depth += outside.count(b"{") - outside.count(b"}")
            in_string ^= len(parts) % 2 == 0
    if depth or in_string:
        raise _cut_short(path)


def _ends_in_tag(template: str) -> bool:
    return any(template.rfind(start) > template.rfind(end) for start, end in (("{%", "%}"), ("{{", "}}")))


def _is_cut(template: str) -> bool:
    """Whether a template ends too soon. Any other fault of its syntax may be a tag that only some server knows."""
    import jinja2  # Most models are spared the import.

    text = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)  # transformers' own tag
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(text)
    except jinja2.TemplateSyntaxError as error:
        ended = re.search(r"end of template|Missing end of|unexpected char ['\"]['\"]", str(error.message))
        return _ends_in_tag(text) or bool(ended)
    return False


def _require_whole_sentencepiece(path: Path) -> None:
    data = read_small(path)
    if data[0] != _PIECE << 3 | 2:  # Llama 3's file of this name is text.
        return
    with parsing(path, "SentencePiece model"):
        if _NORMALISER not in {number for number, _ in wire.fields(data, range(len(data)), range(1 << 29))}:
            raise _cut_short(path)


def _cut_short(path: Path) -> BridgeError:
    return BridgeError(f"{path} is cut short, so the model would not load with it. {COPY_AGAIN}")
