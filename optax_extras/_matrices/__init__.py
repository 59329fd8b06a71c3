"""Which matrices a leaf holds, and whether a layout has probably misread it."""
