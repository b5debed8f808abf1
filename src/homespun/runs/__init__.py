"""The run folder: metrics, checkpoints and format versions."""
