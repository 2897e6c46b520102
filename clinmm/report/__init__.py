"""The reports: pages made from stored results."""
