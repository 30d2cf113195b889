"""Turns `--hparams` text and Gin files into Gin bindings."""
