"""The tokens that both models are given."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from mcore_bridge.errors import BridgeError, StorageError
from mcore_bridge.formats.huggingface.older_tokenizer import loadable_tokenizer
from mcore_bridge.training import read_messages

_SEEDED_LENGTH = 64
# Long enough for a wrong rope setting to show, and varied enough to reach many experts.
_CONVERSATION = [
    {"role": "user", "content": "A train leaves at 09:40 and covers 212 km at 80 km/h. When does it arrive?"},
    {"role": "assistant", "content": "212 / 80 = 2.65 hours, which is 2 h 39 min, so it arrives at 12:19."},
    {"role": "user", "content": "Write that as a Python function, then say «merci beaucoup» and 谢谢 in German."},
]


def make_tokens(tokenizer_folder: Path | None, vocab_size: int, longest: int, messages: Any) -> tuple[list[int], str]:
    """The token ids, and where they come from."""
    conversation = _CONVERSATION if messages is None else read_messages(messages)
    reason = ""
    if tokenizer_folder is not None:
        try:
            ids, source = _tokenize(tokenizer_folder, conversation)
            if len(ids) > 1 and max(ids) < vocab_size:
                return ids[:longest], source
            reason = " (the tokenizer does not fit the model)"
        except StorageError:
            raise
        except Exception as error:  # The weights can be checked whatever is wrong with the tokenizer.
            reason = f" (the tokenizer failed with {type(error).__name__})"
    if messages is not None:
        raise BridgeError(f"--messages needs the model's tokenizer{reason}. Pass a model that has one with --model.")
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size, (min(_SEEDED_LENGTH, longest),), generator=generator).tolist()
    return ids, f"seeded ids{reason}"


def _tokenize(folder: Path, conversation: list[Any]) -> tuple[list[int], str]:
    with loadable_tokenizer(folder) as view:
        tokenizer = AutoTokenizer.from_pretrained(view, trust_remote_code=False)
    if not tokenizer.chat_template:
        return tokenizer(" ".join(turn["content"] for turn in conversation))["input_ids"], "plain text"
    text = tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
    return tokenizer(text, add_special_tokens=False)["input_ids"], "the chat template"
