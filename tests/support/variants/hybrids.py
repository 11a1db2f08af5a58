"""Tiny models with recurrent blocks."""

from tests.support.variants.sizes import (
    DELTA_NET,
    MROPE,
    SHARED,
    YARN,
    rope,
)

VARIANTS = {
    "qwen3_next": DELTA_NET | SHARED,
    "qwen3_next-mtp": DELTA_NET | SHARED | {"mtp_num_hidden_layers": 1} | rope(**YARN, partial_rotary_factor=0.5),
    "qwen3_5_text": DELTA_NET | rope(**MROPE),
    "qwen3_5_moe_text": DELTA_NET | SHARED | rope(**MROPE),
}
COVERING = []
MAKERS = {}
