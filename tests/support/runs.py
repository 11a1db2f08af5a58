"""The parts of trainers' run folders. Megatron's files are saved by torch itself, under the names that we write."""

import shutil
from argparse import Namespace

import torch
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mcore_bridge import ExportArguments, export
from tests.support import torch_dist
from tests.support.models import read_tensors
from tests.support.zero import write_zero


def save_tokenizer(folder, tokens=203, eos=2, template="base"):
    engine = Tokenizer(models.WordLevel({f"w{n}": n for n in range(tokens)}, "w0"))
    engine.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    fast = PreTrainedTokenizerFast(tokenizer_object=engine, unk_token="w0", eos_token=f"w{eos}", chat_template=template)
    fast.save_pretrained(folder)
    return folder


def save_megatron(folder, model, *, prefix="", rows=None, edit=None, args=None):
    """One iteration. `args` changes those that describe `model`; without it none are saved, as by verl or NeMo."""
    scratch = folder.with_name("scratch")
    export(ExportArguments(model=model, output_dir=scratch))
    tensors, saved = torch_dist.read_tensors(scratch), vars(torch_dist.read_common(scratch)["args"])
    shutil.rmtree(scratch)
    for name in ("embedding.word_embeddings.weight", "output_layer.weight") if rows else ():
        padding = torch.randn(rows - len(tensors[name]), tensors[name].shape[1]).to(tensors[name])
        tensors[name] = torch.cat([tensors[name], padding])
    if edit:
        edit(tensors)
    dcp.save({prefix + name: tensor for name, tensor in tensors.items()}, checkpoint_id=folder, no_dist=True)
    torch.save({} if args is None else {"args": Namespace(**saved | args)}, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    return folder


def save_zero(folder, model, stage=2):
    """As the Trainer leaves it: a save, and the pointer and the script beside it."""
    write_zero(folder, stage, 2, [{name: tensor.float() for name, tensor in read_tensors(model).items()}])
    put(folder.parent, {"latest": folder.name, "zero_to_fp32.py": "", "trainer_state.json": "{}"})
    return folder


def save_config(folder, model):
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "generation_config.json"):
        shutil.copy(model / name, folder)
    return folder


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
