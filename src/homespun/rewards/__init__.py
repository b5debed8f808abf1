"""Scoring generated answers, by a built-in metric or by a user's function."""
