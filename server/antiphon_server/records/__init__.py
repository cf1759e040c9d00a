"""Call records: writing them, keeping them and reading them. See docs/records.md."""
