"""Run by the interpreter that has transformers 4: saves what each tokenizer in a folder does, or its error."""

import json
import sys
from pathlib import Path

import transformers

TEXT = "hello <tool> plain there</s> the <image>"


def behaviour(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = dict(tokenizer([TEXT, "he"], padding=True))
    return {
        "inputs": inputs,
        "text": [tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=skip) for skip in (False, True)],
        "special": sorted(tokenizer.all_special_tokens),
        "roles": {role: getattr(tokenizer, f"{role}_token", None) for role in ("bos", "eos", "pad", "unk", "image")},
        "vocabulary": tokenizer.get_vocab(),
    }


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57")
    root, found = Path(sys.argv[1]), {}
    for folder in filter(Path.is_dir, root.iterdir()):
        try:
            found[folder.name] = behaviour(folder)
        except Exception as error:
            found[folder.name] = repr(error)
    (root / "behaviour.json").write_text(json.dumps(found))
