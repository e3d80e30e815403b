"""Data sets: their file formats, their splits, and how samples become batches."""
