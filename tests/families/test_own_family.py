"""The manual's example, run as it is written."""

import os
import re
import subprocess
import sys

import pytest
import torch

from mcore_bridge import BridgeError, Family, register_family
from mcore_bridge.registry import FAMILIES
from tests.support import torch_dist
from tests.support.manual import example
from tests.support.models import assert_same_bits, edit_json, edit_tensors
from tests.support.torchrun import ROOT

EXAMPLE = example("docs/adding-a-family.md", "register_family")
NAMES = {"^model": "backbone", "self_attn.o_proj": "attn.out", "input_layernorm": "norm_1", r"\.mlp": ".ffn"}
NAMES |= {"post_attention_layernorm": "norm_2"}

REMOTE_CODE = """
from transformers import Qwen2Config, Qwen2ForCausalLM

class AcmeConfig(Qwen2Config):
    model_type = "acme"

class AcmeForCausalLM(Qwen2ForCausalLM):
    config_class = AcmeConfig
"""


@pytest.fixture
def families():
    before = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(before)


@pytest.fixture
def acme(own):
    """A Qwen2 under other names."""

    def rename(tensors):
        for name in [name for name in tensors if "q_proj" in name]:
            parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("self_attn.q_proj", "attn.qkv")] = torch.cat(parts)
        for pattern, new in NAMES.items():
            tensors |= {re.sub(pattern, new, name): tensors.pop(name) for name in list(tensors)}

    folder = own("qwen2")
    edit_tensors(folder, rename)
    edit_json(folder / "config.json", model_type="acme", architectures=["AcmeForCausalLM"], use_bias=True)
    return folder


def test_a_registered_family_converts_both_ways(families, cli, acme, mcore, tmp_path):
    cli.refuses("convert", acme, saying="register_family")
    exec(EXAMPLE, {})
    cli.ok("convert", acme, tmp_path / "acme-mcore")
    assert_same_bits(torch_dist.read_tensors(tmp_path / "acme-mcore"), torch_dist.read_tensors(mcore("qwen2")))
    cli.ok("convert", tmp_path / "acme-mcore", tmp_path / "back")
    assert_same_bits(tmp_path / "back", acme)


def test_the_command_line_finds_an_entry_point(acme, tiny, tmp_path):
    site = tmp_path / "site"
    (site / "acme_bridge-1.dist-info").mkdir(parents=True)
    (site / "acme_bridge-1.dist-info/METADATA").write_text("Name: acme-bridge\nVersion: 1\n")
    (site / "acme_bridge-1.dist-info/entry_points.txt").write_text("[mcore_bridge.families]\nacme = acme_bridge:Acme\n")
    (site / "acme_bridge.py").write_text(EXAMPLE)

    def run(*words):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT)))}
        command = [sys.executable, "-m", "mcore_bridge", *map(str, words)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    assert run("convert", acme, tmp_path / "out").returncode == 0
    assert re.search("acme +not checked", run("families").stdout)
    (site / "acme_bridge.py").write_text("import absent_package")
    broken = run("convert", acme, "--dry_run")
    assert broken.returncode == 2 and "acme = acme_bridge:Acme" in broken.stderr and "absent_package" in broken.stderr
    assert run("convert", tiny("llama"), tmp_path / "llama").returncode == 0


@pytest.mark.oracle
def test_only_the_check_runs_remote_code_and_only_if_trusted(families, cli, own, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    register_family(type("Acme", (type(FAMILIES["qwen2"]),), {"model_type": "acme"}))
    folder = own("qwen2")
    (folder / "acme.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "acme.AcmeConfig", "AutoModelForCausalLM": "acme.AcmeForCausalLM"}
    edit_json(folder / "config.json", model_type="acme", auto_map=classes)
    cli.ok("convert", folder, tmp_path / "plain")
    cli.refuses("convert", folder, tmp_path / "refused", "--test_convert_precision", saying="--trust_remote_code")
    assert not (tmp_path / "modules").exists()
    cli.ok("convert", folder, tmp_path / "checked", "--test_convert_precision", "--trust_remote_code")


@pytest.mark.parametrize(
    ("family", "saying"), [(Family(), "subclass"), (type("Nameless", (Family,), {}), "model_type")]
)
def test_what_is_no_family_is_refused(family, saying):
    with pytest.raises(BridgeError, match=saying):
        register_family(family)
