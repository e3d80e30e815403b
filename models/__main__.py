"""The entry point of ``sdc`` and of ``python -m sdc_models``."""

import os
import sys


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
        sys.exit(f"Error: sdc needs {error.name}: pip install 'sdc-kernels[train]'")


if __name__ == "__main__":
    main()
