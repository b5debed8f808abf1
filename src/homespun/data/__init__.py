"""Files to documents to tokens to batches."""
