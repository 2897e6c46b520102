"""The course of one measurement."""
