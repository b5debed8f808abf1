"""Flags in, tables out. Nothing else prints."""
