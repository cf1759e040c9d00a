"""How a server is set up: its settings, its models and its logs."""
