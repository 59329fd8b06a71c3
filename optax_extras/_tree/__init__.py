"""Leaves by name: paths, purposes, rules, per-leaf options and sparse rows."""
