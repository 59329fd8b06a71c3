"""`migrate`: a state for one optimizer, from the state of another."""
