"""The schema, the presets, and config files."""
