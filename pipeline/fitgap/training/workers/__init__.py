"""Where stacks train: in this process, on several GPUs, or on a Ray cluster."""
