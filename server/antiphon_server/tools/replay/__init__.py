"""`antiphon replay`: scenario files, and playing them against a server. See docs/scenarios.md."""
