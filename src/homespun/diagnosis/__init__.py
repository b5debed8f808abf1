"""From what a run recorded to findings: a cause, its evidence and a fix."""
