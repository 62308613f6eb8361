"""Any setting as JSON."""

from rectified.identity.descriptions import describe as describe
