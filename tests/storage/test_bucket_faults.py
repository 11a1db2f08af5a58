"""Kills, a failing network, rival runs and others' objects: the output is right, or the error is clear."""

import itertools
import json
import random
import signal
import threading
import time
from collections import defaultdict

import pytest

from mcore_bridge.formats.paths import path_of
from mcore_bridge.storage import lease
from mcore_bridge.transfer import medium
from tests.support import servers
from tests.support.buckets import CUT_ANSWER, CUT_REQUEST, LOST_ANSWER, refusal, without_places
from tests.support.faults import contents

pytestmark = pytest.mark.slow
SHARDS = "--max_shard_size", "16MB"
THROTTLED = refusal(503, "SlowDown")
PASSING = THROTTLED, CUT_ANSWER, CUT_REQUEST, LOST_ANSWER
MARKERS = {"config.json", "model.safetensors.index.json", "latest_checkpointed_iteration.txt"}


def once(when, action):
    """A fault that runs `action` at the first request that fits."""
    done = threading.Lock()
    return lambda request: action() if when(request) and done.acquire(blocking=False) else None


def kill(process):
    process.kill()
    process.wait()


def writes(name):
    return lambda request: request.method in ("PUT", "POST") and request.key.endswith(name)


def visible(files):
    return {name: data for name, data in files.items() if not name.startswith(".")}


@pytest.mark.parametrize("replacing", [False, True])
def test_random_kills_each_resume_to_the_same_bits(cli, bucket, proxy, large, tiny, start, replacing):
    source, chance = bucket.upload(large, "hf"), random.Random(int(replacing))

    def command(key):
        if replacing:
            cli.ok("convert", tiny("llama"), bucket / key, direction, "--max_shard_size", "50kB")
        proxy.requests.clear()
        return "convert", source, bucket / key, direction, *SHARDS, *(["--exist_ok"] * replacing)

    for direction in ("--to_mcore", "--to_hf"):
        cli.ok(*command(direction))
        first = next(number for number, request in enumerate(proxy.requests) if request.method == "PUT")
        last = max(number for number, request in enumerate(proxy.requests) if request.key.endswith("/lock"))
        expected = bucket.contents(direction)
        for step in chance.sample(range(first, last - 2), 3 if replacing else 7):
            words, counter = command(key := f"{direction}-{step}"), itertools.count()
            old, process = bucket.contents(key), start(*words)
            proxy.fault = once(lambda _, n=counter, at=step: next(n) == at, lambda p=process: kill(p))
            assert process.wait(60) == -signal.SIGKILL
            proxy.fault, left = lambda _: None, visible(bucket.contents(key))
            if len(MARKERS & left.keys()) == 2 or "config.json" in left.keys() - expected.keys():
                assert left in (old, expected)
            before = {n: found["LastModified"] for n, found in bucket.objects(key).items() if found["Size"] > 1 << 20}
            cli.ok(*words)
            assert bucket.contents(key) == expected
            after = bucket.objects(key)
            assert all(after[name]["LastModified"] == when for name, when in visible(before).items() if not replacing)


def test_an_unfinished_output_is_no_source_and_gives_way_to_another_job(
    cli, bucket, proxy, large, tiny, start, on_disk
):
    process = start("convert", large, bucket / "out", "--to_hf")
    proxy.fault = once(writes("manifest.json"), lambda: kill(process) or CUT_REQUEST)
    process.wait(60)
    assert "model.safetensors" in bucket.objects("out") and not MARKERS & bucket.objects("out").keys()
    for source in ("out", "out/model.safetensors"):
        cli.refuses("convert", bucket / source, bucket / "x", "--model", large, "--to_hf", saying="has not finished")
    assert cli.ok("convert", large, bucket / "out", "--to_hf", "--dry_run", "--json").json["replaced"] == []
    cli.ok("convert", tiny("llama"), bucket / "out")
    assert bucket.contents("out") == on_disk(tiny("llama"))


def at_first(faults):
    """Every kind of request to every object meets these faults, one after the other."""
    left = defaultdict(lambda: iter(faults))
    return lambda request: next(left[request.method, request.key, tuple(request.query)], None)


@pytest.mark.parametrize("faults", [*zip(PASSING), (THROTTLED, CUT_ANSWER), (LOST_ANSWER, CUT_ANSWER)], ids=str)
def test_passing_faults_are_retried(cli, bucket, proxy, large, on_disk, faults):
    source = bucket.upload(large, "hf")
    proxy.fault = at_first(faults)
    cli.ok("convert", source, bucket / "out", *SHARDS)
    assert without_places(bucket.contents("out")) == without_places(on_disk(large, *SHARDS))


@pytest.mark.parametrize("faults", list(itertools.product(PASSING, repeat=2)), ids=str)
def test_each_request_outlasts_any_two_faults(bucket, proxy, faults):
    store, read = path_of(str(bucket / "out")).view.bucket, bytearray(4)
    proxy.fault = at_first(faults)
    stored = store.put("out/old", b"values")
    store.copy("out/old", "out/new")
    store.read_into("out/old", stored.etag, 1, memoryview(read))
    assert (read, store.get("out/new")[0], store.head("out/new").size) == (b"alue", b"values", 6)
    store.delete(["out/old"])
    assert list(store.listing("out").files) == list(bucket.objects("out")) == ["new"]


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("fault", [THROTTLED, CUT_ANSWER], ids=str)
def test_retries_end_at_their_number(bucket, proxy, monkeypatch, fault, retries):
    monkeypatch.setenv("MCORE_BRIDGE_RETRIES", str(retries))
    proxy.fault = lambda _: fault
    with pytest.raises(OSError, match="keeps failing"):
        path_of(str(bucket / "out")).view.bucket.delete(["out/old"])
    assert len(proxy.requests) == 1 + retries


@pytest.mark.parametrize(("fault", "retries", "requests"), [(THROTTLED, 0, 1), (CUT_ANSWER, 1, 2 * 2)], ids=str)
def test_a_read_that_keeps_failing_starts_no_file_again(
    cli, bucket, proxy, large, monkeypatch, fault, retries, requests
):
    source, ends = bucket.upload(large, "hf"), []

    def one_block(request):
        first, _, last = request.headers.get("Range", "bytes=0-0").removeprefix("bytes=").partition("-")
        if int(last) - int(first) > 1 << 20 or last in ends[:1]:  # A download that goes on keeps its end.
            ends.append(last)
        return fault if last in ends[:1] else None

    monkeypatch.setenv("MCORE_BRIDGE_RETRIES", str(retries))
    proxy.fault = one_block
    cli.refuses("convert", source, bucket / "out", saying="keeps failing")
    assert ends.count(ends[0]) == requests


def test_no_part_is_repeated_without_retries(cli, bucket, proxy, large, monkeypatch):
    monkeypatch.setenv("MCORE_BRIDGE_RETRIES", "0")
    proxy.fault = once(lambda request: request.query.get("partNumber") == "3", lambda: THROTTLED)
    cli.refuses("convert", large, bucket / "out", saying="keeps failing (503, SlowDown)")


def test_retries_end_when_their_time_is_up(bucket, proxy, monkeypatch):
    for module in ("bucket", "clouds"):
        monkeypatch.setattr(f"mcore_bridge.storage.{module}.RETRY_SECONDS", 1)
    proxy.fault = lambda _: time.sleep(1.1) or THROTTLED
    with pytest.raises(OSError, match="keeps failing"):
        path_of(str(bucket / "out")).view.bucket.delete(["out/old"])
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("failing", ["model.safetensors", "__1_0.distcp", "config.json", "tokenizer_config.json"])
def test_a_lasting_fault_ends_the_job_and_the_next_goes_on(cli, bucket, proxy, large, on_disk, monkeypatch, failing):
    source = bucket.upload(large, "hf")
    bucket.put("hf/tokenizer_config.json", b"{}")
    monkeypatch.setenv("MCORE_BRIDGE_RETRIES", "1")
    proxy.fault = lambda request: THROTTLED if request.key.endswith(failing) else None
    told = cli.refuses("convert", source, bucket / "out", *SHARDS, saying=[failing, "keeps failing (503, SlowDown)"])
    assert told.err.count("\n") == 1 and "latest_checkpointed_iteration.txt" not in bucket.objects("out")
    monkeypatch.setenv("MCORE_BRIDGE_DETAILED_EXIT", "1")
    assert cli("convert", source, bucket / "out", *SHARDS).code == 5
    proxy.fault = lambda _: None
    resumed = cli.ok("convert", source, bucket / "out", *SHARDS, "--json").json["resumed_bytes"]
    assert (resumed > 0) == failing.endswith(".distcp")
    assert without_places(on_disk(large, *SHARDS)).items() <= bucket.contents("out").items()


@pytest.mark.parametrize("moment", [writes("begun"), writes(".done")], ids=["before its values", "after them"])
def test_a_source_that_is_replaced_midway(cli, bucket, proxy, large, moment):
    source, weights = bucket.upload(large, "hf"), (large / "model.safetensors").read_bytes()
    proxy.fault = once(moment, lambda: bucket.put("hf/model.safetensors", weights[:-2] + b"\1\2"))
    cli.refuses("convert", source, bucket / "out", saying=f"The source changed while it was read: {source}/model.safe")
    unfinished = bucket.client.list_multipart_uploads(Bucket=bucket.name, Prefix="out/iter_0000001/__0_0.distcp")
    assert not bucket.objects("out") and "Uploads" not in unfinished


@pytest.mark.parametrize(
    ("fault", "saying"),
    [
        (refusal(403, "SignatureDoesNotMatch", f"<Key>{servers.KEY}</Key>"), "access is denied"),
        (refusal(400, "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"), "Set AWS_REGION to eu-west-1"),
        (refusal(301, "PermanentRedirect"), "another region"),
    ],
)
def test_a_refusal_is_one_line_at_once(cli, bucket, proxy, tiny, monkeypatch, fault, saying):
    proxy.fault = lambda _: fault
    assert cli.refuses("convert", tiny("llama"), bucket / "out", saying=saying).err.count("\n") == 1
    assert len(proxy.requests) == 1
    monkeypatch.setenv("MCORE_BRIDGE_VERBOSE", "1")
    assert servers.KEY not in cli.refuses("inspect", bucket / "model", saying=saying).err


def test_the_real_servers_refusals(cli, bucket, tiny, monkeypatch):
    cli.refuses("convert", tiny("llama"), "s3://absent/out", saying="The bucket s3://absent does not exist at http")
    cli.refuses("inspect", bucket / "none", saying=f"{bucket / 'none'} does not exist")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    cli.refuses("inspect", bucket / "none", saying=["access is denied", "SignatureDoesNotMatch"])


def test_others_objects_are_never_replaced(cli, bucket, proxy, large, tiny, on_disk):
    bucket.put("notes/notes.md", b"mine")
    cli.refuses("convert", large, bucket / "notes", saying=["holds notes.md", "--exist_ok"])
    cli.ok("convert", tiny("llama"), bucket / "notes", "--exist_ok")
    assert bucket.contents("notes") == on_disk(tiny("llama")) | {"notes.md": b"mine"}
    for name in ("model.safetensors", "generation_config.json", "config.json"):
        proxy.fault = once(writes("begun"), lambda name=name: bucket.put(f"{name}-out/{name}", b"theirs"))
        cli.refuses("convert", large, bucket / f"{name}-out", "--to_hf", saying=f"{name} was put there by something")
        cli.refuses("convert", large, bucket / f"{name}-out", "--to_hf", saying=f"holds {name}.")
        assert bucket.contents(f"{name}-out")[name] == b"theirs"
    bucket.put("run/iter_0000500/.metadata", b"theirs")
    cli.refuses("convert", large, bucket / "run", "--exist_ok", saying="holds a training run")
    cli.refuses(
        "convert", source := bucket.upload(tiny("llama"), "hf"), source, "--exist_ok", saying="never written to"
    )


def test_the_old_model_stays_whole_until_the_new_one_is(cli, bucket, proxy, large, tiny, on_disk, monkeypatch):
    bucket.upload(tiny("llama"), "out")
    proxy.fault = lambda request: refusal(403, "AccessDenied") if "partNumber" in request.query else None
    cli.refuses("convert", large, bucket / "out", "--to_hf", "--exist_ok", saying="access is denied")
    assert visible(bucket.contents("out")) == contents(tiny("llama"))
    proxy.fault = lambda _: None
    with monkeypatch.context() as patch:
        patch.setattr(medium, "MAX_COPY_BYTES", 1 << 20)
        for flags in (["--dry_run"], []):
            cli.refuses("convert", large, bucket / "out", "--exist_ok", *flags, saying="smaller max_shard_size")
    cli.ok("convert", large, bucket / "out", "--exist_ok")
    assert bucket.contents("out") == on_disk(large)


def test_a_second_run_is_refused_and_a_stalled_one_loses(cli, bucket, proxy, large, tiny, start, on_disk, monkeypatch):
    reached, go_on = threading.Event(), threading.Event()
    proxy.fault = once(lambda request: "uploads" in request.query, lambda: (reached.set(), go_on.wait(60), None)[2])
    first = start("convert", large, bucket / "out", "--to_hf")
    assert reached.wait(60)
    cli.refuses("convert", tiny("llama"), bucket / "out", "--to_hf", saying="Another run is writing")
    first.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(lease, "_LEASE_SECONDS", 1)
    cli.ok("convert", tiny("llama"), bucket / "out", "--to_hf")
    go_on.set(), first.send_signal(signal.SIGCONT)
    assert first.wait(60) == 2 and "Another run has taken over" in first.stdout.read()
    assert bucket.contents("out") == on_disk(tiny("llama"), "--to_hf")


def test_the_lock_of_another_machine_runs_out(cli, bucket, tiny, on_disk, monkeypatch):
    monkeypatch.setattr(lease, "_LEASE_SECONDS", 1)
    bucket.put("out/.mcore-bridge-partial/lock", json.dumps({"token": "t", "machine": "other", "process": 1}).encode())
    cli.ok("convert", tiny("llama"), bucket / "out")
    assert bucket.contents("out") == on_disk(tiny("llama"))


@pytest.mark.parametrize("moment", ["sealed", "delete"])
def test_a_run_that_stalls_while_it_replaces_harms_no_later_one(cli, bucket, proxy, tiny, start, monkeypatch, moment):
    words, stopped = (bucket / "out", "--to_hf", "--max_shard_size", "50kB", "--exist_ok"), threading.Event()
    cli.ok("convert", tiny("qwen3"), *words)
    proxy.requests.clear()

    def is_the_moment(request):
        is_sealed = any(map(writes("sealed"), proxy.requests))
        return is_sealed and (moment == "sealed" or "delete" in request.query)

    first = start("convert", tiny("llama"), *words)
    proxy.fault = once(is_the_moment, lambda: first.send_signal(signal.SIGSTOP) or stopped.set())
    assert stopped.wait(60)
    monkeypatch.setattr(lease, "_LEASE_SECONDS", 1)
    cli.refuses("inspect", bucket / "out", saying="has not finished") if moment == "delete" else None
    cli.ok("convert", tiny("mistral"), *words)
    expected = bucket.contents("out")
    first.send_signal(signal.SIGCONT)
    assert first.wait(60) == 2 and "Another run has taken over" in first.stdout.read()
    assert bucket.contents("out") == expected


def test_a_lease_that_another_run_has_removed_is_not_renewed(bucket, monkeypatch):
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 0.3)
    store = path_of(str(bucket / "out")).view.bucket
    held = lease.Lease(store, "out/lock")
    assert held.take()
    store.delete(["out/lock"])
    held._renewer[0].join(3)
    is_ours = held.is_ours()
    held.give_up()
    assert not is_ours


def test_a_missing_right_shows_before_anything_is_lost(cli, bucket, proxy, tiny, monkeypatch):
    bucket.upload(tiny("qwen3"), "out")
    monkeypatch.setenv("MCORE_BRIDGE_DETAILED_EXIT", "1")
    one_of_many = b"<Error><Key>out/.mcore-bridge-partial/trial</Key><Code>AccessDenied</Code>"
    one_of_many += b"<Message>Access Denied.</Message></Error>"
    for is_denied, answer in (
        (lambda request: "x-amz-copy-source" in request.headers, refusal(403, "AccessDenied")),
        (lambda request: "delete" in request.query, (200, b"<DeleteResult>%s</DeleteResult>" % one_of_many)),
    ):
        proxy.fault = once(is_denied, lambda answer=answer: answer)
        cli.refuses("convert", tiny("llama"), bucket / "out", "--to_hf", "--exist_ok", saying="access is denied")
        assert visible(bucket.contents("out")) == contents(tiny("qwen3"))
    assert not any(map(writes(".part"), proxy.requests))
    proxy.fault = lambda request: refusal(403, "AccessDenied") if request.key == "new" else None
    cli.ok("convert", tiny("llama"), bucket / "new")


def test_an_output_whose_last_file_has_arrived_is_finished(cli, bucket, proxy, tiny, start, on_disk):
    for key in ("kept", "resumed"):
        process = start("convert", tiny("llama"), bucket / key, "--to_hf")
        proxy.fault = once(writes("sealed"), lambda process=process: kill(process) or CUT_REQUEST)
        process.wait(60)
    cli.refuses("convert", tiny("qwen3"), bucket / "kept", saying="--exist_ok")
    cli.ok("convert", tiny("llama"), bucket / "resumed", "--to_hf")
    assert visible(bucket.contents("kept")) == bucket.contents("resumed") == on_disk(tiny("llama"), "--to_hf")


@pytest.mark.parametrize("fault", [refusal(400, "RequestTimeout"), refusal(404, "NoSuchUpload")], ids=str)
def test_a_part_that_the_store_asks_for_again(cli, bucket, proxy, large, on_disk, fault):
    proxy.fault = once(lambda request: request.query.get("partNumber") == "3", lambda: fault)
    cli.ok("convert", large, bucket / "out")
    assert bucket.contents("out") == on_disk(large)
