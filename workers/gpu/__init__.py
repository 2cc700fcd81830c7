"""Running a model on GPUs, beside the expert workers."""
