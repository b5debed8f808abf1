"""A model without a framework: names, shapes, roles and initial values."""
