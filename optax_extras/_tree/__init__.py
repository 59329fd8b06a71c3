"""Leaves by name: paths, roles, rules, per-leaf options and sparse rows."""
