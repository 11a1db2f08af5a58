import pytest

from mcore_bridge import Bridge, cpu_support


@pytest.fixture
def live(tiny, one_rank):
    """Makes a Bridge and its loaded model, on one rank."""

    def make(variant="llama", **options):
        bridge = Bridge.from_pretrained(tiny(variant), **{"torch_dtype": "float32"} | options)
        (model,) = bridge.build_model()
        bridge.load_weights(model, tiny(variant))
        return bridge, model.eval()

    with cpu_support():
        yield make
