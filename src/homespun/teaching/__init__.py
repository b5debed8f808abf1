"""Distillation's teacher: whether it suits the student, and its log-probabilities, fresh or stored."""
