from commands import fine_tune, in_scratch_folder, train

__all__ = ["fine_tune", "in_scratch_folder", "train"]
