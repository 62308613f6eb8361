"""Any setting as JSON."""

from rectified.runs.fingerprints import describe as describe
