"""Which matrices a leaf holds, by tracing the model or by names, and when names are in doubt."""
