"""A study's plan: its trainings, and its queries with their noise."""
