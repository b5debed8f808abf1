"""Facts about hardware."""
