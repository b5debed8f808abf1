"""Writing a trained model in the formats of other tools."""
