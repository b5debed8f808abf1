"""`homespun compare`: whether a run answers held-out rows better than its base."""
