from pathlib import Path

from safetensors import safe_open

from tests.support.models import read_json, read_tensors
from tests.workers.live import loaded, matches_transformers


def indexes_every_stage(source, out):
    bridge, models = loaded(source, pipeline_model_parallel_size=2)
    bridge.save_weights(models, out, max_shard_size="30kB")
    on_disk = {name: f.name for f in Path(out).glob("*.safetensors") for name in safe_open(f, "pt").offset_keys()}
    assert read_json(Path(out) / "model.safetensors.index.json")["weight_map"] == on_disk
    assert on_disk.keys() == read_tensors(Path(source)).keys()


def saves_each_expert_once(source, out):
    sizes = {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    bridge, models = loaded(source, torch_dtype="bfloat16", **sizes)
    bridge.save_checkpoint(models, out)
    written = sum(file.stat().st_size for file in Path(out).rglob("*.distcp"))
    assert 1 < written / (Path(source) / "model.safetensors").stat().st_size < 1.2


def splits_fused_experts(source, reference, out):
    assert any(tensor.dim() == 3 for tensor in read_tensors(Path(source)).values())
    matches_transformers(source, reference, out, {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 2})
