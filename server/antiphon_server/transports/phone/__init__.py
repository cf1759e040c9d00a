"""Telephone calls, from the media socket of Asterisk or of Twilio."""
