"""The memory of the logits check on Granite, a layer at a time."""

from harness import BRIDGE, GRANITE, benchmark, hub_folder, run_once


def main() -> None:
    with benchmark(__doc__, rounds=1) as (_, scratch, scores):
        original = hub_folder(GRANITE)
        run_once([*BRIDGE, "convert", original, scratch / "mcore"])
        check = run_once([*BRIDGE, "verify", original, scratch / "mcore", "--logits", "--max_memory", "2.5GiB"])
        scores.add("streamed check, peak RSS", check.peak_mib, "MiB", at_most=2560)
        scores.add("streamed check, time", check.seconds, "s")


if __name__ == "__main__":
    main()
