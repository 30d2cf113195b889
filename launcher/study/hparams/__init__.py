"""What a run's hparams were, and which of them it used."""
