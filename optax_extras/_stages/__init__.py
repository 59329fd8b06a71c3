"""The stages that several optimizers share."""
