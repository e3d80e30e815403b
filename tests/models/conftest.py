from commands import in_scratch_folder, train

__all__ = ["in_scratch_folder", "train"]
