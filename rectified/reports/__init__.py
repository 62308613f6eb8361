"""Figures and pages drawn from run directories: where training meets `viz`."""
