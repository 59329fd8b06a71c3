"""Compiler tricks by subject, and all use of JAX's internals, which are imported only when they are used.

Each says what it avoids. It is chosen for the platform that a step is compiled for, which need not be the one
that traces it.
"""
