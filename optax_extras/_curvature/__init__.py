"""Probes and Hessian products."""
