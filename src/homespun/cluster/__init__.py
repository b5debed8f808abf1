"""Several processes training one model. Working alone is a group of one."""
