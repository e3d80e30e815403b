"""The entry point of ``sdc`` and of ``python -m sdc_models``."""

import sys


def main() -> None:
    try:
        from .cli.commands import sdc

        sdc(prog_name="sdc")
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("sdc_"):
            raise
        sys.exit(f"Error: sdc needs {error.name}: pip install 'sdc-kernels[train]'")


if __name__ == "__main__":
    main()
