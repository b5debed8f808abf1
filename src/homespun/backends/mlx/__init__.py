"""The MLX back end: Metal and CPU."""
