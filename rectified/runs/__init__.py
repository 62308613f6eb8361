"""The run directory: what it stores, how a run resumes, and its figures and report."""
