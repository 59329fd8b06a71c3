"""Muon and NorMuon."""
