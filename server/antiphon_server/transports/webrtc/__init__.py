"""Calls whose audio travels as RTP, and whose events are the Realtime transport's."""
