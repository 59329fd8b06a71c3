"""AdaHessian."""
