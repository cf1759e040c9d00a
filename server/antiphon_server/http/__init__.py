"""The HTTP application: its routes, who may use them, and the page."""
