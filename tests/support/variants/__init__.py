"""The tiny models, by kind. Each file has three tables:

VARIANTS  each variant's departures from `SIZES`. Its name starts with its model_type.
COVERING  those that CI splits over ranks. Together they have every block, as tests/test_cover.py shows.
MAKERS    by model_type, a `Maker` for each family that transformers does not build, save or load in the usual way.
"""

from tests.support.variants import decoders, hybrids, largest, vision

_KINDS = (decoders, hybrids, vision, largest)
VARIANTS = {name: settings for kind in _KINDS for name, settings in kind.VARIANTS.items()}
COVERING = [name for kind in _KINDS for name in kind.COVERING]
MAKERS = {name: maker for kind in _KINDS for name, maker in kind.MAKERS.items()}
