"""The optimizers: chains only, no arithmetic. The order of stages is a checkpoint format."""
