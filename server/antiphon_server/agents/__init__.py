"""Agents that the operator keeps on the server, a YAML file for each."""
