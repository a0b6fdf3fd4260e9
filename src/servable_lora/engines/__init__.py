"""Inference engines. Other packages use `protocol.Engine`, and get one from `choice`."""
