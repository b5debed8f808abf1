"""Measuring a model: on text, on multiple-choice questions, and on lm-eval's tasks."""
