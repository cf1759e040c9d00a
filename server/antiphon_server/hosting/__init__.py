"""Puts the application on a port, in one process or several."""
