"""A MindSpore checkpoint to Hugging Face, under the flags that MindFormers users know. See --help."""

from mcore_bridge.cli.convert_mindspore import main

if __name__ == "__main__":
    raise SystemExit(main())
