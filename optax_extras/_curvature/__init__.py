"""Estimates of the diagonal of the Hessian, and of the Gauss-Newton matrix."""
