"""Paths, times, ODE solvers and the trained `Flow`."""
