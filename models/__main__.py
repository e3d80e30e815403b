"""The entry point of ``sdc`` and of ``python -m sdc_models``."""

import os
import sys

FINETUNE_PACKAGES = ("huggingface_hub", "safetensors", "timm", "torchvision")


def main() -> None:
    # glibc always returns blocks this large to the system. With Pillow's smaller default, every
    # thread can keep the memory of the largest image that it has decoded.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "64m")
    try:
        from .cli.commands import sdc

        sdc(prog_name="sdc")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("sdc_"):
            raise
        package = (error.name or "").partition(".")[0]
        extra = "finetune" if package in FINETUNE_PACKAGES else "train"
        sys.exit(f"Error: sdc needs {package}: pip install 'sdc-kernels[{extra}]'")


if __name__ == "__main__":
    main()
