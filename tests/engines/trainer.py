"""The ranks of a trainer that feeds vLLM by a recipe of the manual. Usage: trainer.py FUNCTION JSON-ARGUMENTS"""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import requests
import torch
import torch.distributed as dist

from mcore_bridge import Bridge, WeightSource, cpu_support
from tests.support import training
from tests.support.models import load_model, tokens

# A prompt is longer than a block of the prefix cache.
PROMPTS, NEW_TOKENS = tokens(40, batch=4).tolist(), 10
ENGINE = {"dtype": "float32", "enforce_eager": True, "max_model_len": 64, "max_num_batched_tokens": 256}
ENGINE |= {"max_num_seqs": 4, "enable_prefix_caching": True, "block_size": 32, "skip_tokenizer_init": True}
# The second step changes only some of the bfloat16 values.
RATES = 1e-2, 2e-4, 1e-2


def from_transformers(folder):
    """The greedy tokens, and their log-probabilities."""
    model, ids, scores = load_model(folder), torch.tensor(PROMPTS), []
    for _ in range(NEW_TOKENS):
        with torch.no_grad():
            best = model(ids, logits_to_keep=1).logits.log_softmax(-1).max(-1)
        ids = torch.cat([ids, best.indices], 1)
        scores.append(best.values)
    return ids[:, -NEW_TOKENS:].tolist(), torch.cat(scores, 1)


def from_llm(llm):
    """Likewise, and the number of tokens that came from the prefix cache."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)
    replies = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], greedy, use_tqdm=False)
    outputs = [reply.outputs[0] for reply in replies]
    scores = [[step[id_].logprob for id_, step in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs]
    return [list(o.token_ids) for o in outputs], torch.tensor(scores), sum(r.num_cached_tokens for r in replies)


def from_server(url):
    greedy = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0}
    as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = requests.post(f"{url}/v1/completions", json={"prompt": PROMPTS} | greedy | as_ids, timeout=300)
    assert reply.ok, reply.text
    choices, cached = reply.json()["choices"], reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    return [c["token_ids"] for c in choices], torch.tensor([c["logprobs"]["token_logprobs"] for c in choices]), cached


def assert_same(actual, expected):
    assert actual[0] == expected[0], (actual[0], expected[0])
    torch.testing.assert_close(actual[1], expected[1], atol=1e-3, rtol=0)


class Trainer:
    def __init__(self, folder, out, options):
        self.folder, self._out, self._steps = folder, Path(out), 0
        self.bridge = Bridge.from_pretrained(folder, **options)
        models = self.bridge.build_model()
        self.bridge.load_weights(models, folder)
        with cpu_support():
            self.models = training.wrap(models)
            self._optimizer = training.adam(self.models)

    def follow(self, recipe, **names):
        names |= {"bridge": self.bridge, "models": self.models, "folder": self.folder}
        exec(recipe, names)
        return names

    def step(self, rate):
        """Returns the output of the saved model in transformers."""
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        with cpu_support():
            training.train_step(self.models, self._optimizer, tokens())
        self._steps += 1
        self.bridge.save_weights(self.models, saved := self._out / f"step-{self._steps}")
        return from_transformers(saved)

    def train(self, sync, generate, rates=RATES):
        before = generate()
        assert_same(before, from_transformers(self.folder))
        sync()
        assert_same(generate(), before)
        for rate in rates:
            assert generate()[2] > 0, "The prefix cache is not in use."
            expected = self.step(rate)
            sync()
            after = generate()
            assert_same(after, expected)
            assert after[0] != before[0]
            print(f"synced: log-probabilities within {(after[1] - expected[1]).abs().max():.1e}")
            before = after


def in_process(recipe, rates=RATES, repacks=False, **arguments):
    trainer = Trainer(**arguments)
    names = trainer.follow(recipe, engine_options=ENGINE)
    llm, source = names["llm"], names["source"]
    trainer.train(names["sync"], partial(from_llm, llm), rates)
    if not repacks:
        return

    # What the manual warns of, which also shows that the checks above can fail.
    expected = trainer.step(RATES[0])
    source.feed(lambda weights: llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights}))
    with pytest.raises(AssertionError):
        assert_same(from_llm(llm), expected)
    assert llm.reset_prefix_cache()
    assert_same(from_llm(llm), expected)
    source.feed(lambda weights: llm.apply_model(lambda model: model.load_weights(weights)))
    assert llm.reset_prefix_cache()
    assert from_llm(llm)[0] != expected[0]


def to_a_server(recipe, url, port, **arguments):
    import tests.engines.wire  # noqa: F401

    trainer = Trainer(**arguments)
    names = trainer.follow(recipe, url=url, address="127.0.0.1", port=port, patch_dir=f"{arguments['out']}/patches")
    trainer.train(names["sync"], partial(from_server, url))
    dist.barrier()


def fits_the_class(folder):
    import dataclasses
    import inspect

    from vllm.distributed import weight_transfer as real

    bridge = Bridge.from_pretrained(folder, tensor_model_parallel_size=2)
    models = bridge.build_model()
    for name, member in vars(real.WeightSource).items():
        if not name.startswith("_"):
            ours = getattr(WeightSource, name)
            assert type(ours) is type(member)
            assert not callable(ours) or [*inspect.signature(ours).parameters] == [
                *inspect.signature(member).parameters
            ]
    for options, owners in ({}, None), ({"rank0_only": True}, (0,)):
        source = WeightSource(bridge, models, **options)
        exported = bridge.export_weights(models)
        theirs = [real.ParamMeta(name, tensor.dtype, tensor.shape, owners=owners) for name, tensor in exported]
        assert [*map(dataclasses.asdict, source.metadata)] == [*map(dataclasses.asdict, theirs)]
        assert [name for name, _ in source.iter_full()] == real.WeightSource.owned_names(source, dist.get_rank())


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
