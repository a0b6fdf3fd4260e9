"""Comparing a server or an export with the trained model, stage by stage."""
