"""The ``sdc`` command: its flags, what each subcommand does, and what it shows."""
