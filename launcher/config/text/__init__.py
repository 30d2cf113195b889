"""The YAML dialect of `--hparams`."""
