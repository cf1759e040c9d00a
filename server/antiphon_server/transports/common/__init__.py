"""What every transport needs: a link, an outbox, parsing and errors."""
