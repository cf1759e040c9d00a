"""`--workers`: sessions in several processes, behind one port and on one model."""
