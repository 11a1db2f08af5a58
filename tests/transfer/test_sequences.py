"""Seeded sequences of commands, kills and outside edits, on folders that they share."""

import random
import shutil
import signal
from collections import Counter

import pytest

from tests.support.faults import contents, interrupted
from tests.support.models import edit_json, edit_tensors

MODELS, OUTPUTS = ("a", "b"), ("x", "y")
STEPS = 45


class World:
    """`theirs` holds every file that mcore-bridge did not write, and so must leave as it is."""

    def __init__(self, root, cli, rng):
        self.root, self.cli, self.rng = root, cli, rng
        self.theirs, self.last, self.seen = contents(root), None, Counter()

    def put(self, name, data):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)
        self.theirs[name] = data

    def adopt(self, folder):
        self.theirs |= {f"{folder}/{name}": data for name, data in contents(self.root / folder, hidden=False).items()}

    def words(self):
        rng = self.rng
        if self.last and rng.random() < 0.4:
            return self.last
        output = rng.choice(OUTPUTS)
        source = rng.choice([*MODELS, *MODELS, *(name for name in OUTPUTS if name != output)])
        flags = [rng.choice(["--to_hf", "--to_mcore"]), "--max_shard_size", rng.choice(["5GB", "30kB"])]
        flags += ["--exist_ok"] * (rng.random() < 0.75) + ["--torch_dtype", "float16"] * (rng.random() < 0.3)
        self.last = ["convert", self.root / source, self.root / output, *flags, "--threads", 1]
        return self.last

    def convert(self):
        words = self.words()
        dry = self.cli(*words, "--dry_run")
        outcome = self.cli(*words, "--json")
        assert outcome.code in (0, 2) and dry.code == outcome.code, (dry.err, outcome.err)
        self.seen["refused" if outcome.code else "resumed" if outcome.json["resumed_bytes"] else "converted"] += 1
        if outcome.code == 0:
            self.require_fresh(words, outcome.json["warnings"])

    def kill(self):
        words = self.words()
        counted, most = self.rng.choice([(["pwrite", "os.truncate"], 5), (["os.rename", "os.remove"], 25)])
        code = interrupted(lambda: self.cli(*words), self.root, self.rng.randrange(most), counted)
        self.seen["killed"] += code == -signal.SIGKILL

    def require_fresh(self, words, warnings):
        fresh, output = self.root.with_name("fresh"), words[2]
        shutil.rmtree(fresh, ignore_errors=True)
        self.cli.ok(*words[:2], fresh, *words[3:])
        expected, found = contents(fresh), contents(output)
        assert {name: found.get(name) for name in expected} == expected
        for name in found.keys() - expected.keys():
            assert f"{output.name}/{name}" in self.theirs, name
            assert name == "README.md" or any(name in warning for warning in warnings), name

    def add_a_file(self):
        name = self.rng.choice(["README.md", "adapter_config.json", "consolidated.safetensors"])
        self.put(f"{self.rng.choice(OUTPUTS)}/{name}", b"{}")

    def train(self):
        """In an output that is a whole Megatron checkpoint. From then on all of it is the trainer's."""
        folder = self.root / (name := self.rng.choice(OUTPUTS))
        if (folder / "latest_checkpointed_iteration.txt").exists():
            shutil.copytree(folder / "iter_0000001", folder / "iter_0000020", dirs_exist_ok=True)
            (folder / "latest_checkpointed_iteration.txt").write_text("20")
            self.adopt(name)
            self.seen["trained"] += 1

    def save_a_source_again(self):
        folder = self.root / (name := self.rng.choice(MODELS))
        if self.rng.random() < 0.5:
            edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].add_(0.5))
        else:
            edit_json(folder / "config.json", rms_norm_eps=self.rng.choice([1e-3, 2e-3, 3e-3]))
        self.adopt(name)

    def lose_a_file(self):
        name = self.rng.choice(OUTPUTS)
        ours = [file for file in sorted(contents(self.root / name)) if f"{name}/{file}" not in self.theirs]
        if weights := [file for file in ours if file.endswith((".safetensors", ".distcp", ".part"))]:
            (self.root / name / self.rng.choice(weights)).unlink()

    def delete_an_output(self):
        name = self.rng.choice(OUTPUTS)
        shutil.rmtree(self.root / name, ignore_errors=True)
        self.theirs = {file: data for file, data in self.theirs.items() if not file.startswith(f"{name}/")}


ACTIONS = {World.convert: 8, World.kill: 5, World.delete_an_output: 1.5}
ACTIONS |= dict.fromkeys([World.add_a_file, World.train, World.save_a_source_again, World.lose_a_file], 1)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_no_file_of_the_users_changes_and_each_success_is_a_fresh_conversion(cli, tiny, tmp_path, seed):
    for name, variant in zip(MODELS, ("llama", "qwen3"), strict=True):
        shutil.copytree(tiny(variant, num_hidden_layers=1), tmp_path / "shared" / name)
    (tmp_path / "shared/b/chat_template.jinja").write_text("{{ messages }}")
    world = World(tmp_path / "shared", cli, random.Random(seed))
    for action in world.rng.choices(list(ACTIONS), list(ACTIONS.values()), k=STEPS):
        action(world)
        found = contents(world.root)
        assert {name: found.get(name) for name in world.theirs} == world.theirs, (action, world.last)
    assert all(world.seen[kind] for kind in ("converted", "killed")), world.seen
