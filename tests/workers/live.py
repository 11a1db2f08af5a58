"""The `Bridge` on real ranks."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from mcore_bridge import Bridge, BridgeError, ExportArguments, cpu_support, export
from mcore_bridge.checkpoints.sources import open_checkpoint
from mcore_bridge.formats import chunks as chunk_reader
from mcore_bridge.live.shards import sharded_metadata
from mcore_bridge.transfer import file_writer
from mcore_bridge.transfer.progress import Progress
from mcore_bridge.verify.tensors import compare_tensors
from tests.support import training
from tests.support.models import (
    assert_close,
    assert_config_kept,
    assert_same_bits,
    in_float32,
    load_model,
    logits_of,
    read_tensors,
    tokens,
)


def loaded(source, weights=None, **options):
    bridge = Bridge.from_pretrained(source, **{"torch_dtype": "float32"} | options)
    models = bridge.build_model()
    with torch.no_grad():
        for parameter in (parameter for model in models for parameter in model.parameters()):
            parameter.fill_(torch.nan)
    bridge.load_weights(models, weights or source)
    return bridge, models


def assert_same_checkpoint(first, second):
    report = compare_tensors(open_checkpoint(str(first)).weights, open_checkpoint(str(second)).weights, Progress())
    assert report.passed, report


def runs_the_manuals_example(code, hf_dir, out_dir):
    exec(code, {"hf_dir": hf_dir, "out_dir": out_dir})
    assert_same_bits(Path(out_dir), Path(hf_dir))


def matches_transformers(source, reference, out, options, computes=True):
    bridge, models = loaded(source, **options)
    ids, expected = torch.load(reference)
    with cpu_support():
        if computes:
            logits, labels = training.forward(models, ids), training.next_tokens(ids)
            assert_close(logits[..., :203], expected)
            assert_close(logits.log_softmax(-1)[..., :203], expected.log_softmax(-1))
            losses = torch.nn.functional.cross_entropy(expected.mT, labels.cpu(), reduction="none")
            assert_close(training.forward(models, ids, labels=labels), losses)
        else:
            with pytest.raises(BridgeError, match="only with Transformer Engine"):
                training.forward(models, ids)

    original = read_tensors(Path(source))
    exported = list(bridge.export_weights(models, dtype=torch.bfloat16, device="cpu", bucket_size=4096))
    assert_same_bits(dict(exported), original)
    orders = [None] * dist.get_world_size()
    dist.all_gather_object(orders, [name for name, _ in exported])
    assert all(order == orders[0] for order in orders) and len(exported) == len(original)
    on_first = dict(bridge.export_weights(models, rank0_only=True, device="cpu", bucket_size="8KiB"))
    if dist.get_rank() == 0:
        assert_same_bits(on_first, in_float32(original))
    else:
        assert not on_first

    bridge.save_weights(models, out, max_shard_size="100kB", dtype="bf16")
    assert_same_bits(Path(out), original)
    assert len(list(Path(out).glob("*.safetensors"))) >= dist.get_world_size()
    assert_config_kept(out, source)


def saves_what_stock_experts_load(source, reference, out, options):
    bridge, models = loaded(source, torch_dtype="bfloat16", **options)
    bridge.save_checkpoint(models, out)
    assert_same_checkpoint(out, source)
    ids, expected = torch.load(reference)
    with cpu_support():
        for grouped in (False, True):
            (model,) = bridge.build_model(moe_grouped_gemm=grouped, params_dtype=torch.float32)
            wanted = {"model": model.sharded_state_dict(metadata=sharded_metadata(numbered=False))}
            model.load_state_dict(dist_checkpointing.load(wanted, f"{out}/iter_0000001", strict="raise_all")["model"])
            assert_close(training.forward([model], ids)[..., :203], expected)
    bridge, models = loaded(source, weights=out, **options)
    assert_same_bits(dict(bridge.export_weights(models, dtype="bf16")), Path(source))


def loads_a_conversion_with_the_stock_loader(source, reference, out, options):
    """Under the key names of the model's own layer spec, and with every `_extra_state` that it asks for."""
    (model,) = Bridge.from_pretrained(source, torch_dtype="float32", **options).build_model()
    export(ExportArguments(model=source, output_dir=out, transformer_impl=model.config.transformer_impl))
    ids, expected = torch.load(reference)
    with cpu_support():
        wanted = {"model": model.sharded_state_dict(metadata=sharded_metadata(numbered=False))}
        model.load_state_dict(dist_checkpointing.load(wanted, f"{out}/iter_0000001")["model"])
        assert_close(training.forward([model], ids)[..., :203], expected)


def stock_llama(**changes):
    """As a user would build it, with nothing of ours."""
    sizes = {"num_layers": 4, "hidden_size": 32, "num_attention_heads": 8, "num_query_groups": 4, "kv_channels": 6}
    mlp = {"ffn_hidden_size": 56, "gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
    rest = {"normalization": "RMSNorm", "layernorm_epsilon": 1e-3, "add_bias_linear": False}
    config = TransformerConfig(
        **sizes | mlp | rest | changes, tensor_model_parallel_size=2, use_cpu_initialization=True
    )
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm)
    return GPTModel(config, spec, 204, 64, position_embedding_type="rope", rotary_base=500)


def takes_the_callers_groups_and_model(source, reference):
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    bridge = Bridge.from_pretrained(source)
    assert bridge.build_model()[0].config.tensor_model_parallel_size == 2
    with pytest.raises(BridgeError, match="process groups that exist have 2"):
        bridge.build_model(tensor_model_parallel_size=4)
    ids, expected = torch.load(reference)
    with cpu_support():
        model = stock_llama()
        bridge.load_weights(model, source)
        assert_close(training.forward([model], ids)[..., :203], expected)
        wrapped = training.wrap([stock_llama(bf16=True, params_dtype=torch.bfloat16)])
        bridge.load_weights(wrapped, source)
        assert_same_bits(dict(bridge.export_weights(wrapped)), Path(source))
        for changes, message in [
            ({"qk_layernorm": True}, "parameters that this model's config does not: .*q_layernorm"),
            ({"num_layers": 3}, "lacks tensors .*decoder.layers.3"),
            ({"num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 12}, "heads"),
        ]:
            with pytest.raises(BridgeError, match=message):
                bridge.load_weights(stock_llama(**changes), source)


def an_error_on_one_rank_is_raised_on_all(source, deeper, shallower, out):
    bridge, models = loaded(source, pipeline_model_parallel_size=2)
    with pytest.raises(BridgeError, match=r"no place for: model\.layers\.4"):
        bridge.load_weights(models, deeper)
    with pytest.raises(BridgeError, match=r"lacks tensors .*model\.layers\.3"):
        bridge.load_weights(models, shallower)
    with pytest.raises(BridgeError, match="/absent does not exist"):
        bridge.load_weights(models, "/absent" if dist.get_rank() == 1 else source)

    def broken(*_):
        raise OSError("this rank's disk is gone")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="disk is gone"):
        if dist.get_rank() == 1:
            patch.setattr(file_writer, "_write_values", broken)
        bridge.save_weights(models, out)
    dist.barrier()
    assert not list(Path(out).parent.glob(f"*{Path(out).name}*"))

    weight = models[0].decoder.layers[0].mlp.linear_fc2.weight
    if dist.get_rank() == 1:
        weight.untyped_storage().resize_(0)
    with pytest.raises(BridgeError, match=r"linear_fc2\.weight has no memory"):
        next(bridge.export_weights(models))


def reads_only_its_slices(source):
    read, sizes = chunk_reader._read_exactly, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunk_reader, "_read_exactly", lambda *args: (sizes.append(len(args[-1])), read(*args)))
        loaded(source, expert_model_parallel_size=2)
    tensors = read_tensors(Path(source))
    assert sum(sizes) == sum(tensor.nbytes // (2 if ".experts." in name else 1) for name, tensor in tensors.items())


def gathers_in_buckets_and_follows_moved_parameters(source):
    bridge, models = loaded(source, expert_model_parallel_size=2)
    before, calls, broadcast = dict(bridge.export_weights(models)), [], dist.broadcast
    for parameter in models[0].parameters():
        parameter.data = parameter.data * 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "broadcast", lambda *args, **options: (calls.append(1), broadcast(*args, **options))[1])
        patch.setattr(GPTModel, "sharded_state_dict", None)  # It is not planned again.
        after = dict(bridge.export_weights(models))
    assert_same_bits(after, {name: 2 * tensor for name, tensor in before.items()})
    assert len(calls) == 2 and len(after) > 150


def is_never_stale(source, out, options, dtype):
    bridge, models = loaded(source, torch_dtype=dtype, **options)
    with cpu_support():
        wrapped = training.wrap(
            models, use_distributed_optimizer=True, overlap_param_gather=True, overlap_grad_reduce=True
        )
        optimizer = training.adam(wrapped)
        losses = []
        for given in (wrapped, models, wrapped):
            losses.append(training.train_step(wrapped, optimizer, tokens()))
            straight_after = dict(bridge.export_weights(given))
            logits = training.forward(wrapped, tokens())  # Its hooks finish the gather in any case.
            assert_same_bits(straight_after, dict(bridge.export_weights(given)))
        assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 0.1
        bridge.save_weights(wrapped, out)
        if dtype == "float32":
            assert_close(logits[..., :203], logits_of(out))

        bridge.load_weights(wrapped, source)
        optimizer.reload_model_params()
        for group in optimizer.param_groups:
            group["lr"] = 0.0
        training.train_step(wrapped, optimizer, tokens())
        assert_same_bits(dict(bridge.export_weights(wrapped, dtype="bf16", device="cpu")), Path(source))


def has_transformers_gradients(source, options):
    bridge, models = loaded(source, moe_aux_loss_coeff=0.0, perform_initialization=False, **options)
    with cpu_support():
        wrapped = training.wrap(models)
        optimizer = training.adam(wrapped, lr=0.0)
        training.backward(wrapped, tokens())
        with torch.no_grad():
            for parameter in (parameter for model in models for parameter in model.parameters()):
                parameter.copy_(parameter.main_grad if parameter.requires_grad else 0)
        gradients = dict(bridge.export_weights(models))
        norm = optimizer.step()[1]
    reference = load_model(source)
    torch.nn.functional.cross_entropy(reference(tokens()).logits.mT, training.next_tokens(tokens())).backward()
    assert norm == pytest.approx(torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()]).item(), 1e-4)
    for parameter in reference.parameters():
        parameter.data = parameter.grad
    if dist.get_rank() == 0:
        folder = Path(source).parent / "gradients"
        save_alone(reference, folder)
        expected = read_tensors(folder)
        assert sorted(gradients) == sorted(expected)
        for name, gradient in gradients.items():
            torch.testing.assert_close(
                gradient, expected[name], rtol=1e-3, atol=1e-5, msg=lambda text, n=name: n + text
            )


def save_alone(model, folder):
    with pytest.MonkeyPatch.context() as patch:  # transformers would wait for the other ranks.
        patch.setattr(dist, "is_initialized", lambda: False)
        model.save_pretrained(folder)


def scores_of(folder, per_token):
    model = load_model(folder, AutoModelForTokenClassification if per_token else AutoModelForSequenceClassification)
    with torch.no_grad():
        return model.score(model.base_model(tokens()).last_hidden_state)


def carries_a_head(source, out, options, per_token=False, num_labels=None):
    with pytest.warns(UserWarning, match="starts untrained") if num_labels and dist.get_rank() == 0 else cpu_support():
        bridge, models = loaded(source, num_labels=num_labels, **options)
    bridge.save_weights(models, out, dtype="bf16")
    if not num_labels:
        assert_same_bits(Path(out), Path(source))
    with cpu_support():
        assert_close(training.forward(models, tokens()), scores_of(out, per_token))
